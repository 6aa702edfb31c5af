"""The real hub client, against a stand-in for the hub on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from functools import cache
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants, hf_hub_download, snapshot_download

from mm_encoder_graphs import CaptureConfig, VisionEncoder, accelerate, load_output
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.cli import main
from mm_encoder_graphs.errors import CheckpointError
from tests.support.accelerated import assert_replays_like, our_warnings
from tests.support.bench import shrink
from tests.support.checkpoint_files import edit_json, split_off_tower, split_weights
from tests.support.hub import COMMITS, LISTING, Handler
from tests.support.lora import assert_has_merged_weights, train
from tests.support.models import assert_matches, expected, random_pixels, tiny_model
from tests.support.pipelines import MAX_PIXELS, save_pipeline
from tests.support.whole_checkpoints import picture

TOWER_SHARDS = ["model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors"]
in_both_outages = pytest.mark.parametrize(
    "lose_hub", ["unreachable", "HF_HUB_OFFLINE"], indirect=True
)


@cache
def model_of(seed):
    return tiny_model("qwen2_vl", seed)


def shard_for(key):
    return TOWER_SHARDS["blocks" in key] if "visual" in key else "model-00003-of-00003.safetensors"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    model_of(0).save_pretrained(root / COMMITS["main"])
    split_weights(root / COMMITS["main"], shard_for)
    model_of(1).save_pretrained(root / COMMITS["v2"])
    (root / COMMITS["main"] / "preprocessor_config.json").write_text('{"max_pixels": 7000}')
    save_pipeline(root / COMMITS["pipeline"])
    split_weights(root / COMMITS["pipeline"] / "text_encoder", shard_for)
    stale = shutil.copytree(root / COMMITS["main"], root / COMMITS["stale"])
    for shard in stale.glob("model-*"):
        shard.rename(stale / f"new-{shard.name}")
    model_of(0).config.save_pretrained(root / COMMITS["pickled"])
    (root / COMMITS["pickled"] / "pytorch_model.bin").write_text("never read")
    (root / COMMITS["adapter"]).mkdir()
    (root / COMMITS["adapter"] / "adapter_config.json").write_text("{}")
    train(model_of(0), root / COMMITS["lora"], "team/model", target_modules=["qkv"])
    shutil.copytree(root / COMMITS["lora"], root / COMMITS["tuned"])
    model_of(0).save_pretrained(root / COMMITS["tuned"])
    model_of(0).save_pretrained(root / COMMITS["split"])
    split_off_tower(root / COMMITS["split"])
    shutil.copytree(root / COMMITS["split"], root / COMMITS["resaved"])
    shutil.copy(root / COMMITS["v2"] / "model.safetensors", root / COMMITS["resaved"])
    return root


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.statuses = repository, [], {}
    server.mirror_status = None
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


@pytest.fixture
def lose_hub(request, hub, monkeypatch):
    """lose_hub() takes the hub away, and returns a word that errors then use for the cause."""
    cause = getattr(request, "param", "unreachable")

    def lose():
        if cause == "unreachable":
            unplug(hub)
        else:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        return cause

    return lose


def download(revision, *patterns):
    """Fills the cache as `hf download` does."""
    snapshot_download("team/model", revision=revision, allow_patterns=list(patterns) or None)


def max_pixels(encoder):
    return encoder.preprocessor.image_processor.size.longest_edge


def assert_has_weights_of(seed, **options):
    pixels, tower = random_pixels("qwen2_vl", [(1, 4, 6)]), model_of(seed).model.visual
    with VisionEncoder.from_pretrained("team/model", "cpu", **options) as encoder:
        assert_matches(encoder(pixels, [(1, 4, 6)]), expected(tower, pixels, [(1, 4, 6)]))
    return encoder


def test_a_hub_name_loads_in_a_fresh_process_and_shows_progress(hub):
    """This process has imported submodules that a user's first call has not."""
    program = (
        "from mm_encoder_graphs import VisionEncoder\n"
        "encoder = VisionEncoder.from_pretrained('team/model', 'cpu')\n"
        "print(encoder.preprocessor.image_processor.size.longest_edge)"
    )
    environment = os.environ | {
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "0",
        "TQDM_POSITION": "-1",  # huggingface_hub's switch for bars where there is no terminal
    }
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["7000"]
    assert re.search(r"safetensors: +100%", result.stderr)


