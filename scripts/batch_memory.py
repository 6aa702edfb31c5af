"""Measure the peak memory and the rate of `encode` against the number of pictures.

    python scripts/batch_memory.py MODEL [--files 4000 40000] [--forms files tar] [flags of encode]

Each row is a job of its own, on the same seeded JPEGs: as loose files, as a list, or as one
Parquet or tar shard. Memory and CPU time are read from Linux's /proc, four times a second. The rate
leaves out the start, which is timed on one picture.
"""

import argparse
import shutil
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil  # type: ignore[import-untyped]
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tabulate import tabulate
from tqdm.auto import tqdm

FORMS = ("files", "list", "parquet", "tar")


def write_pictures(folder: Path, count: int) -> list[Path]:
    random, paths = np.random.default_rng(0), []
    for index in tqdm(range(count), "writing pictures", leave=False):
        paths.append(folder / f"{index:07}.jpg")
        height, width = random.integers(280, 480, 2)  # about 89 kB, as in web data sets
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(paths[-1])
    return paths


def arguments_for(form: str, pictures: list[Path], scratch: Path) -> list[str]:
    path = scratch / f"input.{form}"
    if form == "files":
        return [str(pictures[0].parent if len(pictures) > 1 else pictures[0])]
    if form == "list":
        path.write_text("".join(f"{picture}\n" for picture in pictures))
        return ["--from-list", str(path)]
    if form == "tar":
        with tarfile.open(path, "w") as tar:
            for picture in pictures:
                tar.add(picture, picture.name)
    else:  # one row group, which is the hardest to stream
        cells = [{"bytes": each.read_bytes(), "path": each.name} for each in pictures]
        pq.write_table(pa.table({"image": cells}), path, row_group_size=len(cells))
    return [str(path)]


def results_in(out: Path) -> int:
    rows = sum(pq.read_metadata(path).num_rows for path in out.glob("*.parquet"))
    return rows + sum(1 for _ in out.rglob("*.safetensors"))


def measure(command: list[str]) -> tuple[float, float, float]:
    """The peak resident MiB, the seconds and the CPU seconds of the job and its decoders.

    A page that they share counts once. The job does not wait for its fork server, so `os.times`
    would miss that and the decoders.
    """
    began = time.perf_counter()
    job, peak, seconds = psutil.Popen(command, stdout=sys.stderr), 0, 0.0
    while job.poll() is None:
        with suppress(OSError, psutil.Error):  # a process has just ended
            tree = [job, *job.children(recursive=True)]
            files = kibibytes(job.pid, "Rss") - kibibytes(job.pid, "Anonymous")
            peak = max(peak, files + sum(kibibytes(each.pid, "Pss_Anon") for each in tree))
            seconds = max(seconds, sum(sum(each.cpu_times()[:4]) for each in tree))
        time.sleep(0.25)
    if job.returncode:
        sys.exit(f"encode exited with {job.returncode}")
    return peak / 2**10, time.perf_counter() - began, seconds


def kibibytes(pid: int, field: str) -> int:
    words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return int(words[words.index(f"{field}:") + 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--files", type=int, nargs="+", default=[4000, 40_000])
    parser.add_argument("--forms", choices=FORMS, nargs="+", default=["files", "parquet", "tar"])
    args, flags = parser.parse_known_args()
    rows = []
    for count in args.files:
        with tempfile.TemporaryDirectory() as name:
            folder, out = Path(name, "in"), Path(name, "out")
            folder.mkdir()
            pictures = write_pictures(folder, count)
            job = [sys.executable, "-m", "mm_encoder_graphs", "encode", args.model, *flags]
            job.append(f"--out={out}")
            for form in args.forms:
                _, start, _ = measure(job + arguments_for(form, pictures[:1], Path(name)))
                shutil.rmtree(out)
                command = job + arguments_for(form, pictures, Path(name))
                (peak, seconds, cpu), (_, rerun, _) = measure(command), measure(command)
                if (written := results_in(out)) != count:
                    sys.exit(f"{written} results for {count} pictures")
                shutil.rmtree(out)
                rows.append([form, count, peak, count / (seconds - start), seconds, cpu, rerun])
    headers = [
        "form",
        "pictures",
        "peak MiB",
        "a second",
        "seconds",
        "CPU seconds",
        "rerun seconds",
    ]
    print(tabulate(rows, headers, floatfmt=",.0f", intfmt=","))


if __name__ == "__main__":
    main()
