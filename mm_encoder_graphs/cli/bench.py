"""Time the encoder beside transformers and the hardware's limit.

Exits with 1 on a failure, a wrong result or a regression, but not on a missed target.
"""

import argparse
import logging
from importlib.util import find_spec
from pathlib import Path

from ..bench.settings import (
    ALL_WORKLOADS_MIN_ARCHITECTURE,
    CONCURRENT,
    DEFAULT_IMPLEMENTATIONS,
    DEFAULT_SECONDS,
    DEFAULT_WORKLOADS,
    FA3_BASELINES,
    GRAPH_BASELINES,
    IMPLEMENTATIONS,
    WORKLOADS,
    Settings,
)
from .options import add_model_arguments, buffer_dtype, capture_config, open_model, require_writable

logger = logging.getLogger(__name__)
Names = tuple[str, ...]
HOST_SECONDS = 3.0
MAX_SECONDS = 86_400
# The options that each mode has a use for.
MODES = {
    "speed": ("workloads", "contenders", "seconds", "plot", "compare"),
    "profile": ("workloads", "contenders"),
    "kernels": (),
    "host": ("seconds",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    modes = parser.add_mutually_exclusive_group()
    for mode, text in (
        ("kernels", "time each kernel over its candidates"),
        ("profile", "list the time by kernel of each of --contenders"),
        ("host", "measure decoding, the cache, padding, planning and buffer memory"),
    ):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=text)
    parser.set_defaults(mode="speed")
    parser.add_argument(
        "--workloads",
        metavar="A,B",
        help=f"all, or some of {', '.join(WORKLOADS)}; "
        "default: all, but not the last before Hopper, and only the first two on a CPU",
    )
    parser.add_argument(
        "--contenders",
        metavar="A,B",
        help=f"all, or some of {', '.join(IMPLEMENTATIONS)}; default: all but the compiled, "
        f"or {', '.join(DEFAULT_IMPLEMENTATIONS['cpu'])} on a CPU",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help="of timing for each workload, with three rounds at least; "
        f"default: {DEFAULT_SECONDS['cuda']:g}, or {DEFAULT_SECONDS['cpu']:g} on a CPU",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write results as they come")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--compare", type=Path, metavar="JSON", help="fail if a ratio is worse than in this run"
    )


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    settings = _settings(args)

    from ..bench import host, kernel_sweep, speed, targets
    from ..bench.isolation import Journal
    from ..bench.report import format_results
    from ..bench.results import new_results

    results = new_results(settings)
    earlier = targets.read_earlier_ratios(args.compare, results, settings) if args.compare else {}
    journal = Journal(settings.device, results, args.json)
    measure = {"host": host.measure_host, "kernels": kernel_sweep.measure_kernels}
    measure.get(args.mode, speed.measure_speed)(settings, journal)
    results = journal.results
    if args.mode == "speed":
        results["targets"] = targets.speed_targets(results)
        results["comparison"] = targets.regression_targets(earlier, results)
    results["complete"] = not results["failures"]
    journal.save()
    print(format_results(results), flush=True)
    if args.plot and any(workload["contenders"] for workload in results["workloads"].values()):
        from ..bench.plot import draw

        draw(results).savefig(args.plot, dpi=120)
    regressed = not all(target["met"] for target in results.get("comparison", ()))
    return 1 if results["failures"] or regressed else 0


def _check_options(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    for option in MODES["speed"]:
        if getattr(args, option) is not None and option not in MODES[args.mode]:
            raise ValueError(f"--{option} has no meaning with --{args.mode}")
    if args.seconds is not None and not 0 <= args.seconds <= MAX_SECONDS:
        raise ValueError(
            f"--seconds must be zero or more, up to the limit of {MAX_SECONDS:,}, "
            f"not {args.seconds}"
        )
    files = [path.resolve() for path in (args.json, args.plot, args.compare) if path]
    if len(set(files)) < len(files):
        raise ValueError("--json, --plot and --compare must name different files")
    if args.plot:
        if find_spec("matplotlib") is None:
            raise ValueError("--plot needs matplotlib: pip install matplotlib, or the plot extra")
        from ..bench.plot import check_plot_path

        check_plot_path(args.plot)
    for path in filter(None, (args.json, args.plot)):
        require_writable(path)


def _settings(args: argparse.Namespace) -> Settings:
    config = capture_config(args)
    workloads = _names(args.workloads, WORKLOADS, "--workloads")
    names = _names(args.contenders, IMPLEMENTATIONS, "--contenders")

    import torch

    from ..kernels.flash_attention_3 import why_no_flash_attention_3
    from ..kernels.target import Gpu

    if args.mode == "host":
        device, dtype, seconds = torch.device("cpu"), buffer_dtype(args), HOST_SECONDS
    else:
        # Without Triton, only the implementations that need it should fail.
        checkpoint, device, dtype = open_model(args, "torch", config)
        seconds = DEFAULT_SECONDS[device.type]
    if args.mode in ("speed", "profile"):
        gpu, adapter, is_profile = Gpu.of(device), checkpoint.adapter, args.mode == "profile"
        is_fast = gpu is not None and gpu.architecture >= ALL_WORKLOADS_MIN_ARCHITECTURE
        workloads = workloads or (WORKLOADS if is_fast else DEFAULT_WORKLOADS[device.type])
        names = names or (("ours",) if is_profile else DEFAULT_IMPLEMENTATIONS[device.type])
        if set(names) & set(FA3_BASELINES) and (reason := why_no_flash_attention_3(gpu, dtype)):
            names = _without(names, FA3_BASELINES, reason, args.contenders)
        if adapter.takes_pictures:
            reason = f"transformers' tower of {adapter.model_type} cannot be captured in a graph"
            names = _without(names, GRAPH_BASELINES, reason, args.contenders)
        if adapter.record.processors.video_class is None:
            reason = f"the video workload does not apply to {adapter.model_type}"
            workloads = _without(workloads, ("video",), reason, args.workloads)
        if is_profile or "ours" not in names:
            reason = "it needs ours among --contenders, and no --profile"
            workloads = _without(workloads, (CONCURRENT,), reason, args.workloads)
    seconds = seconds if args.seconds is None else args.seconds
    return Settings(
        args.mode,
        args.model,
        config,
        device,
        dtype,
        workloads,
        names,
        seconds,
        args.revision,
        args.subfolder,
    )


def _names(given: str | None, known: Names, option: str) -> Names:
    if given is None:
        return ()
    names = known if given == "all" else [name.strip() for name in given.split(",")]
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {name!r} in {option}; use all, or some of {','.join(known)}")
    return tuple(name for name in known if name in names)


def _without(names: Names, unusable: Names, reason: str, given: str | None) -> Names:
    """What cannot run is left out of a default and of `all`, but is an error if it was named."""
    if left_out := " and ".join(name for name in names if name in unusable):
        if given not in (None, "all"):
            raise ValueError(f"{left_out} cannot run: {reason}")
        logger.warning("leaving out %s: %s", left_out, reason)
    return tuple(name for name in names if name not in unusable)