def test_only_the_towers_shards_are_downloaded(hub):
    assert max_pixels(assert_has_weights_of(0)) == 7000
    assert {name for _, name in hub.requests if name.startswith("model-")} == {*TOWER_SHARDS}


def test_revisions(hub):
    assert_has_weights_of(1, revision="v2")
    assert_has_weights_of(0, revision=COMMITS["main"])


@pytest.mark.parametrize("mirror_status", [None, 403, 404])
def test_a_checkpoint_without_settings_gets_the_defaults(hub, mirror_status, caplog):
    hub.mirror_status = mirror_status
    assert max_pixels(assert_has_weights_of(1, revision="v2")) == 1003520
    assert "has no preprocessor settings" in caplog.text


def test_a_checkpoint_known_to_have_no_settings_gets_the_same_without_the_hub(lose_hub):
    assert_has_weights_of(1, revision="v2")
    lose_hub()
    assert max_pixels(assert_has_weights_of(1, revision="v2")) == 1003520


def test_the_rest_of_a_split_model_is_not_downloaded(hub, lose_hub):
    assert_has_weights_of(0, revision="split")
    assert not list(Path(constants.HF_HUB_CACHE).rglob("model.safetensors"))
    lose_hub()
    assert_has_weights_of(0, revision="split")


def test_a_whole_model_uploaded_over_such_a_split_wins(hub):
    assert_has_weights_of(1, revision="resaved")


def assert_is_tuned(tmp_path, **options):
    model = model_of(0)
    tower = train(model, tmp_path / "again", "", target_modules=["qkv"]).model.visual
    assert_has_merged_weights("team/model", tower, model.model.visual, **options)


def test_an_adapter_and_its_base_come_from_the_hub_or_the_cache(lose_hub, tmp_path):
    for _ in range(2):
        assert_is_tuned(tmp_path, revision="lora")
        preprocessor = open_checkpoint("team/model", "lora").preprocessor()
        assert preprocessor.image_processor.size.longest_edge == 7000
        lose_hub()


def test_an_adapter_names_its_bases_revision(hub, tmp_path):
    model = tiny_model("qwen2_vl", seed=1)
    merged = train(model, tmp_path, "team/model", target_modules=["qkv"])
    edit_json(tmp_path / "adapter_config.json", revision="v2")
    assert_has_merged_weights(tmp_path, merged.model.visual, model.model.visual)


def test_a_folder_with_weights_and_an_adapter_asks_nothing_of_the_hub(hub, tmp_path):
    download("main")
    hub.requests.clear()
    model = tiny_model("qwen2_vl")
    merged = train(model, tmp_path, "team/model", target_modules=["qkv"])
    for stored in (model, merged):
        stored.save_pretrained(tmp_path)
        assert_has_merged_weights(tmp_path, merged.model.visual, model.model.visual)
    assert hub.requests == []


@pytest.mark.parametrize("cached", ["nothing", "adapter_config.json", "adapter_model.safetensors"])
def test_an_outage_does_not_hide_an_adapter(lose_hub, tmp_path, cached):
    download("tuned", "config.json", "model*", cached)
    with pytest.raises(CheckpointError, match=rf"cannot get adapter_.* {lose_hub()}"):
        VisionEncoder.from_pretrained("team/model", "cpu", revision="tuned")


def test_an_adapter_beside_weights_on_the_hub(hub, tmp_path):
    shards = (hub.root / COMMITS["main"]).glob("model-*")
    hub.statuses = {shard.name: [403] for shard in shards}
    with pytest.raises(CheckpointError, match=r"only its base tells .* refuses access"):
        VisionEncoder.from_pretrained("team/model", "cpu", revision="tuned")
    hub.statuses = {}
    assert_is_tuned(tmp_path, revision="tuned")


