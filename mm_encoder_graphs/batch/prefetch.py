"""Prefetch results on threads, in order, within a bound on items and on bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import islice
from threading import Condition, Event
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_PREFETCH_ITEMS = 256
MAX_PREFETCH_BYTES = 512 << 20


def prefetch(
    work: Callable[[T, Event], R],
    items: Iterable[T],
    size_of: Callable[[R], int],
    threads: int,
) -> Generator[R, None, None]:
    """Yield `work(item, stop)` for each item. Closing the generator sets `stop`.

    A result's size is known only once it is made, so each thread can exceed
    `MAX_PREFETCH_BYTES` by one result.
    """
    changed = Condition()
    stop = Event()
    held_bytes = awaited = 0

    def run(index: int, item: T) -> R:
        nonlocal held_bytes
        with changed:
            # The item that the consumer awaits always runs, since no held result can be yielded
            # before it.
            changed.wait_for(
                lambda: held_bytes < MAX_PREFETCH_BYTES or index == awaited or stop.is_set()
            )
        if stop.is_set():
            raise CancelledError
        result = work(item, stop)
        with changed:
            held_bytes += size_of(result)
        return result

    numbered = enumerate(items)
    futures = deque[Future[R]]()
    pool = ThreadPoolExecutor(threads, "decode")
    try:
        while True:
            more = islice(numbered, MAX_PREFETCH_ITEMS - len(futures))
            futures.extend(pool.submit(run, index, item) for index, item in more)
            if not futures:
                return
            result = futures.popleft().result()
            with changed:
                held_bytes = held_bytes - size_of(result)
                awaited = awaited + 1
                changed.notify_all()
            yield result
    finally:
        with changed:
            stop.set()
            changed.notify_all()
        pool.shutdown(cancel_futures=True)
