import codecs
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import mm_encoder_graphs
from mm_encoder_graphs.batch.inputs import read_list
from mm_encoder_graphs.batch.names import name_hash

NAMES = ["a.png", "sub/café 1.png"]
TEXT = "a.png\nsub/café 1.png\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    for name in NAMES:
        Path(name).touch()


def entries(content, name="list.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(written, os.path.relpath(path)) for written, path in read_list(name)]


FORMS = {
    "plain": TEXT,
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "joined lists": "\ufeffa.png\n\ufeffsub/café 1.png",
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16, big end": ("\ufeff" + TEXT).encode("utf-16-be"),
    "UTF-16 without a byte-order mark": TEXT.encode("utf-16-le"),
    "UTF-32": TEXT.encode("utf-32"),
    "byte-order mark before Windows-1252": codecs.BOM_UTF8 + TEXT.encode("cp1252"),
    "Windows-1252": TEXT.encode("cp1252"),
    "decomposed accents": TEXT.replace("é", "e\u0301"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "blank lines and spaces": "\n  a.png\t\n \n\nsub/café 1.png \n\n",
    "quotes and backslashes": '"a.png"\n"sub\\café 1.png"',
    "comments": "# my photos\n#\n" + TEXT,
}


@pytest.mark.parametrize("form", FORMS)
def test_lists_as_people_save_them(form):
    assert entries(FORMS[form]) == [(name, name) for name in NAMES]


@pytest.mark.parametrize("name", [" a.png", '"a.png"', "# 1", "sub\\café 1.png", "caf\udce9"])
def test_a_file_with_exactly_that_name_wins(name):
    Path(name).touch()
    assert entries(os.fsencode(name)) == [(name, name)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_list_of_one_short_name_is_not_misread(encoding):
    Path("3×4.png").touch()
    assert entries("3×4.png".encode(encoding)) == [("3×4.png", "3×4.png")]


def test_missing_files_are_kept_to_be_reported():
    assert entries("#1.png\n gone.png \n") == [("#1.png", "#1.png"), ("gone.png", "gone.png")]


def test_one_list_has_one_starting_folder():
    beside, here = "café 1.png", "a.png"
    assert entries(f"{beside}\n{here}", "sub/l") == [(n, f"sub/{n}") for n in (beside, here)]
    assert entries(f"{here}\n{beside}", "sub/l") == [(n, n) for n in (here, beside)]


@pytest.mark.parametrize("line", [b"a.png\0b.png\0", b"x" * 100_000], ids=["NUL", "endless"])
def test_a_file_that_is_not_a_list_of_paths_is_refused(line):
    with pytest.raises(ValueError, match=r"list\.txt: line 2 is not a path"):
        entries(b"a.png\n" + line)


def test_a_list_is_streamed():
    Path("list.txt").write_text("a.png\n" * 1_000_000)
    tracemalloc.start()
    try:
        assert next(read_list("list.txt"))[0] == "a.png"
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_locale_changes_no_name_and_no_rank():
    Path("list.txt").write_bytes(TEXT.encode())
    script = """
import os
from mm_encoder_graphs.batch import inputs, names
written, path = list(inputs.read_list("list.txt"))[1]
print(os.path.exists(path), names.name_hash(names.output_name(written.split("/"))))
"""
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    package = {"PYTHONPATH": str(Path(mm_encoder_graphs.__file__).parents[1])}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | ascii_only | package, text=True
    )
    assert printed.split() == ["True", str(name_hash(f"{NAMES[1]}.safetensors"))]
