"""Read and decode -> `encoder.submit` -> write, in bounded memory, for inputs of any kind.

Reading threads submit each input as a request of its own. The encoder's scheduler merges requests
into replays, and keeps one's failure from the others. Writing threads wait for the results.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from threading import Condition, Event, Lock
from typing import Generic, TypeVar

import torch

from ..encoder import VisionEncoder
from ..engine.scheduler import MAX_PIXEL_BYTES, MAX_REQUESTS, MIN_ROUND_PATCHES, ROUNDS_IN_FLIGHT
from ..engine.transfer import StreamMark
from ..media.prepared import Prepared
from ..output import EncoderOutput

T = TypeVar("T")  # an input
R = TypeVar("R")  # its outcome

_MAX_READERS = 16  # each has a decoder process
_WRITERS = 8  # they mostly wait for the disk
_ENCODING_ROUNDS = ROUNDS_IN_FLIGHT + 1  # one more gathers while the device has those
_UNWRITTEN_ROUNDS = _ENCODING_ROUNDS + 1  # and one more is written


@dataclass(frozen=True)
class Decoded(Generic[R]):
    """An input that is ready to encode. `write` takes its result, on the host and on a thread."""

    prepared: list[Prepared]
    write: Callable[[EncoderOutput], R]


def encode_all(
    encoder: VisionEncoder, inputs: Iterable[T], read: Callable[[T, Event], Decoded[R] | R]
) -> Generator[tuple[T, R | Exception], None, None]:
    """Yield each input with its outcome, in order. Nothing else may use `encoder.submit` meanwhile.

    `read(input, stop)` runs on a thread, and should give up once `stop` is set. The outcome is what
    it returns, unless that is a `Decoded`. Then it is what `write` returns, or else the error with
    which the encoder refused this input. An error in `read`, `write` or the device is raised here.
    """
    pipeline = _Pipeline[T, R](encoder, read)
    remaining = iter(inputs)
    begun = deque[tuple[T, Future[Future[R | Exception] | R]]]()
    try:
        while True:
            # With no more inputs under way than the encoder's queue takes, it is never full.
            more = islice(remaining, MAX_REQUESTS - len(begun))
            begun.extend((item, pipeline.begin(item)) for item in more)
            if not begun:
                return
            item, reading = begun.popleft()
            outcome = reading.result()
            yield item, outcome.result() if isinstance(outcome, Future) else outcome
    finally:
        pipeline.close()


class _Pipeline(Generic[T, R]):
    def __init__(self, encoder: VisionEncoder, read: Callable[[T, Event], Decoded[R] | R]) -> None:
        super().__init__()
        self._encoder, self._read = encoder, read
        self._stop, self._submitting = Event(), Lock()
        self._readers = ThreadPoolExecutor(_reader_count(), "read", self._use_device)
        self._writers = ThreadPoolExecutor(_WRITERS, "write", self._use_device)
        self._requests: dict[object, Future[EncoderOutput]] = {}

        spec = encoder.adapter.spec
        self._round_tokens = max([spec.tokens_within(MIN_ROUND_PATCHES), *encoder.budgets])
        queue_tokens = spec.tokens_within(MAX_PIXEL_BYTES // spec.patch_features)
        self._encoding = _Room(min(_ENCODING_ROUNDS * self._round_tokens, queue_tokens))
        self._unwritten = _Room(_UNWRITTEN_ROUNDS * self._round_tokens)

    def begin(self, item: T) -> Future[Future[R | Exception] | R]:
        return self._readers.submit(self._read_and_submit, item)

    def _read_and_submit(self, item: T) -> Future[R | Exception] | R:
        decoded = self._read(item, self._stop)
        if not isinstance(decoded, Decoded):
            return decoded
        tokens = sum(self._encoder.adapter.spec.tokens(each.grid) for each in decoded.prepared)
        # A long video counts as one round here, so that the next is encoded while it is written.
        unwritten_tokens = min(tokens, self._round_tokens)
        self._unwritten.take(unwritten_tokens)
        # The writer gets a key, because its arguments would keep the result on the device.
        key = object()
        with self._submitting:  # or a huge input could fill the queue between these two lines
            self._encoding.take(tokens)
            request = self._requests[key] = self._encoder.submit(decoded.prepared)
        request.add_done_callback(lambda _: self._encoding.release(tokens))
        writing = self._writers.submit(self._write, key, decoded.write)
        writing.add_done_callback(lambda _: self._unwritten.release(unwritten_tokens))
        return writing

    def _write(self, key: object, write: Callable[[EncoderOutput], R]) -> R | Exception:
        output: EncoderOutput | Exception
        try:
            output = self._requests[key].result().to("cpu", non_blocking=True)
        except (ValueError, RuntimeError, MemoryError) as error:
            output = error.with_traceback(None)
        # This waits for the copy. It also raises after a fatal CUDA error, which fails every
        # request and is no input's fault.
        StreamMark(self._encoder.device).wait_on_host()
        del self._requests[key]
        return output if isinstance(output, Exception) else write(output)

    def _use_device(self) -> None:
        """A new thread starts on the first GPU, and would open a context there."""
        if self._encoder.device.type == "cuda":
            torch.cuda.set_device(self._encoder.device)

    def close(self) -> None:
        """Give up the inputs that are under way. Writes that have begun are finished."""
        self._stop.set()
        self._encoding.close()
        self._unwritten.close()
        self._readers.shutdown(cancel_futures=True)
        for request in list(self._requests.values()):
            request.cancel()
        self._writers.shutdown(cancel_futures=True)


class _Room:
    """A bound on tokens. Whoever finds any room is let in, so a large input cannot starve."""

    def __init__(self, tokens: int) -> None:
        self._free, self._is_closed = tokens, False
        self._changed = Condition()

    def take(self, tokens: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._free > 0 or self._is_closed)
            if self._is_closed:
                raise CancelledError
            self._free -= tokens

    def release(self, tokens: int) -> None:
        with self._changed:
            self._free += tokens
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


def _reader_count() -> int:
    """One for each of this rank's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MAX_READERS, max(2, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
