"""Encode images, PDFs and videos into one safetensors file each. Exits with 1 if any failed."""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

from ..media.limits import checked_count, checked_pixel_range, checked_rate
from .options import add_kernels_argument, add_model_arguments, capture_config, refuse_url

# The decoders, and what transformers imports when they unpickle its processors.
_DECODER_IMPORTS = [
    "mm_encoder_graphs.batch.decoders",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.video_processing_auto",
]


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

    from ..batch.inputs import RankInputs, find_inputs
    from ..batch.ranks import Rank
    from ..batch.reports import EarlierReports, Reports
    from ..batch.scratch import ScratchFolder

    rank = Rank.from_environment()
    job_name = json.dumps([rank.world_size, *map(os.path.abspath, args.inputs + args.from_list)])
    earlier_reports = EarlierReports(out, rank, job_name)
    config = capture_config(args)

    with ExitStack() as stack:
        stack.enter_context(rank.exit_barrier())
        # Find the inputs before the model is loaded, so that a mistyped path fails at once.
        found = find_inputs(args.inputs, args.from_list, out)
        inputs = stack.enter_context(closing(RankInputs(found, rank)))
        _start_fork_server()  # before torch is imported here, so that the two imports overlap
        scratch = stack.enter_context(closing(ScratchFolder(out, rank, job_name)))

        from ..batch.decoders import Decoders
        from ..batch.folder import OutputFolder
        from ..batch.job import Job
        from ..batch.provenance import Provenance
        from ..checkpoint import model_name
        from ..encoder import VisionEncoder
        from ..media.sampling import Sampling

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
        decoders = Decoders(encoder.preprocessor, sampling, encoder.adapter.spec)
        stack.enter_context(closing(decoders))
        job = Job(provenance, decoders, OutputFolder(out, scratch, provenance, args.overwrite))

        if scratch.is_writable:
            scratch.clear_leftovers()
            earlier_reports.remove()
        reports = stack.enter_context(closing(Reports(out, rank, len(inputs))))
        for group in inputs.groups():
            job.run(encoder, group, reports)
        reports.finish()
    counts = reports.counts
    if rank.world_size == 1 and not (counts["encoded"] or counts["reused"] or counts["failed"]):
        raise ValueError("none of the files is an image or a video")
    return 1 if counts["failed"] else 0


def _start_fork_server() -> None:
    """Start the decoders' parent process, which makes their slow imports once for them all."""
    forkserver.set_forkserver_preload(_DECODER_IMPORTS)
    # It is a `python -c`, which would import from the working folder. That may be a download.
    environment = dict(os.environ)
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(sys.path))
    # It inherits the blocked signal, so Ctrl-C during its imports prints no second traceback.
    resource_tracker.ensure_running()  # first, since starting this unblocks the signal
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    # Its socket lies in the temporary folder, and takes a path of only about 100 bytes.
    temporary = tempfile.gettempdir()
    tempfile.tempdir = temporary if len(os.fsencode(temporary)) < 70 else "/tmp"
    try:
        forkserver.ensure_running()
    finally:
        tempfile.tempdir = temporary
        os.environ.clear()
        os.environ.update(environment)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _number(flag: str, kind: Callable[[str], float], text: str) -> float | None:
    check = checked_count if kind is int else checked_rate
    try:
        return check(flag.removeprefix("--"), kind(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
