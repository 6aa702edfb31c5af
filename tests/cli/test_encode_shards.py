import errno
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs import load_output
from mm_encoder_graphs.batch import pipeline, rows
from mm_encoder_graphs.batch.rows import ResultsWriter, read_footer
from mm_encoder_graphs.batch.shard_job import Shard
from mm_encoder_graphs.engine.engine import Engine
from tests.support.faulty_decoder import use_faulty_decoder
from tests.support.media_files import (
    clip,
    files_under,
    noise,
    read_report,
    tiff,
    write_image,
    write_video,
)
from tests.support.media_jobs import (
    assert_is_result_of,
    assert_outputs,
    before_first_call,
    encode,
    forked,
)
from tests.support.shards import assert_rows, png, read_rows, write_parquet, write_shard, write_tar

pa = pytest.importorskip("pyarrow")
IN, OUT = Path("in"), Path("out")
RESULTS = {"a.parquet": OUT / "a.encoded.parquet", "a.tar": OUT / "a.tar.encoded.parquet"}
SHARD, RESULT = IN / "a.parquet", RESULTS["a.parquet"]
in_each_format = pytest.mark.parametrize("name", RESULTS)


@pytest.fixture(autouse=True)
def _one_decoder(monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_READERS", 1)


def version(path):
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns, path.read_bytes()


def failure():
    [reason] = read_report(OUT / "failures.jsonl").values()
    return reason


def test_a_bad_row_costs_no_other(model, capsys):
    cells = [png(0), png(1)[:200], None, b"", b"text", png(2), png(3, 1, 300)]
    write_parquet(SHARD, {"image": cells, "caption": ["a"] * 7}, row_group_size=3)
    wanted = [
        0,
        "cut short",
        "cell is empty",
        "file is empty",
        "not a supported",
        2,
        "aspect ratio",
    ]
    assert encode(model, SHARD) == 1
    assert_rows(RESULT, wanted)
    printed = capsys.readouterr()
    assert "2 encoded into out, 5 failed in shards (see their error" in printed.out
    assert "a.parquet, row 2 (2): the cell is empty" in printed.err
    assert os.listdir(OUT) == [RESULT.name]
    before = version(RESULT)
    assert encode(model, SHARD) == 1
    assert "0 encoded into out, 2 already done, 5 failed in shards" in capsys.readouterr().out
    assert version(RESULT) == before


def test_a_file_that_datasets_wrote_gives_one_that_it_reads(model, tmp_path):
    datasets = pytest.importorskip("datasets")
    cells = [{"bytes": png(seed), "path": f"{seed}.png"} for seed in range(3)]
    dataset = datasets.Dataset.from_dict({"photo": cells}).cast_column("photo", datasets.Image())
    dataset.to_parquet("a.parquet")
    assert encode(model, "a.parquet", "--column", "photo") == 0
    assert_rows(RESULT, {f"{seed}.png": seed for seed in range(3)})
    results = datasets.Dataset.from_parquet(str(RESULT), cache_dir=tmp_path / "cache")
    assert_is_result_of(results[2]["result"], 2)
    assert_is_result_of(results.data["result"][1], 1)


def test_many_rows_keep_their_order_under_graphs(model, target, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_READERS", 2)
    monkeypatch.setattr(rows, "_ROW_GROUP_BYTES", 20_000)
    device, recorder = target
    write_shard(IN / "a.tar", seeds := [number % 11 for number in range(60)])
    Path("profile").write_text(f'token_budgets = [128]\nrecorder = "{recorder}"')
    assert encode(model, IN, "--config", "profile", "--device", device, "--dtype", "fp32") == 0
    assert_rows(RESULTS["a.tar"], seeds)


def test_a_row_is_what_its_loose_file_gives(model):
    pytest.importorskip("av")
    write_image(IN / "a.png")
    write_video(IN / "b.mp4", clip(8))
    (IN / "c.tif").write_bytes(tiff(noise(0), noise(1)))
    names = sorted(os.listdir(IN))
    write_tar(IN / "d.tgz", {name: (IN / name).read_bytes() for name in names}, "w:gz")
    write_parquet(IN / "e.parquet", {"image": [[png(0), png(1)]]})
    assert encode(model, IN, "--fps=5", "--max-pixels=4000") == 0
    for name, row in zip(names, read_rows(OUT / "d.tgz.encoded.parquet"), strict=True):
        ours, loose = load_output(row["result"]), load_output(OUT / f"{name}.safetensors")
        for field in ("embeddings", "grid_thw", "timestamps"):
            torch.testing.assert_close(getattr(ours, field), getattr(loose, field))
        differing = {key for key, _ in ours.metadata.items() ^ loose.metadata.items()}
        assert differing == {"model", "source", "source_stamp"}
    [of_list] = read_rows(OUT / "e.encoded.parquet")
    torch.testing.assert_close(load_output(of_list["result"]).embeddings, loose.embeddings)


def test_a_folder_as_img2dataset_writes_it_may_hold_the_output(model, capsys):
    write_tar(IN / "0.tar", {"0.png": png(0), "0.txt": b"a cat", "0.json": b"{}"})
    write_parquet(IN / "0.parquet", {"caption": ["a cat"]})
    write_parquet(IN / "empty.parquet", {"image": pa.array([], "binary")})
    write_tar(IN / "code.tar", {"main.c": b""})
    for arguments in ([IN], [IN], [IN / "*"], IN.glob("0.t*")):
        assert encode(model, *arguments, out=IN) == 0
        assert len(list(IN.glob("*.encoded.parquet"))) == 2
    assert "1 encoded into in, 2 skipped" in capsys.readouterr().out
    assert_rows(IN / "0.tar.encoded.parquet", [0])
    assert_rows(IN / "empty.encoded.parquet", [])
    assert encode(model, IN / "0.parquet") == 1
    assert "no column 'image'" in failure()


def test_no_path_of_this_machine_is_in_the_output(model, tmp_path, monkeypatch):
    def refuse(engine, items):
        if any(item.grid == (1, 8, 8) for item in items):
            raise RuntimeError(f"see {tmp_path}/my files/log and '{model}/config.json'")
        return run(engine, items)

    run = Engine.run
    monkeypatch.setattr(Engine, "run", refuse)
    cells = [png(0), None, png(1, 112, 112)]
    images = [{"bytes": cell, "path": f"{tmp_path}/{n}.png"} for n, cell in enumerate(cells)]
    write_parquet(SHARD, {"image": images})
    assert encode(model, SHARD.absolute(), out=OUT.absolute()) == 1
    assert_rows(RESULT, {"0.png": 0, "1.png": "no bytes", "2.png": "see log and 'config.json'"})
    with RESULT.open("rb") as file:
        footer = read_footer(file)
    assert footer["model"] == model.name
    for folder in (tmp_path, model.parent):
        assert folder.name not in repr([read_rows(RESULT), footer])


@in_each_format
def test_a_finished_shard_is_not_touched_until_its_rows_change(model, monkeypatch, name):
    write_shard(IN / name, [0, 1])
    assert encode(model, IN) == 0
    before = version(RESULTS[name])
    assert encode(shutil.copytree(model, "model"), shutil.copytree(IN, "copy"), "--overwrite") == 0
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "rows", lambda _: pytest.fail("read"))
        assert encode(model, IN) == 0
    assert version(RESULTS[name]) == before
    write_shard(IN / name, [1, 0])
    assert encode(model, IN) == 0
    assert_rows(RESULTS[name], [1, 0])


@pytest.mark.parametrize(
    ("arguments", "because"),
    [
        ([IN, "--max-pixels=4000"], "other settings: max_pixels unset, not 4000"),
        ([IN, "--fps=1"], "other settings: fps unset, not 1"),
        ([IN, "--storage-dtype=bf16"], "other settings: storage_dtype unset, not bfloat16"),
        ([IN, "--column=mask"], "another file or column, a.parquet#"),
        ([IN, "--key-column=id"], "another file or column"),
        (["other"], "another file or column"),
    ],
)
def test_another_result_is_replaced_only_on_request(model, arguments, because):
    write_parquet(SHARD, {"image": [png(0)], "mask": [png(1)], "id": [7]})
    write_shard(Path("other/a.parquet"), [2])
    encode(model, IN)
    before = version(RESULT)
    assert encode(model, *arguments) == 1
    assert because in failure()
    assert "--overwrite" in failure()
    assert version(RESULT) == before
    assert encode(model, *arguments, "--overwrite") == 0
    assert version(RESULT) != before
    assert encode(model, *arguments) == 0


def test_another_models_result_and_a_foreign_file_are_kept(model, checkpoint):
    write_shard(SHARD, [0])
    encode(model, IN)
    assert encode(checkpoint("qwen3_vl"), IN) == 1
    assert "another model" in failure()
    before = version(write_shard(RESULT, [1]))
    assert encode(model, IN, "--overwrite") == 1
    assert ("is in the way" in failure(), version(RESULT)) == (True, before)


def test_two_shards_never_share_an_output(model):
    write_shard(SHARD, [0])
    write_shard(Path("a.parquet"), [1])
    Path("list").write_text("a.parquet")
    assert encode(model, IN, "--from-list", "list", "--overwrite") == 1
    assert_rows(RESULT, [0])


@in_each_format
@pytest.mark.parametrize("damage", ["cut", "pointer", "empty"])
def test_a_damaged_shard_gives_no_output_and_costs_no_other(model, name, damage):
    data = write_shard(IN / name, range(9)).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    (IN / name).write_bytes({"cut": data[:20_000], "pointer": pointer, "empty": b""}[damage])
    write_shard(IN / "b.tar", [3])
    assert encode(model, IN) == 1
    assert ("git lfs pull" if damage == "pointer" else "the shard cannot be read") in failure()
    assert files_under(OUT) == ["b.tar.encoded.parquet", "failures.jsonl"]
    assert_rows(OUT / "b.tar.encoded.parquet", [3])


def test_a_shard_that_changes_while_it_is_read_gives_no_output(model, monkeypatch):
    write_shard(SHARD, [0])
    before_first_call(monkeypatch, Shard, "rows", lambda: os.utime(SHARD, (0, 0)))
    assert encode(model, IN) == 1
    assert (failure(), RESULT.exists()) == ("the shard changed while it was read", False)


@in_each_format
def test_the_output_of_a_shard_that_is_now_damaged_is_set_aside(model, capsys, name):
    data = write_shard(IN / name, [0, 1]).read_bytes()
    encode(model, IN)
    before = version(RESULTS[name])
    (IN / name).write_bytes(data[:1000])
    assert encode(model, IN) == 1
    assert not list(OUT.glob("*.parquet"))
    (IN / name).write_bytes(data)
    assert encode(model, IN) == 0
    assert (os.listdir(OUT), version(RESULTS[name])) == ([RESULTS[name].name], before)


def test_the_advice_to_name_a_column_works(model):
    write_tar(IN / "a.tar", {"0.png": png(0), "0.mask.png": png(1), "1.png": png(2)})
    assert encode(model, IN) == 1
    assert encode(model, IN, "--column=png", "--overwrite") == 0
    assert_rows(RESULTS["a.tar"], [0, 2])


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("full"), ValueError("every row")])
def test_a_shard_that_failed_for_no_fault_of_its_rows_is_encoded_again(model, monkeypatch, fault):
    def failing(engine, items):
        if isinstance(fault, ValueError) or any(item.grid == (1, 8, 8) for item in items):
            raise fault
        return run(engine, items)

    run = Engine.run
    write_parquet(SHARD, {"image": [png(0), png(1, 112, 112)]})
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "run", failing)
        assert encode(model, IN) == 1
    assert str(fault) in read_rows(RESULT)[1]["error"]
    assert encode(model, IN) == 0
    assert [row["error"] for row in read_rows(RESULT)] == [None, None]


