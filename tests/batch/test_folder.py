import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from mm_encoder_graphs.batch import local
from mm_encoder_graphs.batch.folder import OutputFolder
from mm_encoder_graphs.batch.inputs import Input
from mm_encoder_graphs.batch.local import LocalStorage, busy_since, locked
from mm_encoder_graphs.batch.names import lock_name
from mm_encoder_graphs.batch.ranks import Rank
from mm_encoder_graphs.output import EncoderOutput, serialized
from tests.support.media_jobs import before_first_call

OUT, NAME = Path("out"), "a.safetensors"
OUTPUT = EncoderOutput(torch.zeros(1, 2), (), torch.tensor([[1, 2, 2]]))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An output folder. The working folder holds four distinct input files, "0" to "3"."""
    monkeypatch.chdir(tmp_path)
    for source in "0123":
        (tmp_path / source).touch()
    with closing(LocalStorage(OUT, Rank(), busy_since(OUT))) as storage:
        yield OutputFolder(storage, SimpleNamespace(difference=lambda stored: None), overwrite=True)


def write(folder, source, name=NAME):
    item = Input(source, name, is_explicit=True, has_rival=True)
    source = os.path.abspath(source)
    check = partial(folder.check_replaceable, item, source=source, sha256=lambda: source)
    check(found := folder.find(name))
    with folder.writing(name, found, check) as file:
        file.write(serialized(OUTPUT, {"source": source, "source_sha256": source}))


def source_of(folder, name=NAME):
    return os.path.relpath(folder.find(name).metadata["source"])


def mark_stale(folder, source, name=NAME):
    return folder.mark_stale(name, os.path.abspath(source))


def is_held(path):
    try:
        with locked(path, timeout=0):
            return False
    except TimeoutError:
        return True


def unsupported(*arguments, **options):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@pytest.mark.parametrize(
    ("state", "lacking"),
    [
        ("free", None),
        ("free", "locks"),
        ("free", "links"),
        ("outdated", None),
        ("outdated", "links"),
        ("stale", None),
    ],
)
def test_exactly_one_of_several_writers_gets_an_output_name(folder, monkeypatch, state, lacking):
    together = Barrier(4)

    def takes(source, name):
        together.wait(60)
        try:
            write(folder, source, name)
        except ValueError:
            return False
        return True

    if lacking:
        missing = {"locks": (FileLock, "acquire"), "links": (os, "link")}[lacking]
        monkeypatch.setattr(*missing, unsupported)
    monkeypatch.setattr(local, "FileLock", partial(FileLock, poll_interval=1e-4))
    with ThreadPoolExecutor(4) as pool:
        for name in (f"{number}.safetensors" for number in range(25)):
            if state != "free":
                write(folder, "gone", name)
            if state == "stale":
                assert mark_stale(folder, "gone", name)
            took = list(pool.map(takes, "0123", [name] * 4))
            assert took.count(True) == 1
            assert source_of(folder, name) == str(took.index(True))
    assert {path.suffix for path in OUT.glob("[!.]*")} == {".safetensors"}
    assert len(list(OUT.glob(".*.lock"))) == 1  # the scratch folder's


def test_a_result_is_moved_only_under_its_lock(folder, monkeypatch):
    write(folder, "0")
    held, replace = [], os.replace

    def recording(old, new):
        if new.parent == OUT:
            held.append(is_held(OUT / lock_name(NAME)))
        replace(old, new)

    monkeypatch.setattr(os, "replace", recording)
    monkeypatch.setattr(os, "link", unsupported)
    write(folder, "0")
    assert mark_stale(folder, "0")
    assert folder.keep(NAME, folder.find(NAME), {"source_stamp": "new"})
    assert held == [True] * 4


@pytest.mark.parametrize("step", ["mark stale", "reinstate", "update"])
def test_a_result_that_another_job_has_just_written_stays(folder, monkeypatch, step):
    write(folder, "gone")
    if step == "reinstate":
        mark_stale(folder, "gone")
    stored = folder.find(NAME)
    before_first_call(monkeypatch, local, "locked", lambda: write(folder, "1"))
    if step == "mark stale":
        assert not mark_stale(folder, "0")
    else:
        assert not folder.keep(NAME, stored, {"source": "0"})
    assert source_of(folder) == "1"
    assert [path.name for path in OUT.glob("a.*")] == [NAME]


def test_a_foreign_file_with_the_stale_name_is_not_deleted(folder):
    (foreign := OUT / "a.stale").write_text("notes")
    write(folder, "0")
    assert (source_of(folder), foreign.read_text()) == ("0", "notes")
