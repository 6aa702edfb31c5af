"""Encode Parquet files on a Dask cluster, which retries the work of a worker that dies.

    python examples/dask_cluster.py MODEL data/ embeddings/

That starts two workers on this machine. For a cluster, start `dask scheduler` on one machine, and
one worker for each GPU, each of which sees only its own:

    CUDA_VISIBLE_DEVICES=0 dask worker tcp://SCHEDULER:8786 --nthreads 1
    CUDA_VISIBLE_DEVICES=1 dask worker tcp://SCHEDULER:8786 --nthreads 1
    python examples/dask_cluster.py MODEL s3://bucket/data s3://bucket/out --scheduler tcp://...

Every machine needs this package, and must reach the model and both folders. Each row group gives a
file with the input's other columns, `result` and `error`. The exit status is 1 if a row failed.
"""

import argparse
import sys

import fsspec
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from distributed import Client, LocalCluster

from mm_encoder_graphs import BatchEncoder


def encode_group(group: ds.Fragment, out: str, encode: BatchEncoder) -> tuple[int, int]:
    """Returns the number of rows, and of those that were encoded."""
    rows = group.to_table()
    results = encode(rows)
    rows = rows.drop_columns(encode.column)
    for name, cells in results.items():
        rows = rows.append_column(name, pa.array(cells))
    storage, path = fsspec.url_to_fs(out)
    with storage.open(path, "wb") as file:
        pq.write_table(rows, file)
    return len(rows), rows["error"].null_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Encode Parquet files on a Dask cluster.")
    parser.add_argument("model")
    parser.add_argument("source", help="a Parquet file or a folder of them; local or a URL")
    parser.add_argument("out", help="a new or empty folder; local or a URL")
    parser.add_argument("--column", default="image")
    parser.add_argument("--scheduler", help="its address; default: two workers on this machine")
    args = parser.parse_args()
    storage, out = fsspec.url_to_fs(args.out)
    if storage.exists(out) and storage.ls(out):
        sys.exit(f"{args.out} is not empty")
    if "file" in storage.protocol:
        storage.makedirs(out, exist_ok=True)
    source, path = fsspec.url_to_fs(args.source)
    files = [name for name in source.find(path) if name.endswith(".parquet")]
    dataset = ds.dataset(files, filesystem=source)
    if args.column not in dataset.schema.names:
        sys.exit(f"{args.source} has no Parquet file with a column {args.column!r}")
    # A task holds all its results in memory, so it is one row group and not one file.
    groups = [group for file in dataset.get_fragments() for group in file.split_by_row_group()]
    names = [storage.unstrip_protocol(f"{out}/{n:06}.parquet") for n in range(len(groups))]
    cluster = args.scheduler or LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with Client(cluster) as client:
        encode = BatchEncoder(args.model, args.column)
        counts = client.gather(client.map(encode_group, groups, names, encode=encode, pure=False))
    total, encoded = (sum(each[index] for each in counts) for index in range(2))
    print(f"encoded {encoded} of {total} rows")
    sys.exit(0 if encoded == total else 1)