def test_a_decoders_crash_costs_one_row(model, monkeypatch):
    use_faulty_decoder(monkeypatch)
    write_tar(IN / "a.tar", {"a.png": png(0), "b-segfault.png": png(1), "c.png": png(2)})
    assert encode(model, IN) == 1
    assert_rows(RESULTS["a.tar"], {"a": 0, "b-segfault": "the decoder crashed", "c": 2})


def test_a_result_over_the_limit_costs_one_row(model, monkeypatch):
    monkeypatch.setattr(rows, "MAX_CELL_BYTES", 10_000)
    write_parquet(SHARD, {"image": [png(0, 224, 224), png(1)]})
    assert encode(model, IN) == 1
    assert_rows(RESULT, ["the result is over the limit of 10,000 bytes", 1])


@pytest.mark.usefixtures("forks_share_the_fork_server")
@pytest.mark.parametrize("fault", ["kill", "full disk", "Ctrl-C"])
def test_a_stopped_job_leaves_nothing_that_looks_finished(model, capsys, fault):
    def stopping(writer, key, *rest):
        add(writer, key, *rest)
        if key == "3" and fault == "kill":
            signal.raise_signal(signal.SIGKILL)
        elif key == "3":
            raise KeyboardInterrupt if fault == "Ctrl-C" else OSError(errno.ENOSPC, "No space left")

    write_shard(SHARD, [0])
    write_shard(IN / "b.tar", range(6))
    add = ResultsWriter.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResultsWriter, "add", stopping)
        patch.setattr(rows, "_ROW_GROUP_BYTES", 1)
        if fault == "kill":
            with forked(lambda: encode(model, IN)) as job:
                job.join(120)
            assert list(OUT.glob(".partial-*/*"))
        else:
            assert encode(model, IN) == (130 if fault == "Ctrl-C" else 2)
            assert os.listdir(OUT) == [RESULT.name]
    assert list(OUT.rglob("*.parquet")) == [RESULT]
    assert encode(model, IN) == 0
    assert "6 encoded into out, 1 already done" in capsys.readouterr().out
    assert len(os.listdir(OUT)) == 2
    assert_rows(OUT / "b.tar.encoded.parquet", range(6))


