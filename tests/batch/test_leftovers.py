"""Which scratch folders, locks and reports a job clears, and which it keeps."""

import errno
import fcntl
import os
import time
from contextlib import closing

import pytest

from mm_encoder_graphs.batch.locks import flock
from mm_encoder_graphs.batch.names import lock_name
from mm_encoder_graphs.batch.ranks import Rank
from mm_encoder_graphs.batch.reports import Reports
from mm_encoder_graphs.batch.scratch import ScratchFolder
from tests.support.media_files import files_under, read_report


def run_job(root, rank, job="job"):
    with (
        closing(Reports(root, rank, job)) as reports,
        closing(ScratchFolder(root, rank, job)) as scratch,
    ):
        scratch.clear_leftovers()
        reports.remove_earlier()


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_rank_clears_only_the_leftovers_that_it_owns(tmp_path, monkeypatch, has_locks):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    for rank in range(4):
        (tmp_path / f".partial-{rank}-{'0' * 16}").mkdir()
        (tmp_path / f".partial-{rank}-{'0' * 16}" / "half").touch()
        (tmp_path / f"failures.rank-{rank}.jsonl").touch()
    for name in ("failures.jsonl", "skipped.rank-2.job-3.jsonl", lock_name("a"), "notes.partial"):
        (tmp_path / name).touch()
    run_job(tmp_path, Rank(0, 2))
    assert files_under(tmp_path) == [
        *(f".partial-{rank}-{'0' * 16}/half" for rank in (1, 3)),
        *(f"failures.rank-{rank}.jsonl" for rank in (1, 3)),
        "notes.partial",
    ]


def test_the_scratch_folder_of_a_live_job_is_left_alone(tmp_path):
    with closing(ScratchFolder(tmp_path, Rank(), "job")):
        [scratch] = tmp_path.iterdir()
        run_job(tmp_path, Rank())
        assert list(tmp_path.iterdir()) == [scratch]
    assert not list(tmp_path.iterdir())


def test_a_live_job_of_the_first_release_keeps_its_files(tmp_path):
    scratch, report = tmp_path / f".partial-0-{'0' * 16}", tmp_path / "failures.jsonl"
    scratch.mkdir()
    report.touch()
    with flock(scratch, os.O_RDONLY):
        run_job(tmp_path, Rank())
    assert set(tmp_path.iterdir()) == {scratch, report}


@pytest.mark.parametrize(
    ("rank", "job", "is_kept"),
    [(1, "job", False), (1, "other", True), (0, "job", True)],
    ids=["a rank of this job", "a rank of another", "the same command"],
)
def test_the_report_of_an_ended_rank_stays_while_another_job_lives(tmp_path, rank, job, is_kept):
    (tmp_path / "failures.rank-0.jsonl").touch()
    with closing(ScratchFolder(tmp_path, Rank(rank, 2), job)):
        run_job(tmp_path, Rank(0, 2))
    assert (tmp_path / "failures.rank-0.jsonl").exists() == is_kept


def test_jobs_that_begin_together_replace_only_the_earlier_report(tmp_path):
    (tmp_path / "failures.jsonl").write_text("earlier")
    jobs = {name: Reports(tmp_path, Rank(), name) for name in "ab"}
    for name, reports in jobs.items():
        with closing(reports):
            reports.remove_earlier()
            reports.add("failures", name, "bad")
    assert read_report(tmp_path / "failures.jsonl") == {"a": "bad"}
    assert read_report(tmp_path / "failures.job-2.jsonl") == {"b": "bad"}


def test_a_job_that_ends_while_the_folder_is_listed_keeps_its_report(tmp_path, monkeypatch):
    first = Reports(tmp_path, Rank(), "first")
    first.add("failures", "a", "bad")
    os.utime(first.path("failures"), (0, 0))
    first.close()
    times = iter([time.time() - 60, time.time() + 60])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: next(times))
        second = Reports(tmp_path, Rank(), "second")
    second.remove_earlier()
    assert files_under(tmp_path) == ["failures.jsonl"]
