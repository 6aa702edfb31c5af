"""Results as text for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tabulate import tabulate

from .results import Results
from .settings import CONCURRENT

PROFILE_ROWS, KERNEL_NAME_WIDTH = 15, 72
VERDICTS = {True: "met", False: "MISSED", None: "not measured"}


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """The first column is aligned left, and the others right. Numbers are rounded."""
    cells = [[x if isinstance(x, str) else format_number(x) for x in row] for row in rows]
    left = ["left"] if cells else None  # tabulate 0.9 cannot align the columns of an empty table
    return tabulate(cells, headers, "plain", stralign="right", colalign=left, disable_numparse=True)


def format_results(results: Results) -> str:
    return "\n\n".join(_sections(results))


def describe_run(results: Results) -> str:
    hardware, versions = results["hardware"], results["versions"]
    machine = hardware.get("gpu") or f"{hardware['cpu']}, threads: {hardware['threads']}"
    software = f"torch {versions['torch']}, transformers {versions['transformers']}"
    return f"{results['model']} in {results['dtype']} on {machine}; {software}"


def _sections(results: Results) -> Iterator[str]:
    yield describe_run(results)
    if "matrix_tflops" in results:
        yield f"matrix rate: {format_number(results['matrix_tflops'])} TFLOP/s"
    if startup := results.get("startup"):
        yield _startup(startup)
    for name, workload in results.get("workloads", {}).items():
        if "contenders" in workload:
            yield _speeds(name, workload)
        for implementation, rows in workload.get("profiles", {}).items():
            yield _profile(f"{name}, {implementation}", rows)
    if CONCURRENT in results:
        yield _callers(results[CONCURRENT])
    if "kernels" in results:
        yield from _kernels(results["kernels"])
    if "host" in results:
        times = [(key, ms) for key, ms in results["host"].items() if key.endswith("_ms")]
        yield format_table(("host", "ms"), times)
    if results.get("targets"):
        for_h100 = results["device"] == "cuda"
        yield _targets("target (set for an H100)" if for_h100 else "target", results["targets"])
    if results.get("comparison"):
        yield _targets("against the earlier run", results["comparison"])
    if results["failures"]:
        lines = (f"FAILED: {x['who']} in {x['during']}: {x['error']}" for x in results["failures"])
        yield "\n".join(lines)


def _startup(startup: Results) -> str:
    keys = "kernels", "recorder", "graphs", "compile_seconds", "capture_seconds", "graph_mib"
    headers = "start-up", "kernels", "recorder", "graphs", "compile s", "capture s", "graph MiB"
    return format_table(headers, [(name, *map(row.get, keys)) for name, row in startup.items()])


def _speeds(workload: str, entry: Results) -> str:
    ours, rows = entry["contenders"].get("ours"), []
    for name, row in entry["contenders"].items():
        speed = row["p50_ms"], row["p99_ms"], row["tokens_per_s"]
        shares = f"{row['floor_share']:.1%}", f"{row['padding']:.1%}"
        ratio = f"{row['ms'] / ours['ms']:.2f}" if ours else None
        rows.append((name, *speed, *shares, ratio, row["samples"]))
    title = f"{workload}: {entry['tokens']:,.0f} tokens a call"
    title += f", roofline {format_number(entry['floor_ms'])} ms"
    if "convolution_share" in entry:
        title += f"; the convolution is {entry['convolution_share']:.1%} of transformers"
    headers = "p50 ms", "p99 ms", "tokens/s", "of roofline", "padding", "time / ours", "samples"
    return f"{title}\n{format_table(('', *headers), rows)}"


def _callers(entry: Results) -> str:
    keys = "requests_per_s", "p50_ms", "p99_ms", "replays_per_request", "samples"
    headers = "", "requests/s", "p50 ms", "p99 ms", "replays a request", "samples"
    rows = [(way, *map(row.get, keys)) for way, row in entry["ways"].items()]
    title = f"{CONCURRENT}: {entry['callers']} callers, {entry['tokens']} tokens a request"
    return f"{title}\n{format_table(headers, rows)}"


def _profile(title: str, kernels: Sequence[Results]) -> str:
    total = sum(x["us"] for x in kernels)
    rows = [
        (x["kernel"][:KERNEL_NAME_WIDTH], f"{x['launches']:g}", x["us"], f"{x['us'] / total:.1%}")
        for x in kernels[:PROFILE_ROWS]
    ]
    rows.append((f"all {len(kernels)}", "", total, ""))
    return format_table((title, "launches", "us", "share"), rows)


def _kernels(columns: Sequence[Results]) -> Iterator[str]:
    """One table for each kernel: a row for each candidate, and a column for each shape."""
    for kernel in dict.fromkeys(column["kernel"] for column in columns):
        shapes = [column for column in columns if column["kernel"] == kernel]
        names = dict.fromkeys(name for column in shapes for name in column["candidates"])
        rows = [
            (name, *(cell for column in shapes for cell in _time_and_marks(column, name)))
            for name in names
        ]
        headers = [header for column in shapes for header in (column["shape"], "")]
        yield format_table((f"{kernel}, us", *headers), rows)
    yield "* shipped   < fastest   n/a: does not fit this device or shape"


def _time_and_marks(column: Results, name: str) -> tuple[str, str]:
    row = column["candidates"].get(name)
    if row is None or "us" not in row:
        return "-" if row is None else "n/a", ""
    best = min(other["us"] for other in column["candidates"].values() if "us" in other)
    marks = "*" * (name == column["shipped"]) + "<" * (row["us"] == best)
    return format_number(row["us"]), marks


def _targets(title: str, targets: Sequence[Results]) -> str:
    rows = [
        (x["name"], x["value"], f"{x['relation']} {format_number(x['bound'])}", VERDICTS[x["met"]])
        for x in targets
    ]
    return format_table((title, "measured", "bound", ""), rows)
