"""The job's pipeline: threads prefetch decoded files, this thread encodes, and threads write."""

from __future__ import annotations

import errno
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Any, NamedTuple

import torch

from ..encoder import VisionEncoder
from ..media.formats import NotMediaError, identify, is_named_like_media, open_regular_file
from ..media.picture_files import is_animation, open_picture, page_positions
from ..media.prepared import Prepared
from ..output import EncoderOutput, views_of
from .decoders import Decoders
from .folder import REMEDY, OutputFolder
from .inputs import Input, RankInputs
from .prefetch import prefetch
from .progress import JobProgress
from .provenance import Provenance, has_current_rules
from .source import InputFile

_WRITERS = 8  # they mostly wait for the disk
_MAX_UNWRITTEN_BATCHES = 2
_MIN_BATCH_PATCHES = 4096
_READ_ATTEMPTS = 3  # for an input that changes while it is read
# These errors would fail every later write too, so they stop the job. Others fail one file.
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class PendingOutput(NamedTuple):
    """Everything that a write needs besides the embeddings."""

    item: Input
    metadata: dict[str, str]
    replaces: bool


class Ready(NamedTuple):
    prepared: list[Prepared]  # a document's pages, or else one item
    pending: PendingOutput


class Failed(NamedTuple):
    item: Input
    error: Exception
    is_outdated: bool = True  # whether a result that it has no longer describes it


class Kept(NamedTuple):
    has_current_rules: bool


