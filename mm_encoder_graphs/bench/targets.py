"""What the figures are checked against: the project's targets, and an earlier run."""

from __future__ import annotations

import json
from pathlib import Path

from .report import FORMAT, Results
from .settings import CONCURRENT, EAGER_BASELINES, FA3_BASELINES, GRAPH_BASELINES

EAGER_SPEEDUPS = {"image-64": 4.0, "image-256": 4.0}
RIVAL_SPEEDUPS = {
    "image-64": 1.4,
    "image-256": 1.3,
    "image-1024": 1.2,
    "image-4096": 1.05,
    "image-16384": 1.0,
}
FLOOR_SHARES = {"image-1024": 0.6, "image-4096": 0.6}
SUBMIT_SPEEDUP = 2.0
CAPTURE_SECONDS, GRAPH_MIB = 15, 1024

# How far a ratio may fall. Eager and direct calls are host-bound, so their speed varies more.
ALLOWED_DROPS = dict.fromkeys((*EAGER_BASELINES, "direct"), 0.25) | dict.fromkeys(
    (*GRAPH_BASELINES, "floor"), 0.10
)


def at_least(name: str, value: float | None, bound: float) -> Results:
    """`met` is None for what was not measured."""
    met = None if value is None else value >= bound
    return {"name": name, "value": value, "relation": ">=", "bound": bound, "met": met}


def at_most(name: str, value: float | None, bound: float) -> Results:
    met = None if value is None else value <= bound
    return {"name": name, "value": value, "relation": "<=", "bound": bound, "met": met}


def ratios(workload: Results) -> dict[str, float]:
    """Each baseline's time over ours, and the floor's."""
    times = {name: row["ms"] for name, row in workload["contenders"].items()}
    if "ours" not in times:
        return {}
    times["floor"] = workload["floor_ms"]
    return {name: ms / times["ours"] for name, ms in times.items() if name in ALLOWED_DROPS}


def _submit_speedup(results: Results) -> float:
    ways = results[CONCURRENT]["ways"]
    return ways["submit"]["requests_per_s"] / ways["direct"]["requests_per_s"]


def speed_targets(results: Results) -> list[Results]:
    targets = []
    for name, workload in results["workloads"].items():
        over = ratios(workload)
        # Compare with the faster baseline, so that a slow convolution does not flatter us.
        eager = min((over[form] for form in EAGER_BASELINES if form in over), default=None)
        if results["device"] != "cuda":
            targets.append(at_least(f"{name}: speed over transformers", eager, 1.0))
            continue
        if name in EAGER_SPEEDUPS:
            targets.append(
                at_least(f"{name}: speed over transformers", eager, EAGER_SPEEDUPS[name])
            )
        if name in RIVAL_SPEEDUPS:
            rival = min((over[form] for form in FA3_BASELINES if form in over), default=None)
            targets.append(at_least(f"{name}: speed over graph-fa3", rival, RIVAL_SPEEDUPS[name]))
        if name in FLOOR_SHARES:
            share = over.get("floor")
            targets.append(at_least(f"{name}: share of the floor", share, FLOOR_SHARES[name]))
    if results["device"] == "cuda":
        if CONCURRENT in results:
            name = f"{CONCURRENT}: submit's throughput over direct calls"
            targets.append(at_least(name, _submit_speedup(results), SUBMIT_SPEEDUP))
        ours = results["startup"].get("ours", {})
        ours = ours if ours.get("graphs") else {}
        targets.append(at_most("capture, seconds", ours.get("capture_seconds"), CAPTURE_SECONDS))
        targets.append(at_most("graph memory, MiB", ours.get("graph_mib"), GRAPH_MIB))
    return targets


def read_earlier_ratios(path: Path, now: Results) -> dict[tuple[str, str], float]:
    """Read the ratios, by (workload, baseline), of an earlier run with the settings of `now`."""
    try:
        earlier = json.loads(path.read_bytes())
        same = {key: earlier[key] for key in ("mode", "model", "device", "dtype")}
        if earlier["format"] != FORMAT:
            raise KeyError("format")
        found = _all_ratios(earlier) if same["mode"] == now["mode"] else {}
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise ValueError(f"{path} is not a file that this release's `bench --json` wrote") from None
    for key, value in same.items():
        if value != now[key]:
            raise ValueError(f"{path} has {key} {value!r}, but this run has {now[key]!r}")
    return found


def regression_targets(earlier: dict[tuple[str, str], float], now: Results) -> list[Results]:
    current = _all_ratios(now)
    return [
        at_least(
            f"{name}: {over} / ours", current.get((name, over)), was * (1 - ALLOWED_DROPS[over])
        )
        for (name, over), was in earlier.items()
    ]


def _all_ratios(results: Results) -> dict[tuple[str, str], float]:
    callers = {(CONCURRENT, "direct"): _submit_speedup(results)} if CONCURRENT in results else {}
    return callers | {
        (name, over): ratio
        for name, workload in results["workloads"].items()
        for over, ratio in ratios(workload).items()
    }