def test_a_second_load_downloads_nothing_and_prints_nothing(hub, capsys, caplog):
    assert_has_weights_of(0)
    hub.requests.clear()
    capsys.readouterr()
    assert_has_weights_of(0)
    assert hub.requests == [LISTING, LISTING]
    assert (capsys.readouterr().err, caplog.text) == ("", "")


def fill_as_transformers(revision, subfolder=""):
    transformers.AutoModelForImageTextToText.from_pretrained(
        "team/model", revision=revision, subfolder=subfolder
    )
    # Only the download: in transformers 5.17, building it would change its class's default size.
    transformers.Qwen2VLImageProcessor.get_image_processor_dict(
        "team/model", revision=revision, subfolder=subfolder and "processor"
    )


@pytest.mark.parametrize(
    "fill",
    [
        lambda **options: assert_has_weights_of(0, **options),
        fill_as_transformers,
        lambda revision, subfolder=None: download(revision),
    ],
    ids=["us", "transformers", "hf download"],
)
@pytest.mark.parametrize(
    ("lose_hub", "options", "pixels"),
    [
        ("unreachable", {"revision": "main"}, 7000),
        ("HF_HUB_OFFLINE", {"revision": "pipeline", "subfolder": "text_encoder"}, MAX_PIXELS),
    ],
    indirect=["lose_hub"],
    ids=["model", "pipeline"],
)
def test_a_full_cache_needs_no_hub_and_waits_for_none(
    lose_hub, monkeypatch, caplog, fill, options, pixels
):
    fill(**options)
    cause, waits = lose_hub(), []
    monkeypatch.setattr("time.sleep", waits.append)
    assert max_pixels(assert_has_weights_of(0, **options)) == pixels
    assert waits == []
    assert len(our_warnings(caplog)) == (cause == "unreachable")


@in_both_outages
def test_a_missing_shard_is_blamed_on_the_lost_hub(lose_hub):
    download("main", "*.json", "model-00001*")
    with pytest.raises(CheckpointError, match=rf"cannot get model-0.* {lose_hub()}"):
        VisionEncoder.from_pretrained("team/model", "cpu")


@in_both_outages
def test_settings_that_are_out_of_reach_are_not_replaced_by_defaults(lose_hub):
    download("main", "config.json", "model*")
    cause = lose_hub()
    preprocessor = assert_has_weights_of(0).preprocessor
    with pytest.raises(ValueError, match=rf"settings are unknown .*preprocessor_config.* {cause}"):
        preprocessor.prepare_images([picture(0)])


@pytest.mark.parametrize(
    ("lacks", "message"),
    [
        ("preprocessor_config.json", "settings are unknown"),
        ("config.json", r"cannot get config\.json"),
        ("model.safetensors.index.json", r"cannot get model\.safetensors or"),
        (TOWER_SHARDS[1], f"cannot get {TOWER_SHARDS[1]}"),
    ],
)
def test_a_cache_without_a_listing_cannot_say_that_a_file_does_not_exist(lose_hub, lacks, message):
    for name in (
        "config.json",
        "preprocessor_config.json",
        "model.safetensors.index.json",
        *TOWER_SHARDS,
    ):
        if name != lacks:
            hf_hub_download("team/model", name)  # as transformers does
    with pytest.raises(ValueError, match=rf"{message}.* {lose_hub()}"):
        VisionEncoder.from_pretrained("team/model", "cpu").encode_images([picture(0)])


def test_a_settings_file_that_is_out_of_reach_is_not_replaced_by_another(hub, lose_hub, tmp_path):
    hub.root = shutil.copytree(hub.root, tmp_path / "hub")
    (hub.root / COMMITS["main"] / "processor_config.json").write_text('{"image_processor": {}}')
    download("main", "config.json", "preprocessor*")
    lose_hub()
    with pytest.raises(ValueError, match=r"cannot get processor_config\.json"):
        open_checkpoint("team/model").preprocessor().prepare_images([picture(0)])


