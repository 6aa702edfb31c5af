"""The real hub client, against a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers
from huggingface_hub import constants, hf_hub_download

from mm_encoder_graphs import VisionEncoder, accelerate, load_output
from mm_encoder_graphs.cli import main
from mm_encoder_graphs.errors import CheckpointError
from tests.support.bench import shrink
from tests.support.models import assert_matches, expected, random_pixels, tiny_model
from tests.support.pipelines import MAX_PIXELS, save_pipeline
from tests.support.whole_checkpoints import picture

COMMITS = {"main": "a" * 40, "v2": "b" * 40, "pipeline": "c" * 40, "stale": "d" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, filename = rest.partition("/")
        commit = COMMITS.get(revision, revision)
        path = self.server.root / commit / filename
        status, body, headers = 404, b"", {"X-Repo-Commit": commit}
        if self.server.statuses:
            status = self.server.statuses.pop()
        elif repository == "team/gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif repository != "team/model":
            headers = {"X-Error-Code": "RepoNotFound"}
        elif commit not in COMMITS.values():
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif not path.is_file():
            headers["X-Error-Code"] = "EntryNotFound"
        else:
            status, body = 200, path.read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        self.server.requests.append((self.command, filename))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    tiny_model("qwen2_vl").save_pretrained(root / COMMITS["main"], max_shard_size="60KB")
    tiny_model("qwen2_vl", seed=1).save_pretrained(root / COMMITS["v2"])
    (root / COMMITS["main"] / "preprocessor_config.json").write_text('{"max_pixels": 7000}')
    save_pipeline(root / COMMITS["pipeline"], max_shard_size="60KB")
    stale = shutil.copytree(root / COMMITS["main"], root / COMMITS["stale"])
    for shard in stale.glob("model-*"):
        shard.rename(stale / f"new-{shard.name}")
    return root


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.statuses = repository, [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client backs off between tries
    yield server
    unplug(server)


def unplug(server):
    server.shutdown()
    server.server_close()


def assert_has_weights_of(seed, **options):
    pixels, tower = (
        random_pixels("qwen2_vl", [(1, 4, 6)]),
        tiny_model("qwen2_vl", seed).model.visual,
    )
    with VisionEncoder.from_pretrained("team/model", "cpu", **options) as encoder:
        assert_matches(encoder(pixels, [(1, 4, 6)]), expected(tower, pixels, [(1, 4, 6)]))
    return encoder


def test_only_the_towers_shards_are_downloaded(hub):
    assert_has_weights_of(0)
    index = json.loads((hub.root / COMMITS["main"] / "model.safetensors.index.json").read_text())
    tower = {shard for key, shard in index["weight_map"].items() if "visual" in key}
    assert tower < set(index["weight_map"].values())
    assert {name for _, name in hub.requests if name.startswith("model-")} == tower


def test_revisions(hub):
    assert_has_weights_of(1, revision="v2")
    assert_has_weights_of(0, revision=COMMITS["main"])


def test_the_cache_serves_a_second_load_an_unreachable_hub_and_offline_mode(hub, monkeypatch):
    assert_has_weights_of(0)
    hub.requests.clear()
    assert_has_weights_of(0)
    assert hub.requests == [("HEAD", "config.json")]
    unplug(hub)
    assert_has_weights_of(0)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert assert_has_weights_of(0).preprocessor.image_processor.size.longest_edge == 7000


def download(hub, revision, pattern="*"):
    """Fills the cache as `hf download` does: with no record of which files the hub lacks."""
    root = hub.root / COMMITS[revision]
    for path in filter(lambda path: path.is_file(), root.rglob(pattern)):
        hf_hub_download("team/model", path.relative_to(root).as_posix(), revision=revision)


@pytest.mark.parametrize(
    ("options", "pixels"),
    [
        ({"revision": "main"}, 7000),
        ({"revision": "pipeline", "subfolder": "text_encoder"}, MAX_PIXELS),
    ],
)
def test_a_full_cache_needs_no_hub_and_waits_for_none(hub, monkeypatch, options, pixels):
    download(hub, options["revision"])
    unplug(hub)
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    preprocessor = assert_has_weights_of(0, **options).preprocessor
    assert preprocessor.image_processor.size.longest_edge == pixels
    assert waits == []


def test_a_missing_shard_is_reported_as_an_unreachable_hub(hub, monkeypatch):
    download(hub, "main", "*.json")
    download(hub, "main", "model-00001*")
    unplug(hub)
    with pytest.raises(CheckpointError, match=r"cannot get model-0.* unreachable"):
        VisionEncoder.from_pretrained("team/model", "cpu")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"cannot get model-0.* unset HF_HUB_OFFLINE"):
        VisionEncoder.from_pretrained("team/model", "cpu")


def test_settings_that_are_out_of_reach_are_not_replaced_by_defaults(hub):
    download(hub, "main", "config.json")
    download(hub, "main", "model*")
    unplug(hub)
    with pytest.raises(ValueError, match=r"no preprocessor settings are in the cache.*unreachable"):
        assert_has_weights_of(0).preprocessor.prepare_images([picture(0)])


def test_a_partial_cache_is_completed_from_the_hub(hub):
    download(hub, "main", "config.json")
    download(hub, "main", "model-00001*")
    assert assert_has_weights_of(0).preprocessor.image_processor.size.longest_edge == 7000


@pytest.mark.parametrize("statuses", [[429], [503, 500]])
def test_a_busy_hub_is_asked_again(hub, statuses):
    download(hub, "main", "config.json")
    download(hub, "main", "model*")
    hub.statuses += statuses
    preprocessor = assert_has_weights_of(0, revision=COMMITS["main"]).preprocessor
    assert preprocessor.image_processor.size.longest_edge == 7000


def test_a_cache_is_not_taken_for_complete_without_a_warning(hub, caplog):
    download(hub, "main")
    hub.statuses += [503] * 99
    assert_has_weights_of(0, revision=COMMITS["main"])
    assert "are taken not to exist" in caplog.text


def test_an_index_that_names_shards_which_the_hub_lacks(hub):
    for _ in range(2):  # the second time, the cache knows that they do not exist
        with pytest.raises(CheckpointError, match=r"is stale: .* does not have(?!.*download)"):
            VisionEncoder.from_pretrained("team/model", "cpu", revision="stale")


def test_a_subfolder_comes_with_its_processor_and_nothing_else(hub):
    encoder = assert_has_weights_of(0, revision="pipeline", subfolder="text_encoder")
    assert encoder.preprocessor.image_processor.size.longest_edge == MAX_PIXELS
    fetched = {name.partition("/")[0] for command, name in hub.requests if command == "GET"}
    assert fetched == {"text_encoder", "processor", "model_index.json"}
    with pytest.raises(CheckpointError, match=r"diffusers pipeline; .* such as text_encoder"):
        VisionEncoder.from_pretrained("team/model", "cpu", revision="pipeline")
    with pytest.raises(CheckpointError, match=r"has no encoder/config\.json on the hub"):
        VisionEncoder.from_pretrained("team/model", "cpu", revision="pipeline", subfolder="encoder")


def test_accelerate_finds_the_processor_of_a_pipeline_on_the_hub(hub):
    model = tiny_model("qwen2_vl")
    model.name_or_path, model.config._commit_hash = "team/model", COMMITS["pipeline"]
    with accelerate(model) as encoder:
        assert encoder.preprocessor.image_processor.size.longest_edge == MAX_PIXELS


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("team/absent", None, "no such folder or repository"),
        ("team/gated", None, "accept its terms"),
        ("team/model", "v9", "no revision 'v9'"),
    ],
)
def test_refusals_name_the_remedy(hub, name, revision, message):
    with pytest.raises(CheckpointError, match=rf"cannot get config\.json of {name}: .*{message}"):
        VisionEncoder.from_pretrained(name, "cpu", revision=revision)


def test_an_unreachable_hub_with_nothing_cached(hub, monkeypatch):
    unplug(hub)
    with pytest.raises(CheckpointError, match=r"config\.json .* unreachable .* local folder$"):
        VisionEncoder.from_pretrained("team/model", "cpu")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="not in the cache, so unset HF_HUB_OFFLINE"):
        VisionEncoder.from_pretrained("team/model", "cpu")


def test_encode_uses_the_revision_that_it_is_given(hub, tmp_path):
    picture(0).save(path := tmp_path / "a.png")
    options = ["--revision=v2", "--device=cpu", "--min-pixels=3136", f"--out={tmp_path / 'out'}"]
    assert main(["encode", "team/model", str(path), *options]) == 0
    pixels, grid = transformers.Qwen2VLImageProcessor()(picture(0), return_tensors="pt").values()
    wanted = expected(tiny_model("qwen2_vl", seed=1).model.visual, pixels, grid)
    assert_matches(load_output(tmp_path / "out" / "a.png.safetensors"), wanted)


@pytest.mark.parametrize(
    "command",
    ["tune --kernels=torch --out=table.json", "bench --workloads=batch --seconds=0"],
    ids=["tune", "bench"],
)
def test_tune_and_bench_do_not_run_another_revision(hub, monkeypatch, tmp_path, capsys, command):
    shrink(monkeypatch)
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), "team/model", "--revision=v9", "--device=cpu"]) == 2
    assert "no revision 'v9'" in capsys.readouterr().err


def test_a_branch_that_moves_during_a_load_mixes_no_commits(hub, monkeypatch):
    answer = Handler.do_HEAD

    def answer_and_move(handler):
        answer(handler)
        monkeypatch.setitem(COMMITS, "moving", COMMITS["v2"])

    monkeypatch.setitem(COMMITS, "moving", COMMITS["main"])
    monkeypatch.setattr(Handler, "do_HEAD", answer_and_move)
    assert_has_weights_of(0, revision="moving")
