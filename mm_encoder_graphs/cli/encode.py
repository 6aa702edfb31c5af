"""Encode images, PDFs and videos into one safetensors file each. Exits with 1 if any failed."""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ..media.limits import checked_count, checked_pixel_range, checked_rate
from .options import add_kernels_argument, add_model_arguments, capture_config, refuse_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_kernels_argument(parser)
    add = parser.add_argument
    inputs = add("inputs", nargs="+", default=[], metavar="INPUT", help="a file or a folder")
    inputs.required = False  # with nargs="*", Python 3.11 takes no INPUT that follows an option
    add("--out", required=True, metavar="DIR", help="photo.png gives DIR/photo.png.safetensors")
    add("--from-list", action="append", default=[], metavar="FILE", help="inputs, one a line")
    add(
        "--overwrite",
        action="store_true",
        help="replace results of another model, other settings, another source or earlier rules",
    )
    for flag, kind, meaning in (
        ("--min-pixels", int, "enlarge an image or a frame to this area"),
        ("--max-pixels", int, "shrink an image or a frame to this area"),
        ("--fps", float, "frames to sample from each second of a video"),
        ("--max-frames", int, "most frames to sample from a video"),
    ):
        add(
            flag,
            type=partial(_number, flag, kind),
            metavar="N",
            help=f"{meaning}; default: the checkpoint's",
        )


def run(args: argparse.Namespace) -> int:
    if not (args.inputs or args.from_list):
        raise ValueError("nothing to encode: give an INPUT or --from-list")
    out = Path(args.out)
    refuse_url(out)
    if not args.out or (out.exists() and not out.is_dir()):
        raise ValueError(f"--out must be a folder, and {args.out!r} is not one")
    checked_pixel_range(args.min_pixels, args.max_pixels)

    from ..batch.ranks import Rank
    from ..batch.reports import Reports

    rank = Rank.from_environment()
    job = json.dumps([rank.world_size, *map(os.path.abspath, args.inputs + args.from_list)])
    # Create this early: it replaces only the reports of jobs that ended before this line.
    reports = Reports(out, rank, job)
    config = capture_config(args)

    from ..batch.inputs import RankInputs, find_inputs

    with ExitStack() as stack:
        stack.enter_context(rank.exit_barrier())
        # Find the inputs before the model is loaded, so that a mistyped path fails at once.
        inputs = find_inputs(args.inputs, args.from_list, out)
        rank_inputs = stack.enter_context(closing(RankInputs(inputs, rank)))

        from ..batch.decoders import Decoders, start_fork_server
        from ..batch.folder import OutputFolder
        from ..batch.job import Job, decoding_threads
        from ..batch.progress import JobProgress
        from ..batch.provenance import Provenance
        from ..batch.scratch import ScratchFolder
        from ..checkpoint import model_name
        from ..encoder import VisionEncoder
        from ..media.sampling import Sampling

        # A fork must inherit neither the scratch folder's lock nor a CUDA context.
        server = stack.enter_context(closing(start_fork_server()))
        scratch = stack.enter_context(closing(ScratchFolder(out, rank, job)))
        stack.enter_context(closing(reports))
        encoder = VisionEncoder.from_pretrained(
            args.model,
            rank.device(args.device),
            args.dtype,
            args.kernels,
            config,
            revision=args.revision,
            subfolder=args.subfolder,
            min_pixels=args.min_pixels,
            max_pixels=args.max_pixels,
            progress=not rank.local,
        )
        stack.enter_context(encoder)
        # Raise here, once, if the model has no image processor, and not for every file.
        encoder.preprocessor.processor("image")
        sampling = Sampling(args.fps, args.max_frames)
        provenance = Provenance(encoder, model_name(args.model, args.subfolder), sampling)
        decoders = Decoders(server, encoder.preprocessor, sampling)
        if scratch.is_writable:
            scratch.clear_leftovers()
            reports.remove_earlier()
        folder = OutputFolder(out, scratch, provenance, args.overwrite)
        with closing(JobProgress(out, reports, rank, len(rank_inputs))) as progress:
            Job(encoder, provenance, decoders, folder, progress).run(
                rank_inputs, decoding_threads()
            )
        print(progress.summary(), flush=True)
    if rank.world_size == 1 and not (
        progress["encoded"] or progress["reused"] or progress["failed"]
    ):
        raise ValueError("none of the files is an image or a video")
    return 1 if progress["failed"] else 0


def _number(flag: str, kind: Callable[[str], float], text: str) -> float | None:
    check = checked_count if kind is int else checked_rate
    try:
        return check(flag.removeprefix("--"), kind(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
