"""The pipeline: threads have files decoded ahead, this thread encodes, and threads write behind."""

from __future__ import annotations

import errno
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import NamedTuple

import torch

from ..encoder import VisionEncoder
from ..media.formats import NotMediaError, identify, is_named_like_media, open_regular_file
from ..media.prepared import Prepared
from ..output import EncoderOutput
from .decoders import Decoders
from .folder import OutputFolder
from .inputs import Input, RankInputs
from .prefetch import prefetch
from .progress import JobProgress
from .provenance import Provenance
from .source import InputFile

_WRITERS = 8  # they mostly wait for the disk
_BATCHES_BEHIND = 2
_LEAST_BATCH_TOKENS = 1024
_READS = 3  # of an input that changes meanwhile
# These would fail every later file too. Any other error in a write is that one file's.
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class PendingOutput(NamedTuple):
    """All that is written beside an input's embeddings."""

    item: Input
    metadata: dict[str, str]
    replaces: bool


class Ready(NamedTuple):
    prepared: Prepared
    pending: PendingOutput


class Failed(NamedTuple):
    item: Input
    error: Exception


class Job:
    def __init__(
        self,
        encoder: VisionEncoder,
        provenance: Provenance,
        decoders: Decoders,
        folder: OutputFolder,
        progress: JobProgress,
    ) -> None:
        self._encoder, self._provenance, self._decoders = encoder, provenance, decoders
        self._folder, self._progress = folder, progress
        self._writers = ThreadPoolExecutor(_WRITERS, "write")
        self._behind: deque[list[tuple[PendingOutput, Future[None]]]] = deque()

    def run(self, rank_inputs: RankInputs, threads: int) -> None:
        try:
            for inputs in rank_inputs.groups():
                with closing(prefetch(self._read, inputs, _bytes_held, threads)) as results:
                    for batch in self._batches(results):
                        self._encode(batch)
                self._await_writes(leave=0)
        finally:
            self._writers.shutdown(cancel_futures=True)

    def _read(self, item: Input, stop: Event) -> Ready | Failed | None:
        """On a reading thread. None means that the output is there and current."""
        try:
            if item.problem:
                raise OSError(item.problem)
            for _ in range(_READS):
                with open_regular_file(item.path) as file:
                    source = InputFile(item.path, file)
                    try:
                        ready = self._prepare(item, source, stop)
                    except ValueError as error:
                        # A log that is being written is no more a picture at the next try.
                        if isinstance(error, NotMediaError) or not source.has_changed():
                            raise
                    else:
                        if not source.has_changed():
                            return ready
            raise ValueError(f"the file changed while it was read, {_READS} times in a row")
        except ChildProcessError:
            raise  # not this file's fault, and every later one would fail too
        except Exception as error:
            error.__context__ = None  # its frames, like the error's own, may hold a whole file
            return Failed(item, error.with_traceback(None))

    def _prepare(self, item: Input, source: InputFile, stop: Event) -> Ready | None:
        kind, stored = identify(source.file).kind, self._folder.stored(item.name)
        if self._reuse(item, source, stored):
            return None
        self._folder.check_replaceable(item.name, item.path, lambda: source.sha256)
        metadata = self._provenance.metadata(kind) | source.metadata()
        prepared = self._decoders.decode(source, stop)
        return Ready(prepared, PendingOutput(item, metadata, replaces=bool(stored)))

    def _reuse(self, item: Input, source: InputFile, stored: dict[str, str]) -> bool:
        """A file that was copied or touched is hashed once, and is then the result's source."""
        if not self._provenance.matches(stored, lambda: self._folder.lengths(item.name)):
            return False
        if source.is_untouched_source_of(stored):
            return self._folder.keep(item.name, stored, {})
        is_copy = stored.get("source_sha256") == source.sha256 and not source.has_changed()
        return is_copy and self._folder.keep(item.name, stored, source.metadata())

    def _batches(self, results: Iterator[Ready | Failed | None]) -> Iterator[list[Ready]]:
        """As many files as the largest graph holds; the encoder cuts what is more than that."""
        limit = max([_LEAST_BATCH_TOKENS, *self._encoder.budgets])
        batch, tokens = list[Ready](), 0
        for result in results:
            if result is None:
                self._progress.reused()
            elif isinstance(result, Failed):
                self._give_up(*result)
            else:
                size = self._encoder.adapter.spec.tokens(result.prepared.grid)
                if batch and tokens + size > limit:
                    yield batch
                    batch, tokens = [], 0
                batch.append(result)
                tokens += size
        if batch:
            yield batch

    def _encode(self, batch: list[Ready]) -> None:
        try:
            output = self._encoder.encode_images([ready.prepared for ready in batch])
            output, copied = _to_host(output)
        except (ValueError, RuntimeError, MemoryError) as error:
            failure = error.with_traceback(None)  # lets go of the call's tensors before the retry
        else:
            self._behind.append(
                [
                    (pending, self._writers.submit(self._write, pending, part, copied))
                    for (_, pending), part in zip(batch, output.split(), strict=True)
                ]
            )
            self._await_writes(leave=_BATCHES_BEHIND)
            return
        if self._encoder.device.type == "cuda":
            torch.cuda.synchronize(self._encoder.device)  # raises if the GPU is lost for good
        if len(batch) == 1:
            self._give_up(batch[0].pending.item, failure)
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
        self._folder.write(pending.item.name, pending.item.path, output, pending.metadata)

    def _await_writes(self, leave: int) -> None:
        """Count the batches that are written, and wait until at most `leave` are not."""
        behind = self._behind
        while behind and (len(behind) > leave or all(write.done() for _, write in behind[0])):
            for pending, write in behind.popleft():
                try:
                    write.result()
                except (OSError, ValueError) as error:
                    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
                        raise OSError(
                            f"cannot write to {self._folder.root} ({error.strerror}); "
                            "once that is mended, the same command finishes the rest"
                        ) from None
                    self._give_up(pending.item, error)
                else:
                    self._progress.encoded(pending.item, pending.replaces)

    def _give_up(self, item: Input, error: Exception) -> None:
        had_output = self._folder.set_aside(item.name, item.path)
        was_expected = had_output or item.is_explicit or is_named_like_media(item.path)
        if isinstance(error, NotMediaError) and not was_expected:
            self._progress.skipped(item, error)
        else:
            self._progress.failed(item, error)


def decoding_threads() -> int:
    """This rank's share of the cores. Each thread has a decoder process, so 16 at most."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(16, max(2, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _bytes_held(result: Ready | Failed | None) -> int:
    return result.prepared.frames.nbytes if isinstance(result, Ready) else 0


def _to_host(output: EncoderOutput) -> tuple[EncoderOutput, torch.cuda.Event | None]:
    """Only the writers wait for the copy, so the next batch is staged while the GPU works."""
    if not output.embeddings.is_cuda:
        return output, None
    embeddings, *deepstack = (
        tensor.to("cpu", non_blocking=True) for tensor in (output.embeddings, *output.deepstack)
    )
    copied = torch.cuda.Event(blocking=True)
    copied.record(torch.cuda.current_stream(output.embeddings.device))
    return replace(output, embeddings=embeddings, deepstack=tuple(deepstack)), copied
