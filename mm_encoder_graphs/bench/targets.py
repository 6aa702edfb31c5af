"""What the figures are checked against: the project's targets, and an earlier run."""

from __future__ import annotations

import json
from itertools import product
from pathlib import Path

from .results import FORMAT, Results
from .settings import CONCURRENT, EAGER_BASELINES, FA3_BASELINES, GRAPH_BASELINES, Settings

EAGER_SPEEDUPS = {"image-64": 4.0, "image-256": 4.0}
FA3_SPEEDUPS = {
    "image-64": 1.4,
    "image-256": 1.3,
    "image-1024": 1.2,
    "image-4096": 1.05,
    "image-16384": 1.0,
}
ROOFLINE_SHARES = {"image-1024": 0.6, "image-4096": 0.6}
SUBMIT_SPEEDUP = 2.0
CAPTURE_SECONDS, GRAPH_MIB = 15, 1024

# How far a ratio may fall. Eager and direct calls are host-bound, so their speed varies more.
ALLOWED_DROPS = {
    **dict.fromkeys((*EAGER_BASELINES, "direct"), 0.25),
    **dict.fromkeys((*GRAPH_BASELINES, "roofline"), 0.10),
}

Ratios = dict[tuple[str, str], float]  # a baseline's time over ours, by (workload, baseline)


def at_least(name: str, value: float | None, bound: float) -> Results:
    """`met` is None for what was not measured."""
    met = None if value is None else value >= bound
    return {"name": name, "value": value, "relation": ">=", "bound": bound, "met": met}


def at_most(name: str, value: float | None, bound: float) -> Results:
    met = None if value is None else value <= bound
    return {"name": name, "value": value, "relation": "<=", "bound": bound, "met": met}


def ratios_of(results: Results) -> Ratios:
    """The roofline counts as a baseline here, and so do direct calls beside `submit`."""
    ratios = {}
    for workload, entry in results["workloads"].items():
        times = {name: row["ms"] for name, row in entry["contenders"].items()}
        for name, ms in (times | {"roofline": entry["floor_ms"]}).items():
            if "ours" in times and name in ALLOWED_DROPS:
                ratios[workload, name] = ms / times["ours"]
    if CONCURRENT in results:
        rates = {way: row["requests_per_s"] for way, row in results[CONCURRENT]["ways"].items()}
        ratios[CONCURRENT, "direct"] = rates["submit"] / rates["direct"]
    return ratios


def speed_targets(results: Results) -> list[Results]:
    ratios, targets = ratios_of(results), []
    goals = [
        ("speed over transformers", EAGER_BASELINES, EAGER_SPEEDUPS),
        ("speed over graph-fa3", FA3_BASELINES, FA3_SPEEDUPS),
        ("share of the roofline", ("roofline",), ROOFLINE_SHARES),
    ]
    if results["device"] != "cuda":
        level = dict.fromkeys(results["workloads"], 1.0)
        goals = [("speed over transformers", EAGER_BASELINES, level)]
    for workload in results["workloads"]:
        for goal, baselines, bounds in goals:
            if workload in bounds:
                # The fastest form counts, so that a slow convolution does not flatter us.
                found = [ratios[workload, name] for name in baselines if (workload, name) in ratios]
                ratio = min(found, default=None)
                targets.append(at_least(f"{workload}: {goal}", ratio, bounds[workload]))
    if results["device"] == "cuda":
        if CONCURRENT in results:
            name = f"{CONCURRENT}: submit's throughput over direct calls"
            targets.append(at_least(name, ratios[CONCURRENT, "direct"], SUBMIT_SPEEDUP))
        ours = results["startup"].get("ours", {})
        ours = ours if ours.get("graphs") else {}
        targets.append(at_most("capture, seconds", ours.get("capture_seconds"), CAPTURE_SECONDS))
        targets.append(at_most("graph memory, MiB", ours.get("graph_mib"), GRAPH_MIB))
    return targets


def read_earlier_ratios(path: Path, now: Results, settings: Settings) -> Ratios:
    """The ratios of an earlier run that the run now starting will also measure."""
    try:
        earlier = json.loads(path.read_bytes())
        same = {key: earlier[key] for key in ("mode", "model", "device", "dtype")}
        if earlier["format"] != FORMAT:
            raise KeyError("format")
        ratios = ratios_of(earlier) if same["mode"] == now["mode"] else {}
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise ValueError(f"{path} is not a file that this release's `bench --json` wrote") from None
    for key, value in same.items():
        if value != now[key]:
            raise ValueError(f"{path} has {key} {value!r}, but this run has {now[key]!r}")
    measured = set(product(settings.workloads, (*settings.implementations, "roofline", "direct")))
    ratios = {key: ratio for key, ratio in ratios.items() if key in measured}
    if not ratios or "ours" not in settings.implementations:
        raise ValueError(f"{path} has no ratio to ours that this run would measure")
    return ratios


def regression_targets(earlier: Ratios, now: Results) -> list[Results]:
    ratios = ratios_of(now)
    return [
        at_least(
            f"{name}: {over} / ours", ratios.get((name, over)), was * (1 - ALLOWED_DROPS[over])
        )
        for (name, over), was in earlier.items()
    ]
