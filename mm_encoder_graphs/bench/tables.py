"""Results as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..text_tables import format_number, format_table
from .report import Results
from .settings import CONCURRENT

PROFILE_ROWS, KERNEL_NAME_WIDTH = 15, 72
VERDICTS = {True: "met", False: "MISSED", None: "not measured"}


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
        for contender, rows in workload.get("profiles", {}).items():
            yield _profile(f"{name}, {contender}", rows)
    if CONCURRENT in results:
        yield _callers(results[CONCURRENT])
    if "kernels" in results:
        yield from _kernels(results["kernels"])
    if "host" in results:
        times = [
            (key, format_number(ms)) for key, ms in results["host"].items() if key.endswith("_ms")
        ]
        yield format_table(("1080p, one thread", "ms"), times)
    if results.get("targets"):
        for_h100 = results["device"] == "cuda"
        yield _targets("target (set for an H100)" if for_h100 else "target", results["targets"])
    if results.get("comparison"):
        yield _targets("against the earlier run", results["comparison"])
    if results["failures"]:
        lines = (f"FAILED: {x['who']} in {x['during']}: {x['error']}" for x in results["failures"])
        yield "\n".join(lines)


def _startup(startup: Results) -> str:
    keys = "graphs", "compile_seconds", "capture_seconds", "graph_mib"
    rows = [
        (name, row["kernels"], row["recorder"], *(format_number(row.get(key)) for key in keys))
        for name, row in startup.items()
    ]
    headers = "start-up", "kernels", "recorder", "graphs", "compile s", "capture s", "graph MiB"
    return format_table(headers, rows)


def _speeds(name: str, workload: Results) -> str:
    ours = workload["contenders"].get("ours")
    rows = [
        (
            contender,
            *(format_number(row[key]) for key in ("p50_ms", "p99_ms", "tokens_per_s")),
            f"{row['floor_share']:.1%}",
            f"{row['padding']:.1%}",
            f"{row['ms'] / ours['ms']:.2f}" if ours else "-",
            format_number(row["samples"]),
        )
        for contender, row in workload["contenders"].items()
    ]
    title = f"{name}: {workload['tokens']:,.0f} tokens a call"
    title += f", floor {format_number(workload['floor_ms'])} ms"
    if "convolution_share" in workload:
        title += f"; the convolution is {workload['convolution_share']:.1%} of transformers"
    headers = "", "p50 ms", "p99 ms", "tokens/s", "of floor", "padding", "time / ours", "samples"
    return f"{title}\n{format_table(headers, rows)}"


def _callers(workload: Results) -> str:
    keys = "requests_per_s", "p50_ms", "p99_ms", "replays_per_request", "samples"
    rows = [
        (way, *(format_number(row[key]) for key in keys)) for way, row in workload["ways"].items()
    ]
    title = f"{CONCURRENT}: {workload['callers']} callers, {workload['tokens']} tokens a request"
    headers = "", "requests/s", "p50 ms", "p99 ms", "replays a request", "samples"
    return f"{title}\n{format_table(headers, rows)}"


def _profile(title: str, kernels: Sequence[Results]) -> str:
    total = sum(row["us"] for row in kernels)
    rows = [
        (
            row["kernel"][:KERNEL_NAME_WIDTH],
            f"{row['launches']:g}",
            format_number(row["us"]),
            f"{row['us'] / total:.1%}",
        )
        for row in kernels[:PROFILE_ROWS]
    ]
    rows.append((f"all {len(kernels)}", "", format_number(total), ""))
    return format_table((title, "launches", "us", "share"), rows)


def _kernels(cases: Sequence[Results]) -> Iterator[str]:
    """One table for each kernel: a row for each candidate, and a column for each shape."""
    for kernel in dict.fromkeys(case["kernel"] for case in cases):
        shapes = [case for case in cases if case["kernel"] == kernel]
        names = dict.fromkeys(name for case in shapes for name in case["candidates"])
        rows = [
            (name, *(cell for case in shapes for cell in _time_and_marks(case, name)))
            for name in names
        ]
        headers = [header for case in shapes for header in (case["shape"], "")]
        yield format_table((f"{kernel}, us", *headers), rows)
    yield "* shipped   < fastest   n/a: does not fit this device or shape"


def _time_and_marks(case: Results, name: str) -> tuple[str, str]:
    row = case["candidates"].get(name)
    if row is None or "us" not in row:
        return "-" if row is None else "n/a", ""
    best = min(other["us"] for other in case["candidates"].values() if "us" in other)
    marks = "*" * (name == case["shipped"]) + "<" * (row["us"] == best)
    return format_number(row["us"]), marks


def _targets(title: str, targets: Sequence[Results]) -> str:
    rows = [
        (
            x["name"],
            format_number(x["value"]),
            f"{x['relation']} {format_number(x['bound'])}",
            VERDICTS[x["met"]],
        )
        for x in targets
    ]
    return format_table((title, "measured", "bound", ""), rows)
