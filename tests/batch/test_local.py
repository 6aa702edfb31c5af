"""Which scratch folders, locks and reports a job clears, and which it keeps."""

import errno
import fcntl
import os
import time
from contextlib import closing

import pytest

from mm_encoder_graphs.batch.local import LocalStorage, busy_since
from mm_encoder_graphs.batch.names import lock_name
from mm_encoder_graphs.batch.ranks import Rank
from mm_encoder_graphs.batch.reports import Reports
from tests.support.media_files import files_under, read_report


def storage_of(root, rank, seconds_ago=0):
    return closing(LocalStorage(root, rank, busy_since(root) - seconds_ago * 10**9))


def run_job(root, rank):
    with storage_of(root, rank) as storage:
        storage.clear_leftovers()


def write_report(path, seconds_ago=60):
    path.write_text("earlier")
    os.utime(path, (time.time() - seconds_ago,) * 2)


@pytest.mark.parametrize("lock_error", [None, errno.ENOLCK, errno.ENOSYS])
def test_a_rank_clears_only_the_leftovers_that_it_owns(tmp_path, monkeypatch, lock_error):
    def refuse(*arguments):
        raise OSError(lock_error, "No locks available")

    if lock_error:
        monkeypatch.setattr(fcntl, "flock", refuse)
    for rank in range(4):
        (tmp_path / f".partial-{rank}-{'0' * 16}").mkdir()
        (tmp_path / f".partial-{rank}-{'0' * 16}" / "half").touch()
        write_report(tmp_path / f"failures.rank-{rank}.jsonl")
    for name in ("failures.jsonl", "skipped.rank-2.job-3.jsonl", lock_name("a"), "notes.partial"):
        write_report(tmp_path / name)
    run_job(tmp_path, Rank(0, 2))
    assert files_under(tmp_path) == [
        *(f".partial-{rank}-{'0' * 16}/half" for rank in (1, 3)),
        *(f"failures.rank-{rank}.jsonl" for rank in (1, 3)),
        "notes.partial",
    ]


def test_the_scratch_folder_of_a_live_job_is_left_alone(tmp_path):
    with storage_of(tmp_path, Rank()):
        scratch = set(tmp_path.iterdir())
        run_job(tmp_path, Rank())
        assert set(tmp_path.iterdir()) == scratch != set()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("began", "is_kept"), [(30, False), (90, True)])
def test_a_report_stays_while_a_process_that_overlapped_it_lives(tmp_path, rank, began, is_kept):
    write_report(tmp_path / "failures.rank-0.jsonl", seconds_ago=60)
    with storage_of(tmp_path, Rank(rank, 2), seconds_ago=began):
        run_job(tmp_path, Rank(0, 2))
    assert (tmp_path / "failures.rank-0.jsonl").exists() == is_kept
    run_job(tmp_path, Rank(0, 2))
    assert not list(tmp_path.iterdir())


def test_a_report_that_has_just_ended_is_replaced(tmp_path):
    for _ in range(20):
        with closing(Reports(tmp_path, Rank(), 1)) as reports:
            reports.failed("a", ValueError("bad"))
        run_job(tmp_path, Rank())
        assert not list(tmp_path.iterdir())


def test_jobs_that_begin_together_replace_only_the_earlier_report(tmp_path):
    write_report(tmp_path / "failures.jsonl")
    with storage_of(tmp_path, Rank(), 1) as first, storage_of(tmp_path, Rank(), 1) as second:
        for name, storage in {"a": first, "b": second}.items():
            storage.clear_leftovers()
            with closing(Reports(tmp_path, Rank(), 1)) as reports:
                reports.failed(name, ValueError("bad"))
    assert read_report(tmp_path / "failures.jsonl") == {"a": "bad"}
    assert read_report(tmp_path / "failures.job-2.jsonl") == {"b": "bad"}


def test_a_job_that_ends_after_another_began_keeps_its_old_report(tmp_path):
    with closing(Reports(tmp_path, Rank(), 1)) as first:
        first.failed("a", ValueError("bad"))
        os.utime(tmp_path / "failures.jsonl", (0, 0))
    with storage_of(tmp_path, Rank(), seconds_ago=1) as second:
        second.clear_leftovers()
    assert files_under(tmp_path) == ["failures.jsonl"]
