"""Requests from many callers, merged into shared replays.

A request passes three kinds of thread: one prepares its pictures, one runs the rounds, and one
waits for the device and resolves its future. Callbacks run on the last, and so delay no round.
Whoever holds both locks takes the runtime's first.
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
FEW_ITEMS = 4  # longer lists are prepared on other threads, and so hold no short one up
# The host stages one round while the device runs another. Were it to run further ahead, requests
# would never gather, and a new one would wait behind all the rounds already issued.
ROUNDS_IN_FLIGHT = 2

Pending = Future[EncoderOutput]
Prepare = Callable[[Iterable[Any]], list[Prepared]]


class RequestQueue:
    """Its threads start with the first request, and end when it is closed or dropped."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._changed = threading.Condition()  # guards the next three lines
        self._held_bytes: dict[Pending, int] = {}  # for every request that is not yet resolved
        self._waiting: dict[
            Pending, Request
        ] = {}  # those that are prepared, in their order of turns
        self._is_running = self._is_closed = False
        self._process: int | None = None  # the one that has the threads
        self._in_flight: deque[StreamMark] = deque()
        self._stream, self._this_thread = SideStream(), threading.local()
        self._preparers = ThreadPoolExecutor(PREPARING_THREADS, "mm_encoder_graphs-prepare")
        self._bulk_preparers = ThreadPoolExecutor(PREPARING_THREADS, "mm_encoder_graphs-bulk")
        self._runner = ThreadPoolExecutor(1, "mm_encoder_graphs-run")
        self._resolver = ThreadPoolExecutor(
            1, "mm_encoder_graphs-resolve", setattr, (self._this_thread, "resolves", True)
        )

    def submit(self, take_inputs: Callable[[], list[Any]], prepare: Prepare) -> Pending:
        """`take_inputs` runs at once, on this thread, and `prepare` later, on what it returned."""
        future = self._admit()
        try:
            caller, inputs = StreamMark(self._runtime.device), take_inputs()
            if all(isinstance(each, Prepared) for each in inputs):
                self._enqueue(future, inputs, caller)
            else:
                self._hold(future, inputs)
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
            # It stays pending until its result is there, so a video can be cancelled halfway.
            future: Pending = Future()
            self._held_bytes[future] = 0
        future.add_done_callback(partial(self._after_cancel, weakref.ref(self)))
        return future

    def _hold(self, future: Pending, inputs: Sequence[Any]) -> bool:
        """Count the request's memory. False if it has been cancelled."""
        nbytes = sum(map(pixel_bytes, inputs))
        with self._changed:
            if is_wanted := future in self._held_bytes:
                self._held_bytes[future] = nbytes
        return is_wanted

    def _prepare(
        self, future: Pending, inputs: list[Any], prepare: Prepare, caller: StreamMark
    ) -> None:
        # A path weighs nothing until it is decoded, so the limit has to hold here too.
        with self._changed:
            self._changed.wait_for(
                lambda: sum(map(self._held_bytes.__getitem__, self._waiting)) < MAX_PIXEL_BYTES
            )
        rest = iter(inputs)
        try:
            prepared = prepare(takewhile(lambda _: not future.cancelled(), rest))
            self._enqueue(future, prepared, caller)
        except OSError as error:
            index = len(inputs) - len(list(rest)) - 1
            self._fail(future, ValueError(f"item {index} cannot be read: {error!s:.400}"))
        except BaseException as error:
            self._fail(future, error)

    def _enqueue(self, future: Pending, prepared: list[Prepared], caller: StreamMark) -> None:
        spec, origins = self._runtime.adapter.spec, tuple(each.origin for each in prepared)
        request = Request(future, checked_items(prepared, spec), origins, spec, caller)
        capacity = self._capacity  # here, an error in it reaches the caller
        with self._changed:
            if not self._hold(future, prepared):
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
            with suppress(RuntimeError):  # a fault of the device reaches the futures by itself
                self._in_flight.popleft().wait_on_host()
        # Chosen once the tower is free, so that all who have come meanwhile can join.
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
        # An overflow, or a lack of memory, is one request's own. Alone, the others succeed.
        for chunk in chunks:
            self._run_or_fail([chunk.request.chunk(self._capacity, at_least_a_frame=True)])

    def _run(self, chunks: list[Chunk]) -> None:
        runtime = self._runtime
        if runtime.borrows_weights:  # a caller may have changed them, on its own stream
            for chunk in chunks:
                chunk.request.caller.wait_on_current_stream()
        out = runtime.encode_stacked([item for chunk in chunks for item in chunk.items()])
        parts = out.split([chunk.size.tokens for chunk in chunks], dim=1)
        finished = []
        for chunk, part in zip(chunks, parts, strict=True):
            request = chunk.request
            if request.weights_version not in (None, runtime.weights_version):
                request.rewind()  # or its result would be half of the old weights, half of the new
                continue
            request.weights_version = runtime.weights_version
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
        # Its frames would keep the tensors of a whole round, or a picture at full size.
        error.__traceback__ = error.__context__ = None
        self._dequeue([future])
        _run_on(self._resolver, self._resolve, future, error)

    def _resolve_when(
        self, done: StreamMark, finished: list[tuple[Pending, EncoderOutput]]
    ) -> None:
        """The host waits for the device, so a result is ready on every stream."""
        fault = None
        try:
            done.wait_on_host()
        except RuntimeError as error:
            fault = error
        for future, output in finished:
            self._resolve(future, fault or output)

    def _resolve(self, future: Pending, outcome: EncoderOutput | BaseException) -> None:
        self._forget(future)  # first, so that whoever wakes up finds room for its next request
        try:
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        except InvalidStateError:
            pass  # it has just been cancelled
        except BaseException:  # `Future` lets these through, and the rest of the round would hang
            logger.exception("a callback of a submitted request failed")

    @staticmethod
    def _after_cancel(owner: weakref.ref[RequestQueue], future: Pending) -> None:
        """A future keeps its callbacks for ever, and must not keep the tower with them."""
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