def test_accelerate_takes_no_defaults_for_settings_that_are_out_of_reach(lose_hub):
    download("main", "config.json", "model*")
    cause, model = lose_hub(), tiny_model("qwen2_vl")
    model.name_or_path = "team/model"
    with accelerate(model, CaptureConfig(token_budgets=[16], recorder="tape")) as encoder:
        with pytest.raises(ValueError, match=rf"preprocessor_config\.json .*{cause}"):
            encoder.encode_images([picture(0)])
        assert_replays_like(model, encoder, tiny_model("qwen2_vl"))


def test_accelerate_does_not_guess_the_revision(hub):
    model = tiny_model("qwen2_vl", seed=1)
    model.name_or_path = "team/model"
    download("v2")
    with accelerate(model) as encoder:
        assert max_pixels(encoder) == 1003520
    download("main")
    with accelerate(model) as encoder, pytest.raises(ValueError, match="may be any of 2"):
        encoder.encode_images([picture(0)])


def test_cached_video_settings_do_not_vouch_for_the_images(hub, lose_hub, tmp_path):
    hub.root = shutil.copytree(hub.root, tmp_path / "hub")
    (hub.root / COMMITS["main"] / "video_preprocessor_config.json").write_text("{}")
    download("main", "config.json", "video*")
    lose_hub()
    preprocessor = open_checkpoint("team/model").preprocessor()
    assert preprocessor.supports("video")
    assert not preprocessor.supports("image")


@pytest.mark.parametrize(
    ("status", "message"),
    [(403, "refuses access"), (404, "does not have it"), (503, "unreachable .*503")],
)
def test_listed_settings_that_fail_to_download_are_an_error(hub, status, message):
    hub.statuses["preprocessor_config.json"] = [status] * 99
    with pytest.raises(CheckpointError, match=rf"cannot get preprocessor_config.* {message}"):
        VisionEncoder.from_pretrained("team/model", "cpu")


def test_a_partial_cache_is_completed_from_the_hub(hub):
    download("main", "config.json", "model-00001*")
    assert max_pixels(assert_has_weights_of(0)) == 7000


@pytest.mark.parametrize("statuses", [[429], [503, 500]])
def test_a_download_from_a_busy_hub_is_tried_again(hub, statuses):
    hub.statuses["preprocessor_config.json"] = list(statuses)
    assert max_pixels(assert_has_weights_of(0)) == 7000


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_too_busy_to_list_files_is_an_outage(hub, caplog, status):
    hub.statuses[LISTING[1]] = [status]
    with pytest.raises(CheckpointError, match=rf"unreachable .*{status}"):
        VisionEncoder.from_pretrained("team/model", "cpu")
    download("main")
    hub.statuses[LISTING[1]] = [status]
    assert max_pixels(assert_has_weights_of(0)) == 7000
    assert "using only the cached files of team/model" in caplog.text


