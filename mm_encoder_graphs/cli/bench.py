"""Time the encoder beside transformers and the hardware's limit.

Exits with 1 on a failure, a wrong result or a regression, but not on a missed target.
"""

from __future__ import annotations

import argparse
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ..bench.settings import (
    ALL_WORKLOADS_MIN_ARCHITECTURE,
    CONCURRENT,
    CONTENDERS,
    DEFAULT_CONTENDERS,
    DEFAULT_SECONDS,
    DEFAULT_WORKLOADS,
    FA3_BASELINES,
    WORKLOADS,
    Settings,
)
from .options import add_model_arguments, capture_config, require_writable

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)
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
        ("profile", "list each contender's time by kernel"),
        ("host", "measure image preparation, padding, planning and buffer memory"),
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
        help=f"all, or some of {', '.join(CONTENDERS)}; default: all but the compiled, "
        f"or {', '.join(DEFAULT_CONTENDERS['cpu'])} on a CPU",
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

    from ..bench import host, kernel_sweep, side_by_side, tables, targets
    from ..bench.report import Report

    report, earlier = Report(args.mode, settings, args.json), {}
    if args.compare:
        selected = (
            (*settings.contenders, "floor", "direct") if "ours" in settings.contenders else ()
        )
        for key, ratio in targets.read_earlier_ratios(args.compare, report.results).items():
            if key[0] in settings.workloads and key[1] in selected:
                earlier[key] = ratio
        if not earlier:
            raise ValueError(f"{args.compare} has no ratio to ours that this run would measure")

    measure = {"host": host.measure_host, "kernels": kernel_sweep.measure_kernels}
    results = measure.get(args.mode, side_by_side.measure_side_by_side)(settings, report)
    if args.mode == "speed":
        results["targets"] = targets.speed_targets(results)
        results["comparison"] = targets.regression_targets(earlier, results)
    results["complete"] = not results["failures"]
    report.save()
    print(tables.format_results(results), flush=True)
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


def _names(given: str | None, known: tuple[str, ...], kind: str) -> tuple[str, ...]:
    if given is None:
        return ()
    names = known if given == "all" else [name.strip() for name in given.split(",")]
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}; use all, or some of {','.join(known)}")
    return tuple(name for name in known if name in names)


def _settings(args: argparse.Namespace) -> Settings:
    config = capture_config(args)
    workloads = _names(args.workloads, WORKLOADS, "workload")
    contenders = _names(args.contenders, CONTENDERS, "contender")

    import torch

    from ..checkpoint import open_checkpoint
    from ..engine.options import (
        check_options_for_device,
        checked_device,
        checked_dtype,
        default_dtype,
    )
    from ..kernels.target import Gpu

    checkpoint = open_checkpoint(args.model, args.revision, args.subfolder)
    # As in `plan`, the buffers are sized for a GPU unless a CPU is named.
    if args.mode == "host":
        device, seconds = torch.device("cpu"), HOST_SECONDS
        dtype = checked_dtype(args.dtype or ("float32" if args.device == "cpu" else "bfloat16"))
    else:
        device = checked_device(args.device)
        seconds, dtype = DEFAULT_SECONDS[device.type], checked_dtype(args.dtype or "float32")
        check_options_for_device("auto", config, device, dtype)
        if device.type == "cuda":
            # The worker of --kernels may need the GPU to itself, so this process stays off it.
            if args.mode != "kernels":
                torch.cuda.set_device(device)  # Triton and the recorder use the current one
            if not args.dtype:
                dtype = default_dtype(checkpoint.dtype, device)
    if not workloads:
        gpu = Gpu.of(device)
        is_fast = gpu is not None and gpu.architecture >= ALL_WORKLOADS_MIN_ARCHITECTURE
        workloads = WORKLOADS if is_fast else DEFAULT_WORKLOADS[device.type]
    if checkpoint.adapter.record.processors.video_class is None and "video" in workloads:
        if args.workloads not in (None, "all"):
            raise ValueError(
                f"the video workload does not apply to {checkpoint.adapter.model_type}"
            )
        workloads = tuple(name for name in workloads if name != "video")
    if not contenders:
        contenders = ("ours",) if args.mode == "profile" else DEFAULT_CONTENDERS[device.type]
    if args.mode in ("speed", "profile"):
        contenders = _runnable(contenders, args.contenders not in (None, "all"), device, dtype)
    if CONCURRENT in workloads and (args.mode == "profile" or "ours" not in contenders):
        if args.workloads not in (None, "all"):
            raise ValueError(
                f"the {CONCURRENT} workload needs the contender ours, and no --profile"
            )
        workloads = tuple(name for name in workloads if name != CONCURRENT)
    return Settings(
        args.model,
        args.revision,
        config,
        device,
        dtype,
        workloads,
        contenders,
        seconds if args.seconds is None else args.seconds,
        profile=args.mode == "profile",
        subfolder=args.subfolder,
    )


def _runnable(
    contenders: tuple[str, ...], were_named: bool, device: torch.device, dtype: torch.dtype
) -> tuple[str, ...]:
    from ..kernels.flash_attention_3 import why_no_flash_attention_3
    from ..kernels.target import Gpu

    rivals = " and ".join(name for name in contenders if name in FA3_BASELINES)
    if not rivals or not (reason := why_no_flash_attention_3(Gpu.of(device), dtype)):
        return contenders
    if were_named:
        raise ValueError(f"{rivals} cannot run: {reason}")
    logger.warning("leaving out %s: %s", rivals, reason)
    return tuple(name for name in contenders if name not in FA3_BASELINES)
