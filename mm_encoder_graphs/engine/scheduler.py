"""Runs long lists and concurrent callers' work on the engine, as requests that go in rounds.

`encode` runs its request's rounds on the caller's own thread and stream, as the items are prepared.

`submit` lets requests share rounds. Each passes through three threads: one prepares its pictures,
one runs the rounds, and one waits for the device and resolves its future. Callbacks run on the
last, so they delay no round. A thread that needs both the engine's lock and the scheduler's takes
the engine's first.

Ctrl-C can end a caller's part at any point. So that part takes only locks that Ctrl-C cannot leave
held, and `submit` cancels a request that it may have handed over only in part.
"""

from __future__ import annotations

import copy
import logging
import math
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from functools import partial
from typing import Any

from ..errors import without_frames
from ..media.batches import can_be_read_again, pixel_bytes
from ..media.prepared import Prepared
from ..media.preprocess import Through, directly
from ..output import EncoderOutput
from .cache import Hit, Miss
from .engine import Engine
from .graphs import Capacity, graph_sizes
from .items import Item
from .requests import Input, Request, WeightsChanged, next_round, run_round
from .threads import Condition, Workers, told_of_forks
from .transfer import SideStream, StreamMark

logger = logging.getLogger(__name__)

MIN_ROUND_PATCHES = 4096  # for an encoder that has only small graphs
MAX_REQUESTS = 4096
MAX_PIXEL_BYTES = 4 << 30
PREPARING_THREADS = min(8, max(4, os.cpu_count() or 1))
FEW_ITEMS = 4  # longer lists are prepared in a separate pool, so they do not delay short ones
# The host stages one round while the device runs another. If it ran further ahead, requests would
# never accumulate into a batch, and a new one would wait behind all the rounds already issued.
ROUNDS_IN_FLIGHT = 2

Pending = Future[EncoderOutput]
Outcome = tuple[Pending, EncoderOutput | BaseException]
Prepare = Callable[[Any, Through[Input]], Generator[Input, None, None]]


class _Submitted(Request):
    def __init__(
        self, engine: Engine, future: Pending, caller: StreamMark, inputs: Iterable[Input]
    ) -> None:
        super().__init__(engine)
        for each in inputs:
            self.add(each)
        self.future, self.caller = future, caller
        self.prepare_again: Callable[[], None] | None = None  # for when its hits are out of date


