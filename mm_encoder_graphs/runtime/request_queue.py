"""Requests from many callers, merged into shared replays.

A request passes through three threads: one prepares its pictures, one runs the rounds, and one
waits for the device and resolves its future. Callbacks run on the last, so they delay no round.
A thread that needs both the runtime's lock and the queue's takes the runtime's first.
"""

from __future__ import annotations

import logging
import os
import queue
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from ..capture.plans import Capacity, plan_graphs
from ..media.batches import pixel_bytes
from ..media.prepared import Prepared
from ..output import EncoderOutput
from .arguments import checked_items
from .rounds import Chunk, Request, next_round
from .runtime import Runtime
from .streams import SideStream, StreamMark

logger = logging.getLogger(__name__)

MAX_REQUESTS = 4096
MAX_PIXEL_BYTES = 4 << 30
PREPARING_THREADS = min(8, max(4, os.cpu_count() or 1))
FEW_ITEMS = 4  # longer lists are prepared in a separate pool, so they do not delay short ones
# The host stages one round while the device runs another. If it ran further ahead, requests would
# never accumulate into a batch, and a new one would wait behind all the rounds already issued.
ROUNDS_IN_FLIGHT = 2

Pending = Future[EncoderOutput]
Prepare = Callable[[Iterable[Any]], list[Prepared]]


