"""Encode images, PDFs, videos, and Parquet or tar shards of them. Exits with 1 if any failed."""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from itertools import chain
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

from ..batch.names import NEEDS_EXTRA, is_url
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
    what = "a file, a .parquet or .tar shard, a folder or a glob; local or a URL"
    inputs = add("inputs", nargs="+", default=[], metavar="INPUT", help=what)
    inputs.required = False  # with nargs="*", Python 3.11 takes no INPUT that follows an option
    add(
        "--out",
        required=True,
        metavar="DIR",
        help=("a folder or a URL, for a.png.safetensors or a.encoded.parquet"),
    )
    add("--from-list", action="append", default=[], metavar="FILE", help="inputs, one a line")
    add("--column", help="a Parquet shard's pictures, by default image; or a tar's, such as jpg")
    add("--key-column", help="a Parquet shard's keys; default: key, __key__ or the file's name")
    add(
        "--processor-kwargs",
        type=_json,
        metavar="JSON",
        help="""a family's own settings for pictures, such as '{"do_pan_and_scan": true}'""",
    )
    add("--storage-dtype", help="bfloat16, float16 or float32; default: the encoder's")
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
    checked_pixel_range(args.min_pixels, args.max_pixels)

    from ..batch.inputs import RankInputs, find_inputs
    from ..batch.local import LocalStorage, busy_since
    from ..batch.ranks import Rank
    from ..batch.remote import RemoteStorage
    from ..batch.reports import Reports

    rank, out = Rank.from_environment(), _checked_out(args.out)
    since = busy_since(out) if isinstance(out, Path) else 0
    config = capture_config(args)

    with ExitStack() as stack:
        stack.enter_context(rank.exit_barrier())
        # Find the inputs before the model is loaded, so that a mistyped path fails at once.
        found = find_inputs(args.inputs, args.from_list, str(out))
        inputs = stack.enter_context(closing(RankInputs(found, rank)))
        files, shards = inputs.count(shards=False), inputs.count(shards=True)
        if shards and not files and not find_spec("pyarrow"):
            raise ValueError(NEEDS_EXTRA)
        _start_fork_server()  # before torch is imported here, so that the two imports overlap
        storage: LocalStorage | RemoteStorage
        if isinstance(out, Path):
            storage = stack.enter_context(closing(LocalStorage(out, rank, since)))
        else:
            storage = RemoteStorage(out)

        from ..batch.decoders import Decoders
        from ..batch.file_job import FileJob
        from ..batch.folder import OutputFolder
        from ..batch.provenance import Provenance
        from ..batch.rows import RowEncoder
        from ..batch.shard_job import ShardJob
        from ..checkpoint import model_name
        from ..encoder import VisionEncoder
        from ..engine.options import checked_dtype
        from ..media.sampling import Sampling

        storage_dtype = checked_dtype(args.storage_dtype) if args.storage_dtype else None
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
            processor_kwargs=args.processor_kwargs,
            progress=not rank.local,
        )
        stack.enter_context(encoder)
        sampling = Sampling(args.fps, args.max_frames)
        model = model_name(args.model, args.subfolder)
        provenance = Provenance(encoder, model, sampling, storage_dtype)
        decoders = Decoders(encoder.preprocessor, sampling, encoder.adapter.spec)
        stack.enter_context(closing(decoders))

        if isinstance(storage, LocalStorage):
            storage.clear_leftovers()
        reports = Reports(out, rank, files, shards)
        stack.enter_context(closing(reports))
        folder = OutputFolder(storage, provenance, args.overwrite)
        for group in inputs.groups(shards=False):
            FileJob(encoder, provenance, decoders, folder, reports).run(group)
        shard_job = ShardJob(RowEncoder(encoder, provenance), decoders, folder, reports)
        shard_job.run(chain.from_iterable(inputs.groups(shards=True)), args.column, args.key_column)
        reports.finish()
    counts = reports.counts
    if rank.world_size == 1 and counts.keys() == {"skipped"}:
        raise ValueError(f"none of the files is an image or a video ({reports.last_skip})")
    return 1 if counts["failed"] or counts["failed rows"] else 0


def _checked_out(text: str) -> Path | str:
    """A local folder, or a URL."""
    if is_url(out := text.removeprefix("file://")):
        return out
    refuse_url(Path(out))  # one that has lost a slash
    if not out or (os.path.exists(out) and not os.path.isdir(out)):
        raise ValueError(f"--out must be a folder, and {text!r} is not one")
    return Path(out)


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


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f'{text!r} is not JSON, such as {{"key": true}}') from None


def _number(flag: str, kind: Callable[[str], float], text: str) -> float | None:
    check = checked_count if kind is int else checked_rate
    try:
        return check(flag.removeprefix("--"), kind(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