class Scheduler:
    """Its threads run from the first `submit` until it is closed or dropped."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._is_closed = engine, False
        self._round_size: Capacity | None = None
        least, largest = (
            engine.spec.tokens_within(MIN_ROUND_PATCHES),
            engine.config.budgets(engine.spec)[-1],
        )
        self._direct_round_tokens = max(least, largest)
        self._stream = SideStream()
        self._finalizer: Any = None
        self._start_empty()
        told_of_forks.add(self)

    @property
    def _usual_way(self) -> Through[Input]:
        return self._engine.cache.look_up if self._engine.cache.max_bytes else directly

    # Direct calls

    def encode(self, given: Any, prepare: Prepare) -> EncoderOutput:
        """Encode what `prepare` makes of the caller's `given`, and hold few pixels at a time."""
        self._engine.require_open()
        # Prepared lists and retries run as a single round, which a weight load cannot interrupt.
        is_prepared = isinstance(given, list | tuple) and _are_prepared(given)
        tokens = math.inf if is_prepared else self._direct_round_tokens
        try:
            return self._encode_in_rounds(prepare(given, self._usual_way), tokens)
        except WeightsChanged:
            if not can_be_read_again(given):
                raise
        return self._encode_in_rounds(prepare(given, directly), math.inf)

    def _encode_in_rounds(
        self, inputs: Generator[Input, None, None], round_tokens: float
    ) -> EncoderOutput:
        """Run a round as soon as it is full, so the device works while the next is prepared.

        Where rounds end depends on the items' sizes alone, so a call's result is reproducible. The
        engine's lock is held for one round at a time, and never while waiting for an input.
        """
        request = Request(self._engine)

        def run(items: list[Item]) -> None:
            run_round(self._engine, {request: items})
            request.drop_pixels()

        with closing(inputs):
            for each in inputs:
                request.add(each)
                del each  # so that a long video is not kept alive while the next one is decoded
                if request.tokens_left > round_tokens and len(request.waiting) > 1:
                    run(list(request.waiting)[:-1])
                if request.tokens_left >= round_tokens:
                    run(list(request.waiting))
        if not request.is_finished:
            run(list(request.waiting))
        return request.take_output()

    # Submitted requests: on the caller's thread

    def submit(self, take_inputs: Callable[[], list[Any]], prepare: Prepare) -> Pending:
        """`take_inputs` runs at once on this thread. `prepare` runs later on its result."""
        # The future stays pending until it has a result, so a video can be cancelled halfway.
        future: Pending = Future()
        future._condition = Condition()  # or Ctrl-C in `result` could block the resolver for good
        future.add_done_callback(partial(self._after_cancel, weakref.ref(self)))
        try:
            self._admit(future)
            self._hand_over(future, take_inputs, prepare)
        except BaseException:
            future.cancel()
            raise
        return future

    def _admit(self, future: Pending) -> None:
        self._engine.lock.require_usable()
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the encoder is closed")
            if len(self._held_bytes) >= MAX_REQUESTS:
                raise queue.Full(f"the encoder's queue is full: {MAX_REQUESTS:,} requests wait")
            if sum(self._held_bytes.values()) >= MAX_PIXEL_BYTES:
                limit = MAX_PIXEL_BYTES / 2**30
                raise queue.Full(f"the encoder's queue is full: {limit:g} GiB of pixels wait")
            self._finalizer = self._finalizer or self._finish_on_exit()
            self._held_bytes[future] = 0

    def _hand_over(
        self, future: Pending, take_inputs: Callable[[], list[Any]], prepare: Prepare
    ) -> None:
        try:
            caller = StreamMark(self._engine.device)
            inputs = take_inputs()
            # The cache reads every pixel, which would block the caller's event loop.
            if _are_prepared(inputs) and not self._engine.cache.max_bytes:
                self._enqueue(_Submitted(self._engine, future, caller, inputs), inputs)
            else:
                self._count_bytes(future, inputs)
                threads = self._preparers if len(inputs) <= FEW_ITEMS else self._bulk_preparers
                work = partial(self._prepare, future, inputs, prepare, caller, self._usual_way)
                threads.run(partial(self._when_there_is_room, work))
        except ValueError as error:
            self._resolve(future, without_frames(error))

    def _count_bytes(self, future: Pending, inputs: Sequence[Any]) -> bool:
        """Count the request's bytes against the limit. Returns False if it has been cancelled."""
        nbytes = sum(pixel_bytes(x.prepared if isinstance(x, Miss) else x) for x in inputs)
        with self._changed:
            if is_wanted := future in self._held_bytes:
                self._held_bytes[future] = nbytes
        return is_wanted

    # On a thread that prepares pictures

    def _when_there_is_room(self, work: Callable[[], None]) -> None:
        # A path counts as no bytes until it is decoded, so the limit is enforced here too.
        with self._changed:
            while sum(self._held_bytes.get(each, 0) for each in self._waiting) >= MAX_PIXEL_BYTES:
                self._changed.wait()
        work()

    def _prepare(
        self,
        future: Pending,
        inputs: list[Any],
        prepare: Prepare,
        caller: StreamMark,
        through: Through[Input],
    ) -> None:
        prepared = list[Input]()
        try:
            with closing(prepare(inputs, through)) as remaining:
                while not future.cancelled() and (each := next(remaining, None)):
                    prepared.append(each)
            request, held = _Submitted(self._engine, future, caller, prepared), prepared
            if any(isinstance(each, Hit) for each in prepared):
                again = partial(self._prepare, future, inputs, prepare, caller, directly)
                request.prepare_again, held = again, prepared + inputs
            self._enqueue(request, held)
        except OSError as error:
            unreadable = ValueError(f"item {len(prepared)} cannot be read: {error!s:.400}")
            self._resolver.run(partial(self._resolve_when, [], [(future, unreadable)]))
        except BaseException as error:
            self._resolver.run(partial(self._resolve_when, [], [(future, without_frames(error))]))

    def _enqueue(self, request: _Submitted, held: Sequence[Any]) -> None:
        engine, future = self._engine, request.future
        if self._round_size is None:  # computed here, so that an error in it reaches the caller
            self._round_size = graph_sizes(engine.adapter, engine.config)[-1].capacity
        with self._changed:
            if not self._count_bytes(future, held):
                return
            self._waiting[future] = request
        self._runner.run(partial(self._run_rounds, self._round_size), unless_one_waits=True)

    # On the thread that runs the rounds

    def _run_rounds(self, size: Capacity) -> None:
        while self._waiting:
            self._run_next_round(size)

    def _run_next_round(self, size: Capacity) -> None:
        while len(self._in_flight) >= ROUNDS_IN_FLIGHT:
            with suppress(RuntimeError):  # the resolver thread reports device errors
                self._in_flight.popleft().wait_on_host()
        # The round is chosen under the engine's lock, so requests that came meanwhile can join it.
        with self._engine.lock:
            with self._changed:
                if not (chosen := next_round(self._waiting.values(), size)):
                    return
            outcomes = self._run_or_fail(chosen)
            self._dequeue(future for future, _ in outcomes)
        with self._changed:  # the head goes to the back
            if head := self._waiting.pop(next(iter(chosen)).future, None):
                self._waiting[head.future] = head
        stale = {future for future, outcome in outcomes if isinstance(outcome, WeightsChanged)}
        outcomes = [each for each in outcomes if each[0] not in stale]
        # After the lock is released, so that a caller who has the last result may fork.
        if outcomes:
            self._resolver.run(partial(self._resolve_when, list(self._in_flight)[-1:], outcomes))
        for request in chosen:
            if request.future in stale:
                assert request.prepare_again is not None
                self._bulk_preparers.run(request.prepare_again)

    def _run_or_fail(self, chosen: dict[_Submitted, list[Item]]) -> list[Outcome]:
        has_run = False
        try:
            with self._stream.on(self._engine.device):
                if self._engine.borrows_weights:  # a caller may have changed them on its own stream
                    for request in chosen:
                        request.caller.wait_on_current_stream()
                run_round(self._engine, chosen)
                has_run = True
                outcomes = [_outcome_of(request) for request in chosen if request.is_finished]
                self._in_flight.append(StreamMark(self._engine.device))
                return outcomes
        except BaseException as error:
            if has_run or len(chosen) == 1:
                failure = without_frames(error)
                return [(request.future, failure) for request in chosen]
        # Retry each request alone, so that one's overflow or out-of-memory error fails no other.
        alone = ({request: items} for request, items in chosen.items())
        return [outcome for each in alone for outcome in self._run_or_fail(each)]

    # On the thread that resolves the futures

    def _resolve_when(self, marks: list[StreamMark], outcomes: list[Outcome]) -> None:
        """Wait for the device and then resolve the futures, so results are ready on any stream."""
        try:
            for mark in marks:
                mark.wait_on_host()
        except RuntimeError as error:
            # Each gets a copy without this frame, which holds the other requests' results.
            # Once Dask is imported, a copy has the traceback too.
            outcomes = [(future, copy.copy(error).with_traceback(None)) for future, _ in outcomes]
        for future, outcome in outcomes:
            try:
                self._resolve(future, outcome)
            except BaseException:  # `Future` lets these out of callbacks; later futures would hang
                logger.exception("a callback of a submitted request failed")

    def _resolve(self, future: Pending, outcome: EncoderOutput | BaseException) -> None:
        self._forget(future)  # first, so that the woken caller's next request fits in the queue
        with suppress(InvalidStateError):  # the future has just been cancelled
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    @staticmethod
    def _after_cancel(owner: weakref.ref[Scheduler], future: Pending) -> None:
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

    # Starting and ending the threads

    def _start_empty(self) -> None:
        self._changed = Condition()  # guards the next two lines, and `_is_closed`
        self._held_bytes: dict[Pending, int] = {}  # for every request that is not yet resolved
        self._waiting: dict[Pending, _Submitted] = {}  # the prepared requests, in queue order
        self._in_flight: deque[StreamMark] = deque()
        self._preparers = Workers(PREPARING_THREADS, "prepare")
        self._bulk_preparers = Workers(PREPARING_THREADS, "bulk")
        self._runner, self._resolver = Workers(1, "run"), Workers(1, "resolve")
        pools = self._preparers, self._bulk_preparers, self._runner, self._resolver
        self._finish = partial(_finish, pools, self._held_bytes)
        self._finalizer = None

    def after_fork(self) -> None:
        """The requests stay with the parent, and the child gets threads of its own."""
        self._inherited = vars(self).copy()  # a child must not free its parent's CUDA objects
        if self._finalizer:
            self._finalizer.detach()
        for future in self._held_bytes:
            Future.__init__(future)  # drops the parent's lock, waiters and callbacks
            future.set_exception(RuntimeError("the request stayed with the process that forked"))
        self._start_empty()

    def close(self) -> None:
        """Refuse new requests, and finish the others. Ctrl-C meanwhile cancels them."""
        with self._changed:
            self._is_closed = True
        # A callback cannot wait for the futures that its own thread has yet to resolve.
        self._finish(waits_for_callers=not self._resolver.is_current())

    def _finish_on_exit(self) -> object:
        # `atexit` is too late, since torch drops our operators there, and multiprocessing skips it.
        finalizer = weakref.finalize(self, self._finish)
        try:
            threading._register_atexit(finalizer)  # type: ignore[attr-defined]
        except RuntimeError:  # the main thread has ended, so requests run on their callers' threads
            finalizer()
        return finalizer


def _are_prepared(inputs: Iterable[Any]) -> bool:
    return all(isinstance(each, Prepared) for each in inputs)


def _outcome_of(request: _Submitted) -> Outcome:
    try:
        output = request.take_output()
    except (RuntimeError, MemoryError) as error:  # its hits are stale, or memory ran out
        return request.future, without_frames(error)
    request.caller.record_stream(output.embeddings)  # the deepstack levels share its memory
    return request.future, output


def _finish(
    pools: Sequence[Workers], requests: dict[Pending, int], waits_for_callers: bool = False
) -> None:
    """Finish the requests and end the threads: on `close`, on exit, or once the queue is dropped.

    A thread that is still inside torch when Python exits aborts the process.
    """
    try:
        while waits_for_callers and requests:  # a `submit` may still be reading its items
            time.sleep(0.002)
        for pool in pools:
            pool.stop()
    except BaseException:
        for future in list(requests):
            future.cancel()
        for pool in pools:
            pool.stop()
        raise
