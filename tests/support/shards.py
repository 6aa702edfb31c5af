"""Parquet and tar shards of seeded pictures, and checks of their results.

pyarrow is imported inside the functions, since the GPU job may collect the tests without it.
"""

import io
import tarfile

from PIL import Image

from tests.support.media_files import noise
from tests.support.media_jobs import assert_is_result_of


def png(seed=0, *size):
    Image.fromarray(noise(seed, *size)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_parquet(path, columns, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pq.write_table(pa.table(columns), file, **options)
    return path


def write_tar(path, members, mode="w"):
    """`members` maps each name to bytes, or to the fields of a member that has none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            fields = {"size": len(content)} if isinstance(content, bytes) else content
            for field, value in fields.items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO(content) if info.size else None)
    return path


def write_shard(path, seeds):
    """In the format that its name says, with the keys "0", "1" and so on."""
    if path.suffix == ".parquet":
        return write_parquet(path, {"image": [png(seed) for seed in seeds]})
    return write_tar(path, {f"{row}.png": png(seed) for row, seed in enumerate(seeds)})


def read_rows(file):
    import pyarrow.parquet as pq

    table = pq.read_table(file)
    assert table.column_names == ["key", "result", "error"]
    return table.to_pylist()


def assert_outcomes(results, errors, wanted):
    """`wanted` has, for each row, its picture's seed or a part of its error."""
    for result, error, each in zip(results, errors, wanted, strict=True):
        if isinstance(each, str):
            assert result is None
            assert each in error
        else:
            assert error is None
            assert_is_result_of(result, each)


def assert_rows(file, wanted):
    """`wanted` is a dict by key, or a list for the keys "0", "1" and so on."""
    wanted = wanted if isinstance(wanted, dict) else {str(n): w for n, w in enumerate(wanted)}
    rows = read_rows(file)
    assert [row["key"] for row in rows] == list(wanted)
    assert_outcomes(*([row[name] for row in rows] for name in ("result", "error")), wanted.values())
