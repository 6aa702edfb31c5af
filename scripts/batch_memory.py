"""Measure the peak memory and the time of `encode` against the number of files.

    python scripts/batch_memory.py MODEL [--files 1000 10000] [--from-list] [flags of encode]

Each row is a job of its own, on seeded JPEG files in a temporary folder. Memory and CPU time
are read from Linux's /proc, four times a second.
"""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil  # type: ignore[import-untyped]
from PIL import Image
from tqdm.auto import tqdm


def write_pictures(folder: Path, count: int) -> list[Path]:
    random, paths = np.random.default_rng(0), []
    for index in tqdm(range(count), "writing pictures", leave=False):
        paths.append(folder / f"{index:07}.jpg")
        height, width = random.integers(56, 168, 2)
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(paths[-1])
    return paths


def measure(command: list[str]) -> tuple[float, float]:
    """The peak resident MiB and the CPU seconds of the job and its decoders.

    A page that they share counts once. The job does not wait for its fork server, so `os.times`
    would miss that and the decoders.
    """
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
    return peak / 2**10, seconds


def kibibytes(pid: int, field: str) -> int:
    words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return int(words[words.index(f"{field}:") + 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--files", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--from-list", action="store_true", help="pass a list, not the folder")
    args, flags = parser.parse_known_args()
    rows = [f"{'files':>9} {'run':>7} {'peak MiB':>9} {'seconds':>8} {'CPU seconds':>12}"]
    for count in args.files:
        with tempfile.TemporaryDirectory() as scratch:
            pictures, out, listing = (Path(scratch, name) for name in ("in", "out", "list"))
            pictures.mkdir()
            listing.write_text("".join(f"{path}\n" for path in write_pictures(pictures, count)))
            inputs = ["--from-list", str(listing)] if args.from_list else [str(pictures)]
            command = [sys.executable, "-m", "mm_encoder_graphs", "encode", args.model, *inputs]
            for run in ("first", "resumed"):
                began = time.perf_counter()
                peak, used = measure([*command, "--out", str(out), *flags])
                seconds = time.perf_counter() - began
                rows.append(f"{count:>9,} {run:>7} {peak:>9,.0f} {seconds:>8.1f} {used:>12.1f}")
            if (written := sum(1 for _ in out.rglob("*.safetensors"))) != count:
                sys.exit(f"{written} outputs for {count} files")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