@pytest.mark.parametrize(("other", "status"), [(IN, 0), ("other", 1)])
def test_two_jobs_on_one_folder_lose_nothing(model, monkeypatch, other, status):
    write_shard(SHARD, [0, 1])
    write_shard(Path("other/a.parquet"), [2])
    statuses = []
    before_first_call(
        monkeypatch, ResultsWriter, "finish", lambda: statuses.append(encode(model, other))
    )
    assert (encode(model, IN), statuses) == (status, [0])
    assert_rows(RESULT, [2] if status else [0, 1])


def test_ranks_share_the_shards(model, monkeypatch):
    for seed in range(4):
        write_shard(IN / f"{seed}.tar", [seed])
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        assert encode(model, IN) == 0
        assert len(os.listdir(OUT)) == 2 * rank + 2
    for seed in range(4):
        assert_rows(OUT / f"{seed}.tar.encoded.parquet", [seed])


@pytest.mark.parametrize("suffix", [".parquet", ".tar", ".png"])
def test_the_size_is_estimated_early_and_progress_is_in_rows(model, capsys, suffix):
    for number in range(100 if suffix == ".png" else 2):
        path = IN / f"{number}{suffix}"
        write_image(path) if suffix == ".png" else write_shard(path, [0] * 50)
    assert encode(model, IN) == 0
    printed, unit = capsys.readouterr().err, "file" if suffix == ".png" else "row"
    [(estimate, count)] = re.findall(rf"take about ([\d.]+)kB, .* each of (\d+) {unit}s", printed)
    files = OUT.iterdir()
    results = [path.read_bytes() for path in files] if unit == "file" else []
    results += [row["result"] for path in OUT.glob("*.parquet") for row in read_rows(path)]
    assert float(estimate) == pytest.approx(sum(map(len, results)) / 1000, rel=0.15)
    assert int(count) == pytest.approx(100, rel=0.15)
    assert re.search(rf"100/100 .*({unit}/s|s/{unit})", printed)