def test_a_hub_that_never_answers_is_an_outage(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        with pytest.raises(CheckpointError, match=r"unreachable .*Timeout"):
            VisionEncoder.from_pretrained("team/model", "cpu")


@pytest.mark.parametrize(
    ("revision", "message"),
    [("pickled", "only pickled weights"), ("adapter", "it names none")],
)
def test_pickles_and_an_adapter_without_a_base_are_refused_without_being_downloaded(
    hub, revision, message
):
    with pytest.raises(CheckpointError, match=message):
        VisionEncoder.from_pretrained("team/model", "cpu", revision=revision)
    assert {name for _, name in hub.requests} <= {LISTING[1], "config.json", "adapter_config.json"}


def test_an_index_that_names_shards_which_the_hub_lacks(hub):
    with pytest.raises(CheckpointError, match=r"lacks model-00001.* replace .*index.* stale"):
        VisionEncoder.from_pretrained("team/model", "cpu", revision="stale")


def test_a_subfolder_comes_with_its_processor_and_nothing_else(hub):
    encoder = assert_has_weights_of(0, revision="pipeline", subfolder="text_encoder")
    assert max_pixels(encoder) == MAX_PIXELS
    fetched = {name.partition("/")[0] for command, name in hub.requests if command == "GET"}
    assert fetched == {LISTING[1], "text_encoder", "processor", "model_index.json"}
    with pytest.raises(CheckpointError, match=r"diffusers pipeline; .* such as text_encoder"):
        VisionEncoder.from_pretrained("team/model", "cpu", revision="pipeline")
    with pytest.raises(CheckpointError, match=r"has no encoder/config\.json on the hub"):
        VisionEncoder.from_pretrained("team/model", "cpu", revision="pipeline", subfolder="encoder")


def test_accelerate_finds_the_processor_of_a_pipeline_on_the_hub(hub):
    model = tiny_model("qwen2_vl")
    model.name_or_path, model.config._commit_hash = "team/model", COMMITS["pipeline"]
    with accelerate(model) as encoder:
        assert max_pixels(encoder) == MAX_PIXELS


@pytest.mark.parametrize(
    ("mirror_status", "name", "revision", "message"),
    [
        (None, "team/absent", None, "no such folder or repository"),
        (None, "team/gated", None, "accept its terms"),
        (None, "team/model", "v9", "no revision 'v9'"),
        (404, "team/absent", None, "refuses access, so check the name"),
        (404, "team/gated", None, "refuses access, .* your token"),
        (404, "team/model", "v9", "does not have it at 'v9'"),
    ],
)
def test_refusals_come_at_once_and_name_the_remedy(
    hub, monkeypatch, mirror_status, name, revision, message
):
    hub.mirror_status, waits = mirror_status, []
    monkeypatch.setattr("time.sleep", waits.append)
    with pytest.raises(CheckpointError, match=rf"cannot get config\.json of {name}: .*{message}"):
        VisionEncoder.from_pretrained(name, "cpu", revision=revision)
    assert waits == []


@in_both_outages
def test_a_lost_hub_with_nothing_cached_fails_at_once(lose_hub, monkeypatch):
    cause, waits = lose_hub(), []
    monkeypatch.setattr("time.sleep", waits.append)
    with pytest.raises(CheckpointError, match=rf"config\.json .* {cause} .* local folder$"):
        VisionEncoder.from_pretrained("team/model", "cpu")
    assert waits == []


def test_encode_uses_the_revision_that_it_is_given(hub, tmp_path):
    picture(0).save(path := tmp_path / "a.png")
    options = ["--revision=v2", "--device=cpu", "--min-pixels=3136", f"--out={tmp_path / 'out'}"]
    assert main(["encode", "team/model", str(path), *options]) == 0
    pixels, grid = transformers.Qwen2VLImageProcessor()(picture(0), return_tensors="pt").values()
    wanted = expected(model_of(1).model.visual, pixels, grid)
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


@pytest.mark.parametrize("requests_before_move", [2, 3, 4])
def test_a_branch_that_moves_during_a_load_mixes_no_commits(hub, monkeypatch, requests_before_move):
    answer = Handler.answer

    def move_and_answer(*arguments, **options):
        if len(hub.requests) == requests_before_move:
            monkeypatch.setitem(COMMITS, "moving", COMMITS["v2"])
        answer(*arguments, **options)

    monkeypatch.setitem(COMMITS, "moving", COMMITS["main"])
    monkeypatch.setattr(Handler, "answer", move_and_answer)
    assert max_pixels(assert_has_weights_of(0, revision="moving")) == 7000


def test_a_cache_that_cannot_keep_the_listing_is_no_outage(hub, monkeypatch, caplog):
    monkeypatch.setattr(
        "mm_encoder_graphs.checkpoint.hub.get_cached_repo_tree", lambda *_, **__: []
    )
    assert open_checkpoint("team/model", "v2").preprocessor().supports("image")
    assert "using only the cached files" not in caplog.text