class Job:
    def __init__(
        self,
        encoder: VisionEncoder,
        provenance: Provenance,
        decoders: Decoders,
        folder: OutputFolder,
        progress: JobProgress,
    ) -> None:
        self._encoder = encoder
        self._provenance = provenance
        self._decoders = decoders
        self._folder = folder
        self._progress = progress
        self._writers = ThreadPoolExecutor(_WRITERS, "write")
        self._pending_writes: deque[list[tuple[PendingOutput, Future[None]]]] = deque()

    def run(self, rank_inputs: RankInputs, threads: int) -> None:
        try:
            for inputs in rank_inputs.groups():
                with closing(prefetch(self._read, inputs, _bytes_held, threads)) as results:
                    for batch in self._batches(results):
                        self._encode(batch)
                self._await_writes(max_unwritten=0)
        finally:
            self._writers.shutdown(cancel_futures=True)

    def _read(self, item: Input, stop: Event) -> Ready | Kept | Failed:
        """Read and decode an input, on a prefetch thread, unless its result is current."""
        try:
            if item.problem:
                raise OSError(item.problem)
            for _ in range(_READ_ATTEMPTS):
                with open_regular_file(item.path) as file:
                    source = InputFile(item.path, file)
                    try:
                        ready = self._prepare(item, source, stop)
                    except ValueError as error:
                        # A file that is not media, such as a growing log, is never retried.
                        if isinstance(error, NotMediaError) or not source.has_changed():
                            raise
                    else:
                        if not source.has_changed():
                            return ready
            raise ValueError(f"the file changed while it was read, {_READ_ATTEMPTS} times in a row")
        except ChildProcessError:
            raise  # not this file's fault, and every later one would fail too
        except Exception as error:
            # The tracebacks of the error and of its context may keep a whole file in memory.
            error.__context__ = None
            return Failed(item, error.with_traceback(None))

    def _prepare(self, item: Input, source: InputFile, stop: Event) -> Ready | Kept | Failed:
        identify(source.file)  # a file that is not media is neither hashed nor a conflict
        stored = self._folder.stored(item.name)
        if self._reuse(item, source, stored):
            if has_current_rules(stored) or not _has_lost_pictures(source, stored):
                return Kept(has_current_rules(stored))
            reason = f"its result holds only the first picture in the file; {REMEDY}"
            return Failed(item, ValueError(reason), is_outdated=False)
        self._folder.check_replaceable(item, lambda: source.sha256)
        described = source.metadata()
        prepared = self._decoders.decode(source, stop)
        metadata = self._provenance.metadata(str(prepared[0].origin.kind)) | described
        return Ready(prepared, PendingOutput(item, metadata, replaces=bool(stored)))

    def _reuse(self, item: Input, source: InputFile, stored: dict[str, str]) -> bool:
        """Keep the stored result if it is current, and return whether it was kept.

        A file that was copied or touched is hashed once, then recorded as the result's source.
        """
        is_unwanted = self._folder.overwrite and not has_current_rules(stored)
        if is_unwanted or self._provenance.difference(stored):
            return False
        if source.is_untouched_source_of(stored):
            return self._folder.keep(item.name, stored, {})
        is_copy = stored.get("source_sha256") == source.sha256 and not source.has_changed()
        return is_copy and self._folder.keep(item.name, stored, source.metadata())

    def _batches(self, results: Iterator[Ready | Kept | Failed]) -> Iterator[list[Ready]]:
        """Group files into batches that fit the largest graph. The encoder splits larger files."""
        spec = self._encoder.adapter.spec
        limit = max([spec.tokens_within(_MIN_BATCH_PATCHES), *self._encoder.budgets])
        batch = list[Ready]()
        tokens = 0
        for result in results:
            if isinstance(result, Kept):
                self._progress.reused(result.has_current_rules)
            elif isinstance(result, Failed):
                self._record_failure(*result)
            else:
                size = sum(spec.tokens(each.grid) for each in result.prepared)
                if batch and tokens + size > limit:
                    yield batch
                    batch, tokens = [], 0
                batch.append(result)
                tokens += size
        if batch:
            yield batch

    def _encode(self, batch: list[Ready]) -> None:
        try:
            output = self._encoder.encode_images(
                [each for ready in batch for each in ready.prepared]
            )
            output, copied = _to_host(output)
        except (ValueError, RuntimeError, MemoryError) as error:
            failure = error.with_traceback(None)  # frees the call's tensors before the retry
        else:
            parts = views_of(output, [len(ready.prepared) for ready in batch])
            self._pending_writes.append(
                [
                    (pending, self._writers.submit(self._write, pending, part, copied))
                    for (_, pending), part in zip(batch, parts, strict=True)
                ]
            )
            self._await_writes(max_unwritten=_MAX_UNWRITTEN_BATCHES)
            return
        if self._encoder.device.type == "cuda":
            torch.cuda.synchronize(self._encoder.device)  # raises if the CUDA error is fatal
        if len(batch) == 1:
            self._record_failure(batch[0].pending.item, failure)
        else:
            self._encode(batch[: len(batch) // 2])
            self._encode(batch[len(batch) // 2 :])

    def _write(
        self, pending: PendingOutput, output: EncoderOutput, copied: torch.cuda.Event | None
    ) -> None:
        if copied is not None:
            # A new thread starts on the first GPU, and waiting there would open a context on it.
            with torch.cuda.device(self._encoder.device):
                copied.synchronize()
        self._folder.write(pending.item, output, pending.metadata)

    def _await_writes(self, max_unwritten: int) -> None:
        """Record finished batches, and wait until at most `max_unwritten` remain."""
        batches = self._pending_writes
        while batches and (
            len(batches) > max_unwritten or all(write.done() for _, write in batches[0])
        ):
            for pending, write in batches.popleft():
                try:
                    write.result()
                except (OSError, ValueError) as error:
                    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
                        raise OSError(
                            f"cannot write to {self._folder.root} ({error.strerror}); "
                            "once that is mended, the same command finishes the rest"
                        ) from None
                    self._record_failure(pending.item, error)
                else:
                    self._progress.encoded(pending.item, pending.replaces)

    def _record_failure(self, item: Input, error: Exception, is_outdated: bool = True) -> None:
        had_output = is_outdated and self._folder.mark_stale(item.name, item.path)
        was_expected = had_output or item.is_explicit or is_named_like_media(item.path)
        if isinstance(error, NotMediaError) and not was_expected:
            self._progress.skipped(item, error)
        else:
            self._progress.failed(item, error)


def decoding_threads() -> int:
    """A thread for each of this rank's cores, but at most 16, as each has a decoder process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(16, max(2, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _has_lost_pictures(source: InputFile, stored: dict[str, str]) -> bool:
    """Without `image_rules`, a result holds the first picture of its file, whatever that is."""
    if stored["kind"] != "image":
        return False
    if identify(source.file).name != "TIFF":
        return is_animation(source.file)
    first: Any = open_picture(source.file)
    return page_positions(source.file) != [first.tag_v2.offset]


def _bytes_held(result: Ready | Kept | Failed) -> int:
    return sum(each.frames.nbytes for each in result.prepared) if isinstance(result, Ready) else 0


def _to_host(output: EncoderOutput) -> tuple[EncoderOutput, torch.cuda.Event | None]:
    """Start the copy to the host, and return an event that marks its end (None on a CPU).

    Only the writers wait for the copy, so the next batch is staged while the GPU works.
    """
    if not output.embeddings.is_cuda:
        return output, None
    embeddings, *deepstack = (
        tensor.to("cpu", non_blocking=True) for tensor in (output.embeddings, *output.deepstack)
    )
    copied = torch.cuda.Event(blocking=True)
    copied.record(torch.cuda.current_stream(output.embeddings.device))
    return replace(output, embeddings=embeddings, deepstack=tuple(deepstack)), copied