class RequestQueue:
    """The queue behind `submit`. Its threads run from first use until it is closed or dropped."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._changed = threading.Condition()  # guards the next three lines
        self._held_bytes: dict[Pending, int] = {}  # for every request that is not yet resolved
        self._waiting: dict[Pending, Request] = {}  # the prepared requests, in queue order
        self._is_running = self._is_closed = False
        self._process: int | None = None  # the id of the process that owns the threads
        self._in_flight: deque[StreamMark] = deque()
        self._stream = SideStream()
        self._this_thread = threading.local()
        self._preparers = ThreadPoolExecutor(PREPARING_THREADS, "mm_encoder_graphs-prepare")
        self._bulk_preparers = ThreadPoolExecutor(PREPARING_THREADS, "mm_encoder_graphs-bulk")
        self._runner = ThreadPoolExecutor(1, "mm_encoder_graphs-run")
        self._resolver = ThreadPoolExecutor(
            1, "mm_encoder_graphs-resolve", setattr, (self._this_thread, "resolves", True)
        )

    def submit(self, take_inputs: Callable[[], list[Any]], prepare: Prepare) -> Pending:
        """`take_inputs` runs at once on this thread. `prepare` runs later on its result."""
        future = self._admit()
        try:
            caller = StreamMark(self._runtime.device)
            inputs = take_inputs()
            if all(isinstance(each, Prepared) for each in inputs):
                self._enqueue(future, inputs, caller)
            else:
                self._count_bytes(future, inputs)
                threads = self._preparers if len(inputs) <= FEW_ITEMS else self._bulk_preparers
                _run_on(threads, self._prepare, future, inputs, prepare, caller)
        except ValueError as error:
            self._resolve(future, error)
        except BaseException:
            future.cancel()
            raise
        return future

    def close(self) -> None:
        """Refuse new requests, and finish the others."""
        # A callback cannot wait for the futures that its own thread has yet to resolve.
        in_callback = getattr(self._this_thread, "resolves", False)
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: in_callback or not self._held_bytes)
        for threads in (self._preparers, self._bulk_preparers, self._runner):
            threads.shutdown()
        self._resolver.shutdown(wait=not in_callback)

    def _admit(self) -> Pending:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise RuntimeError("submit's threads do not survive a fork; first use it in the child")
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the encoder is closed")
            if len(self._held_bytes) >= MAX_REQUESTS:
                raise queue.Full(f"the encoder's queue is full: {MAX_REQUESTS:,} requests wait")
            if sum(self._held_bytes.values()) >= MAX_PIXEL_BYTES:
                limit = MAX_PIXEL_BYTES / 2**30
                raise queue.Full(f"the encoder's queue is full: {limit:g} GiB of pixels wait")
            # The future stays pending until it has a result, so a video can be cancelled halfway.
            future: Pending = Future()
            self._held_bytes[future] = 0
        future.add_done_callback(partial(self._after_cancel, weakref.ref(self)))
        return future

    def _count_bytes(self, future: Pending, inputs: Sequence[Any]) -> bool:
        """Count the request's bytes against the limit. Returns False if it has been cancelled."""
        nbytes = sum(map(pixel_bytes, inputs))
        with self._changed:
            if is_wanted := future in self._held_bytes:
                self._held_bytes[future] = nbytes
        return is_wanted

    def _prepare(
        self, future: Pending, inputs: list[Any], prepare: Prepare, caller: StreamMark
    ) -> None:
        # A path counts as no bytes until it is decoded, so the limit is enforced here too.
        with self._changed:
            self._changed.wait_for(
                lambda: sum(map(self._held_bytes.__getitem__, self._waiting)) < MAX_PIXEL_BYTES
            )
        remaining = iter(inputs)
        try:
            prepared = prepare(takewhile(lambda _: not future.cancelled(), remaining))
            self._enqueue(future, prepared, caller)
        except OSError as error:
            index = len(inputs) - len(list(remaining)) - 1
            self._fail(future, ValueError(f"item {index} cannot be read: {error!s:.400}"))
        except BaseException as error:
            self._fail(future, error)

    def _enqueue(self, future: Pending, prepared: list[Prepared], caller: StreamMark) -> None:
        spec = self._runtime.adapter.spec
        origins = tuple(each.origin for each in prepared)
        request = Request(future, checked_items(prepared, spec), origins, spec, caller)
        capacity = self._capacity  # computed here, so that an error in it reaches the caller
        with self._changed:
            if not self._count_bytes(future, prepared):
                return
            self._waiting[future] = request
            was_running, self._is_running = self._is_running, True
        if not was_running:
            _run_on(self._runner, self._run_rounds, capacity)

    def _run_rounds(self, capacity: Capacity) -> None:
        while self._run_a_round(capacity):
            pass

    def _run_a_round(self, capacity: Capacity) -> bool:
        if len(self._in_flight) >= ROUNDS_IN_FLIGHT:
            with suppress(RuntimeError):  # the resolver thread reports device errors
                self._in_flight.popleft().wait_on_host()
        # The round is chosen under the runtime's lock, so requests that came meanwhile can join it.
        with self._runtime.lock:
            with self._changed:
                self._is_running = bool(self._waiting)
                if not self._is_running:
                    return False
                chunks = next_round(self._waiting.values(), capacity)
            self._run_or_fail(chunks)
        with self._changed:
            if head := self._waiting.pop(chunks[0].request.future, None):
                self._waiting[head.future] = head
        return True

    @cached_property
    def _capacity(self) -> Capacity:
        return plan_graphs(self._runtime.adapter, self._runtime.config)[-1].capacity

    def _run_or_fail(self, chunks: list[Chunk]) -> None:
        try:
            with self._stream.on(self._runtime.device):
                return self._run(chunks)
        except BaseException as error:
            if len(chunks) == 1:
                return self._fail(chunks[0].request.future, error)
        # Retry each request alone, so that one's overflow or out-of-memory error fails no other.
        for chunk in chunks:
            self._run_or_fail([chunk.request.chunk(self._capacity, at_least_a_frame=True)])

    def _run(self, chunks: list[Chunk]) -> None:
        runtime = self._runtime
        if runtime.borrows_weights:  # a caller may have changed the weights on its own stream
            for chunk in chunks:
                chunk.request.caller.wait_on_current_stream()
        out = runtime.encode_stacked([item for chunk in chunks for item in chunk.items()])
        parts = out.split([chunk.size.tokens for chunk in chunks], dim=1)
        version = runtime.weights_version
        finished = []
        for chunk, part in zip(chunks, parts, strict=True):
            request = chunk.request
            if request.weights_version not in (None, version):
                request.rewind()  # start again, so that the result does not mix old and new weights
                continue
            request.weights_version = version
            request.add(chunk, part, owns_its_memory=len(chunks) == 1)
            if request.tokens_done == request.tokens:
                finished.append((request.future, self._output(request)))
        self._in_flight.append(done := StreamMark(out.device))
        self._dequeue(future for future, _ in finished)
        if finished:
            _run_on(self._resolver, self._resolve_when, done, finished)

    def _output(self, request: Request) -> EncoderOutput:
        assert request.result is not None
        request.caller.record_stream(request.result)
        output = self._runtime.output_of(request.result, [item.grid for item in request.items])
        return replace(output, origins=request.origins)

    def _fail(self, future: Pending, error: BaseException) -> None:
        if not isinstance(error, ValueError):
            error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        # The traceback's frames would keep a whole round's tensors, or a full-size picture, alive.
        error.__traceback__ = error.__context__ = None
        self._dequeue([future])
        _run_on(self._resolver, self._resolve, future, error)

    def _resolve_when(
        self, done: StreamMark, finished: list[tuple[Pending, EncoderOutput]]
    ) -> None:
        """Wait for the device and then resolve the futures, so results are ready on any stream."""
        fault = None
        try:
            done.wait_on_host()
        except RuntimeError as error:
            fault = error
        for future, output in finished:
            self._resolve(future, fault or output)

    def _resolve(self, future: Pending, outcome: EncoderOutput | BaseException) -> None:
        self._forget(future)  # first, so that the woken caller's next request fits in the queue
        try:
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        except InvalidStateError:
            pass  # the future has just been cancelled
        except BaseException:  # `Future` lets these out of callbacks; later futures would hang
            logger.exception("a callback of a submitted request failed")

    @staticmethod
    def _after_cancel(owner: weakref.ref[RequestQueue], future: Pending) -> None:
        """`owner` is weak: a future keeps its callbacks for ever, and must not keep the tower."""
        if future.cancelled():
            if self := owner():
                self._forget(future)
            future.set_running_or_notify_cancel()  # `wait` and `as_completed` need this

    def _dequeue(self, futures: Iterable[Pending]) -> None:
        with self._changed:
            for future in futures:
                self._waiting.pop(future, None)
            self._changed.notify_all()

    def _forget(self, future: Pending) -> None:
        with self._changed:
            self._held_bytes.pop(future, None)
            self._dequeue([future])


def _run_on(threads: ThreadPoolExecutor, work: Callable[..., None], *arguments: Any) -> None:
    try:
        threads.submit(work, *arguments)
    except RuntimeError:  # executors take no more work once the main thread has ended
        work(*arguments)
