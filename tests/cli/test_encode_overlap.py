"""Jobs that overlap on one --out. One runs from start to end at a chosen point in the other."""

import multiprocessing
import os
import re
import signal
from contextlib import closing
from pathlib import Path

import pytest

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.batch import inputs
from mm_encoder_graphs.batch.local import LocalStorage, busy_since
from mm_encoder_graphs.batch.ranks import Rank
from mm_encoder_graphs.batch.reports import Reports
from mm_encoder_graphs.engine.engine import Engine
from tests.support.media_files import read_report, write_image
from tests.support.media_jobs import assert_outputs, before_first_call, encode, forked

OUT = Path("out")


@pytest.fixture
def halves(model):
    """Two lists, each with a picture, a damaged picture and a text."""
    for seed, half in enumerate("ab"):
        write_image(Path(half, "good.png"), seed)
        Path(half, "bad.png").touch()
        Path(half, "notes").write_text("x")
        Path(f"{half}.txt").write_text(half)


def reported(kind):
    paths = (path for report in OUT.glob(f"{kind}*.jsonl") for path in read_report(report))
    return sorted(map(os.path.relpath, paths))


def test_the_second_job_to_finish_a_name_fails_it(model, monkeypatch):
    names, statuses = [f"{number}.png" for number in range(5)], []
    for name in names:
        write_image(Path("train", name), 0)
        write_image(Path("val", name), 1)
    before_first_call(monkeypatch, Engine, "run", lambda: statuses.append(encode(model, "val")))
    assert (encode(model, "train"), statuses) == (1, [0])
    assert_outputs(OUT, dict.fromkeys(names, 1))
    at_once = read_report(OUT / "failures.jsonl")
    assert len(at_once) == len(names)
    assert encode(model, "train") == 1
    assert read_report(OUT / "failures.jsonl") == at_once


@pytest.mark.parametrize(
    "point",
    [(inputs, "find_inputs"), (VisionEncoder, "from_pretrained"), (VisionEncoder, "close")],
    ids=["listing", "loading", "ending"],
)
@pytest.mark.usefixtures("halves")
def test_both_jobs_reports_stay_until_a_lone_run(model, monkeypatch, capsys, point):
    OUT.mkdir()
    (OUT / "failures.jsonl").write_text('{"input": "/earlier", "reason": ""}\n')
    os.utime(OUT / "failures.jsonl", (0, 0))
    before_first_call(monkeypatch, *point, lambda: encode(model, "--from-list", "b.txt"))
    assert encode(model, "--from-list", "a.txt") == 1
    assert reported("failures") == ["a/bad.png", "b/bad.png"]
    assert reported("skipped") == ["a/notes", "b/notes"]
    named = re.findall(r"failed \(see (\S+)\)", capsys.readouterr().out)
    in_order = "ab" if point[1] == "close" else "ba"
    for report, half in zip(named, in_order, strict=True):
        assert list(read_report(Path(report))) == [os.path.abspath(f"{half}/bad.png")]

    assert encode(model, "--from-list", "a.txt") == 1
    assert sorted(os.listdir(OUT)) == ["a", "b", "failures.jsonl", "skipped.jsonl"]
    assert reported("failures") == ["a/bad.png"]


@pytest.mark.usefixtures("halves")
def test_a_job_on_more_ranks_that_is_killed_meanwhile_keeps_its_report(model, monkeypatch):
    reader, writer = multiprocessing.Pipe(duplex=False)

    def other_job():
        with closing(LocalStorage(OUT, Rank(1, 2), busy_since(OUT))):
            Reports(OUT, Rank(1, 2), 1).failed(os.path.abspath("b/bad.png"), ValueError("bad"))
            writer.send("at work")
            signal.pause()

    with reader, writer, forked(other_job) as other:
        assert reader.poll(120)
        before_first_call(
            monkeypatch, VisionEncoder, "from_pretrained", lambda: (other.kill(), other.join())
        )
        assert encode(model, "--from-list", "a.txt") == 1
    assert reported("failures") == ["a/bad.png", "b/bad.png"]
    assert not list(OUT.glob(".*"))
