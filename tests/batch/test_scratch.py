"""Which scratch folders, locks and reports a job clears, and which it keeps."""

import errno
import fcntl
import os
import time
from contextlib import closing

import pytest

from mm_encoder_graphs.batch.names import lock_name
from mm_encoder_graphs.batch.ranks import Rank
from mm_encoder_graphs.batch.reports import EarlierReports, Reports
from mm_encoder_graphs.batch.scratch import ScratchFolder
from tests.support.media_files import files_under, read_report


def run_job(root, rank, job="job"):
    earlier = EarlierReports(root, rank, job)
    with closing(ScratchFolder(root, rank, job)) as scratch:
        scratch.clear_leftovers()
        earlier.remove()


@pytest.mark.parametrize("lock_error", [None, errno.ENOLCK, errno.ENOSYS])
def test_a_rank_clears_only_the_leftovers_that_it_owns(tmp_path, monkeypatch, lock_error):
    def refuse(*arguments):
        raise OSError(lock_error, "No locks available")

    if lock_error:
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
        scratch = set(tmp_path.iterdir())
        run_job(tmp_path, Rank())
        assert set(tmp_path.iterdir()) == scratch != set()
    assert not list(tmp_path.iterdir())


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
    jobs = {name: EarlierReports(tmp_path, Rank(), name) for name in "ab"}
    for name, earlier in jobs.items():
        earlier.remove()
        with closing(Reports(tmp_path, Rank(), 1)) as reports:
            reports.failed(name, ValueError("bad"))
    assert read_report(tmp_path / "failures.jsonl") == {"a": "bad"}
    assert read_report(tmp_path / "failures.job-2.jsonl") == {"b": "bad"}


def test_a_job_that_ends_while_the_folder_is_listed_keeps_its_report(tmp_path, monkeypatch):
    with closing(Reports(tmp_path, Rank(), 1)) as first:
        first.failed("a", ValueError("bad"))
        os.utime(tmp_path / "failures.jsonl", (0, 0))
    times = iter([time.time() - 60, time.time() + 60])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: next(times))
        second = EarlierReports(tmp_path, Rank(), "second")
    second.remove()
    assert files_under(tmp_path) == ["failures.jsonl"]