def test_a_storage_dtype_applies_to_rows_and_to_files(model):
    write_shard(SHARD, [0])
    write_image(IN / "b.png")
    assert encode(model, IN, out="exact") == encode(model, IN, "--storage-dtype=float16") == 0
    wanted = load_output("exact/b.png.safetensors").embeddings.half()
    for stored in (read_rows(RESULT)[0]["result"], OUT / "b.png.safetensors"):
        torch.testing.assert_close(load_output(stored).embeddings, wanted)
        settings = json.loads(load_output(stored).metadata["settings"])
        assert (settings["dtype"], settings["storage_dtype"]) == ("float32", "float16")
    assert encode(model, IN, "--storage-dtype=fp32", out="exact") == 0
    assert_outputs(Path("exact"), {"b.png": 0})


def test_a_value_that_the_storage_dtype_cannot_hold_fails_its_input(model, monkeypatch):
    run = Engine.run
    monkeypatch.setattr(Engine, "run", lambda *arguments: run(*arguments) * 1e9)
    write_shard(SHARD, [0])
    write_image(IN / "b.png")
    assert encode(model, IN, "--storage-dtype=float16") == 1
    assert_rows(RESULT, ["overflows torch.float16"])
    assert "overflows torch.float16" in failure()


def test_mistakes_are_reported_before_the_model_is_loaded(model, monkeypatch, capsys):
    write_shard(SHARD, [0])
    assert encode("no-such-model", IN, "--storage-dtype=int8") == 2
    assert "dtype must be one of bfloat16" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert encode("no-such-model", IN) == 2
    assert "need the shards extra" in capsys.readouterr().err
    write_image(IN / "b.png")
    assert encode(model, IN) == 0  # as a folder of photos with a table of their captions
    assert "need the shards extra" in (OUT / "skipped.jsonl").read_text()
