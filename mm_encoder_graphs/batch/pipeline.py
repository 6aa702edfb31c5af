"""Read and decode -> `encoder.submit` -> write, in bounded memory, for inputs of any kind.

Reading threads submit each input as a request of its own. The encoder's scheduler merges requests
into replays, and keeps one's failure from the others. Writing threads wait for the results.
"""

from __future__ import annotations

import os
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from threading import Event
from typing import Generic, TypeVar

import torch

from ..encoder import VisionEncoder
from ..engine.scheduler import MAX_REQUESTS, MIN_ROUND_PATCHES, ROUNDS_IN_FLIGHT
from ..engine.threads import Condition
from ..engine.transfer import StreamMark
from ..media.prepared import Prepared
from ..output import EncoderOutput

T = TypeVar("T")  # an input
R = TypeVar("R")  # its outcome

_MAX_READERS = 16  # each has a decoder process
_WRITERS = 8  # they mostly wait for the disk
_ROUNDS = ROUNDS_IN_FLIGHT + 2  # one more gathers while the device has those, and one is written
_READ_AHEAD_BYTES = 64 << 20


@dataclass(frozen=True)
class Decoded(Generic[R]):
    """An input that is ready to encode. `write` takes its result, on the host and on a thread."""

    prepared: list[Prepared]
    write: Callable[[EncoderOutput], R]


def encode_all(
    encoder: VisionEncoder,
    inputs: Iterable[T],
    read: Callable[[T, Event], Decoded[R] | R],
    size_of: Callable[[T], int] | None = None,
) -> Generator[tuple[T, R | Exception], None, None]:
    """Yield each input with its outcome, in order.

    `read(input, stop)` runs on a thread, and should give up once `stop` is set. The outcome is what
    it returns, unless that is a `Decoded`. Then it is what `write` returns, or else the error with
    which the encoder refused this input. An error in `read`, `write` or the device is raised here.
    With `size_of`, inputs and outcomes are data in memory, and count until they are yielded.
    """
    with closing(_Pipeline[T, R](encoder, read, keeps_results=bool(size_of))) as pipeline:
        begun, held = pipeline.begun, 0
        least = _reader_count() + 2  # however large the inputs, so that no reader is idle
        for number, item in enumerate(inputs):
            begun.append((item, pipeline.readers.submit(pipeline.start, number, item)))
            held += size_of(item) if size_of else 0
            while len(begun) >= (MAX_REQUESTS if held < _READ_AHEAD_BYTES else least):
                held -= size_of(begun[0][0]) if size_of else 0
                yield pipeline.next_outcome()
        while begun:
            yield pipeline.next_outcome()


class _Pipeline(Generic[T, R]):
    def __init__(
        self,
        encoder: VisionEncoder,
        read: Callable[[T, Event], Decoded[R] | R],
        keeps_results: bool,
    ) -> None:
        super().__init__()
        self._encoder, self._read, self._keeps_results = encoder, read, keeps_results
        self.begun = deque[tuple[T, Future[Future[R | Exception] | R]]]()
        self.readers = ThreadPoolExecutor(_reader_count(), "read", self._use_device)
        self._writers = ThreadPoolExecutor(_WRITERS, "write", self._use_device)
        # Kept here, since a writer's arguments would keep the result on the device.
        self._requests: dict[int, Future[EncoderOutput]] = {}
        least = encoder.adapter.spec.tokens_within(MIN_ROUND_PATCHES)
        self._round_tokens = max([least, *encoder.budgets])
        self._stop, self._changed = Event(), Condition()  # the latter guards the next two lines
        self._room, self._awaited = _ROUNDS * self._round_tokens, 0
        self._tokens: dict[int, int] = {}  # of each input that has taken room

    def start(self, number: int, item: T) -> Future[R | Exception] | R:
        decoded = self._read(item, self._stop)
        if not isinstance(decoded, Decoded):
            return decoded
        tokens = sum(self._encoder.adapter.spec.tokens(each.grid) for each in decoded.prepared)
        with self._changed:
            # The awaited input always gets in, since later ones may hold all the room until then.
            while self._room <= 0 and number != self._awaited and not self._stop.is_set():
                self._changed.wait()
            self._tokens[number] = tokens
            self._room -= tokens
        while not self._stop.is_set():
            with suppress(queue.Full):
                request = self._requests[number] = self._encoder.submit(decoded.prepared)
                # A long video then counts as one round, so the next is encoded while it is written.
                request.add_done_callback(lambda _: self._release(number, self._round_tokens))
                return self._writers.submit(self._write, number, decoded.write)
            self._stop.wait(0.01)
        raise CancelledError

    def _write(self, number: int, write: Callable[[EncoderOutput], R]) -> R | Exception:
        output: EncoderOutput | Exception
        try:
            output = self._requests[number].result().to("cpu", non_blocking=True)
        except (ValueError, RuntimeError, MemoryError) as error:
            output = error.with_traceback(None)
        # This waits for the copy. It also raises after a fatal CUDA error, which fails every
        # request and is no input's fault.
        StreamMark(self._encoder.device).wait_on_host()
        del self._requests[number]
        outcome = output if isinstance(output, Exception) else write(output)
        if not self._keeps_results:
            self._release(number)
        return outcome

    def next_outcome(self) -> tuple[T, R | Exception]:
        item, reading = self.begun.popleft()
        outcome = reading.result()
        result = outcome.result() if isinstance(outcome, Future) else outcome
        self._awaited += 1
        self._release(self._awaited - 1)
        return item, result

    def _release(self, number: int, but_for: int = 0) -> None:
        with self._changed:
            tokens = self._tokens.pop(number, 0)
            if kept := min(tokens, but_for):
                self._tokens[number] = kept
            self._room += tokens - kept
            self._changed.notify_all()

    def _use_device(self) -> None:
        """A new thread starts on the first GPU, and would open a context there."""
        if self._encoder.device.type == "cuda":
            torch.cuda.set_device(self._encoder.device)

    def close(self) -> None:
        """Give up the inputs that are under way. Writes that have begun are finished."""
        self._stop.set()
        self._release(self._awaited)
        self.readers.shutdown(cancel_futures=True)
        for request in list(self._requests.values()):
            request.cancel()
        self._writers.shutdown(cancel_futures=True)


def _reader_count() -> int:
    """One for each of this rank's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MAX_READERS, max(2, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
