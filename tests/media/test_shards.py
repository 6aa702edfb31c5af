"""The rows of Parquet and tar files, as people and their tools write them."""

import io
import os
import subprocess
import tarfile

import pytest

from mm_encoder_graphs.media import shards
from mm_encoder_graphs.media.formats import NotMediaError
from mm_encoder_graphs.media.shards import parquet_rows, tar_rows
from tests.support.shards import write_parquet, write_tar

pa = pytest.importorskip("pyarrow")
STRUCTURE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


@pytest.fixture
def of_parquet(tmp_path):
    def rows(columns, column=None, key_column=None):
        with write_parquet(tmp_path / "a", columns).open("rb") as file:
            return [(r.key, r.problem or r.files) for r in parquet_rows(file, column, key_column)]

    return rows


def rows_of_tar(path, column=None):
    with path.open("rb") as file:
        return [(row.key, row.problem or row.files) for row in tar_rows(file, column)]


@pytest.fixture
def of_tar(tmp_path):
    return lambda members, column=None: rows_of_tar(write_tar(tmp_path / "a", members), column)


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.dictionary("int8", "binary")])
def test_cells_of_bytes_are_keyed_by_their_row(of_parquet, kind):
    cells = pa.array([b"a", None, b""]).cast(kind)
    assert of_parquet({"image": cells}) == [("0", [b"a"]), ("1", []), ("2", [b""])]


def test_a_cell_of_datasets_is_keyed_by_its_path_but_never_an_absolute_one(of_parquet):
    paths = ["cats/1.jpg", "/home/me/2.jpg", "C:\\me\\3.jpg", "zip://4.jpg::/home/me/a.zip", None]
    rows = of_parquet({"image": [{"bytes": b"a", "path": path} for path in paths]})
    assert [key for key, _ in rows] == ["cats/1.jpg", "2.jpg", "3.jpg", "4.jpg", "4"]


def test_a_column_of_nulls_has_its_rows(of_parquet):
    assert of_parquet({"image": [None] * 2}) == [("0", []), ("1", [])]


def test_a_cell_with_only_a_path_is_not_followed(of_parquet):
    [(_, problem)] = of_parquet({"image": pa.array([{"bytes": None, "path": __file__}], STRUCTURE)})
    assert "a path but no bytes" in problem


def test_a_cell_may_be_a_list(of_parquet):
    cells = [[{"bytes": b"a", "path": ""}, {"bytes": b"b", "path": ""}], [], [None]]
    assert of_parquet({"images": cells}, "images") == [
        ("0", [b"a", b"b"]),
        ("1", []),
        ("2", [None]),
    ]


@pytest.mark.parametrize(
    ("name", "asked", "value", "key"),
    [
        ("key", None, "k", "k"),
        ("__key__", None, b"k", "k"),
        ("id", "id", 0, "0"),
        ("id", None, 7, "a.jpg"),
        ("key", None, None, None),
    ],
)
def test_a_key_column(of_parquet, name, asked, value, key):
    columns = {name: [value], "image": [{"bytes": b"a", "path": "a.jpg"}]}
    assert of_parquet(columns, None, asked) == [(key, [b"a"])]


@pytest.mark.parametrize(
    ("columns", "key_column", "error", "message"),
    [
        ({"jpg": [b""]}, None, ValueError, "no column 'image'; give --column one of jpg"),
        ({"image": ["http://a"]}, None, NotMediaError, "'image' holds string"),
        ({"caption": ["a"]}, None, NotMediaError, "no column holds bytes"),
        ({"image": [b""], "n": [1]}, "id", ValueError, "no keys in 'id'; try one of n"),
        ({"image": [b""]}, "image", ValueError, "no keys in 'image'"),
        ({"image": [{"data": b""}]}, None, ValueError, "holds struct<data: binary>; cells must be"),
    ],
)
def test_a_wrong_column_is_named(of_parquet, columns, key_column, error, message):
    with pytest.raises(ValueError, match=message) as raised:
        of_parquet(columns, None, key_column)
    assert raised.type is error


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_only_the_start_of_a_shard_is_read_for_its_first_row(tmp_path, monkeypatch, kind):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size=-1):
            data = super().read(size)
            self.count += len(data)
            return data

    monkeypatch.setattr(shards, "_READ_BYTES", 1 << 14)
    cells = [os.urandom(10_000) for _ in range(500)]
    if kind == "tar":
        path = write_tar(tmp_path / "a", {f"{n}.jpg": cell for n, cell in enumerate(cells)})
    else:  # one row group
        options = {"write_batch_size": 1, "data_page_size": 1, "use_dictionary": False}
        path = write_parquet(tmp_path / "a", {"image": cells}, **options)
    file = Counting(path.read_bytes())
    rows = tar_rows(file, None) if kind == "tar" else parquet_rows(file, None, None)
    assert next(rows).files == cells[:1]
    assert file.count < 200_000
    assert [row.progress for row in rows][-1] == 1
    assert file.count < 1.1 * path.stat().st_size


