import os
from types import SimpleNamespace

import pytest

from mm_encoder_graphs.batch import source
from mm_encoder_graphs.batch.source import InputFile


@pytest.mark.parametrize(
    ("changed", "age", "wait"),
    [(9.5, 0.005, 0.015), (9.5, 0.5, 0), (9, 0.5, 1.5), (9, -3600, 0)],
    ids=["fine times", "an older file", "whole seconds", "a wrong clock"],
)
def test_a_file_is_read_only_after_the_tick_of_its_last_change(
    tmp_path, monkeypatch, changed, age, wait
):
    path, waits = tmp_path / "a", []
    path.write_bytes(b"old")
    stat = SimpleNamespace(st_size=3, st_ctime=changed, st_ctime_ns=int(changed * 1e9))

    def sleep(seconds):
        waits.append(seconds)
        path.write_bytes(b"new")

    monkeypatch.setattr(source, "time", SimpleNamespace(time=lambda: changed + age, sleep=sleep))
    with path.open("rb") as file:
        file.read(1)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fstat", lambda _: stat)
            opened = InputFile(str(path), file)
        assert opened.content == (b"new" if wait else b"old")
    assert sum(waits) == pytest.approx(wait)


def test_an_equal_stamp_of_another_file_does_not_count(tmp_path):
    """Two files can have equal stamps, for example on disk images whose times were set to zero."""
    for name in "ab":
        (tmp_path / name).write_text(name)
    with (tmp_path / "a").open("rb") as file:
        opened = InputFile(file.name, file)
        assert opened.is_untouched_source_of(opened.metadata())
        assert not opened.is_untouched_source_of(opened.metadata() | {"source": f"{tmp_path}/b"})
