"""Work ahead on threads, in order, within a bound on items and on bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import islice
from threading import Condition, Event
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

ITEMS_AHEAD = 256
BYTES_AHEAD = 512 << 20


def prefetch(
    work: Callable[[T, Event], R],
    items: Iterable[T],
    size_of: Callable[[R], int],
    threads: int,
) -> Generator[R, None, None]:
    """Yield `work(item, stop)` for each item. Closing the generator sets `stop`.

    A result's size is known only once it is made, so each thread can pass the bound by one.
    """
    room, stop = Condition(), Event()
    held_bytes = awaited = 0

    def run(index: int, item: T) -> R:
        nonlocal held_bytes
        with room:
            # The awaited item always runs: nothing that is held can be handed on before it.
            room.wait_for(lambda: held_bytes < BYTES_AHEAD or index == awaited or stop.is_set())
        if stop.is_set():
            raise CancelledError
        result = work(item, stop)
        with room:
            held_bytes += size_of(result)
        return result

    numbered, ahead = enumerate(items), deque[Future[R]]()
    pool = ThreadPoolExecutor(threads, "decode")
    try:
        while True:
            more = islice(numbered, ITEMS_AHEAD - len(ahead))
            ahead.extend(pool.submit(run, index, item) for index, item in more)
            if not ahead:
                return
            result = ahead.popleft().result()
            with room:
                held_bytes, awaited = held_bytes - size_of(result), awaited + 1
                room.notify_all()
            yield result
    finally:
        with room:
            stop.set()
            room.notify_all()
        pool.shutdown(cancel_futures=True)