def test_members_are_grouped_by_key(of_tar):
    members = {
        "./d.1": {"type": tarfile.DIRTYPE},
        "./d.1/a.cls": b"3",
        "./d.1/._a.JPG": b"attributes",
        "./d.1/a.JPG": b"a",
        "./d.1/a.meta.json": b"{}",
        "LICENSE": b"",
        "./README.md": b"",
        "__meta__/stats.json": b"",
        "/b.left.mp4": b"b",
        "caf\udce9.png": b"c",
    }
    assert of_tar(members) == [("./d.1/a", [b"a"]), ("b", [b"b"]), ("caf\\xe9", [b"c"])]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_that_is_not_sorted_gives_one_row_for_each_key(tmp_path, mode):
    names = ["b.txt", "c.txt", "a.jpg", "b.jpg", "c.json", "a.txt", "d.jpg"]
    path = write_tar(tmp_path / "a", {name: name.encode() * 9999 for name in names}, mode)
    pictures = [(key, [f"{key}.jpg".encode() * 9999]) for key in "abd"]
    assert rows_of_tar(path) == [("c", "the key has no picture or video"), *pictures]


def test_a_tar_of_gnu_tar(tmp_path):
    long_name = "é" * 100
    for name in (f"{long_name}.jpg", f"{long_name}.txt", "z.png"):
        (tmp_path / name).write_bytes(b"a")
    os.link(tmp_path / "z.png", tmp_path / "zz.png")
    names = sorted(os.listdir(tmp_path))
    subprocess.run(["tar", "cf", "a.tar", *names], cwd=tmp_path, check=True)
    zed, link, accented = rows_of_tar(tmp_path / "a.tar")
    assert (zed, accented) == (("z", [b"a"]), (long_name, [b"a"]))
    assert "is a link" in link[1]


def test_a_key_with_several_pictures_needs_a_column(of_tar):
    members = {"a.jpg": b"a", "a.mask.png": b"m", "b.jpg": b"b"}
    assert of_tar(members)[0][1].endswith("give --column one of jpg, mask.png")
    assert of_tar(members, "jpg") == [("a", [b"a"]), ("b", [b"b"])]
    assert of_tar(members, ".MASK.png")[0] == ("a", [b"m"])


def test_a_member_over_the_limit_is_not_read(of_tar, monkeypatch):
    monkeypatch.setattr(shards, "MAX_CELL_BYTES", 3)
    large, small = of_tar({"a.jpg": b"1234", "b.jpg": b"123"})
    assert ("over the limit of 3 bytes" in large[1], small) == (True, ("b", [b"123"]))


def test_a_tar_without_pictures_is_no_shard(of_tar):
    for members in ({}, {"src/main.c": b""}, {"Makefile": b""}):
        with pytest.raises(NotMediaError, match="has no picture or video"):
            of_tar(members)


@pytest.mark.parametrize(
    "damage", ["between members", "in a header", "a bad header", "hole", "joined"]
)
def test_a_tar_that_tarfile_takes_for_a_shorter_one_is_refused(tmp_path, damage):
    path = write_tar(tmp_path / "a", {f"{number}.jpg": b"a" for number in range(3)})
    data = path.read_bytes()
    path.write_bytes(
        {
            "between members": data[:2048],
            "in a header": data[:2100],
            "a bad header": data[:2048] + b"?" + data[2049:],
            "hole": data[:2048] + bytes(9 << 20) + data[2048:],
            "joined": data * 2,
        }[damage]
    )
    with pytest.raises(ValueError, match="cut short, damaged, or several joined"):
        rows_of_tar(path)
