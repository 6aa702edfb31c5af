"""Run one call's decoding and resizing on several threads, in order and in bounded memory.

The threads belong to the call, and each ends as soon as it finds no job. So there is no pool for a
fork to break, and none that Ctrl-C could leave waiting.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from .limits import MAX_PIXELS

T = TypeVar("T")
Job = Callable[[], T]

MAX_THREADS = 16  # more would mostly wait for Python's own lock
JOBS_PER_THREAD = 2  # one waits while one runs, so a slow picture does not idle the other threads

# Unlike `torch.set_num_threads`, this affects only the thread that calls it.
_set_openmp_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)
_worker = threading.local()


def thread_count() -> int:
    """torch's setting, which is 1 in a DataLoader's worker. In a job, it is that job's share."""
    return min(torch.get_num_threads(), MAX_THREADS)


class Done(Generic[T]):
    """The job for work that the calling thread has done itself."""

    def __init__(self, result: T) -> None:
        super().__init__()
        self.result = result

    def __call__(self) -> T:
        return self.result


def in_parallel(
    jobs: Iterable[Job[T]],
    threads: int,
    jobs_per_thread: int = JOBS_PER_THREAD,
    stop: threading.Event | None = None,
) -> Generator[T, None, None]:
    """Yield the jobs' results, and raise the first error, as a plain loop would.

    `jobs` is read on the calling thread, ahead of the results. No job is running once the generator
    has ended or is closed; `stop` is set first, for long jobs to see.
    """
    if threads < 2:
        yield from (job() for job in jobs)
        return
    pool, begun = _Pool(threads), deque[SimpleQueue[Any]]()
    try:
        for job in _errors_as_jobs(jobs):
            begun.append(pool.begin(job))
            del job  # it may hold a picture at full size
            if len(begun) >= threads * jobs_per_thread:
                yield _result_of(begun.popleft())
        while begun:
            yield _result_of(begun.popleft())
    finally:
        begun.clear()  # a traceback would keep these results alive
        if stop is not None:
            stop.set()
        pool.close()


def reserve_pixels(count: int) -> None:
    """In a job, wait until the call has room to decode a picture of this size.

    All its jobs together hold no more than the largest picture that is allowed. The room is given
    back when the job ends, or reserves again.
    """
    if pool := getattr(_worker, "pool", None):
        pool.reserve(count)


class _Pool:
    def __init__(self, threads: int) -> None:
        self._limit, self._share = threads, max(1, thread_count() // threads)
        self._lock = threading.Lock()  # guards the next two lines
        self._jobs: deque[tuple[Job[Any], SimpleQueue[Any]]] = deque()
        self._running = 0
        self._threads: list[threading.Thread] = []
        self._room = threading.Condition()  # only the pool's threads take it, and Ctrl-C hits none
        self._reserved: dict[int, int] = {}  # pixels, by thread

    def begin(self, job: Job[Any]) -> SimpleQueue[Any]:
        """Returns where the job's result and error will be put."""
        outcome: SimpleQueue[Any] = SimpleQueue()
        if isinstance(job, Done):
            outcome.put((job.result, None))
            return outcome
        with self._lock:
            self._jobs.append((job, outcome))
            if self._running == self._limit:
                return outcome
            self._running += 1
        thread = threading.Thread(target=self._work, name="mm_encoder_graphs-decode")
        try:
            thread.start()
        except RuntimeError as error:  # the system has no more threads, or Python is exiting
            if error.__context__ and not isinstance(error.__context__, Exception):
                raise error.__context__ from None  # `start` can turn Ctrl-C into this error
            while self._run_next(Exception):
                pass
        else:
            self._threads = [thread, *filter(threading.Thread.is_alive, self._threads)]
        return outcome

    def _work(self) -> None:
        torch.get_num_threads()  # torch sets a new thread's count on first use, so that goes first
        if _set_openmp_threads:
            _set_openmp_threads(self._share)
        _worker.pool = self
        while self._run_next(BaseException):
            self.reserve(0)

    def _run_next(self, caught: type[BaseException]) -> bool:
        with self._lock:
            if not self._jobs:
                self._running -= 1
                return False
            job, outcome = self._jobs.popleft()
        try:
            outcome.put((job(), None))
        except caught as error:
            outcome.put((None, error))
            # The traceback holds this frame. A cycle would keep a decoder alive, and a forked child
            # that collected it would wait for ever for its threads.
            del outcome
        return True

    def reserve(self, pixels: int) -> None:
        with self._room:
            if self._reserved.pop(threading.get_ident(), 0):
                self._room.notify_all()
            if pixels:
                free = max(0, MAX_PIXELS - pixels)
                self._room.wait_for(lambda: sum(self._reserved.values()) <= free)
                self._reserved[threading.get_ident()] = pixels

    def close(self) -> None:
        with self._lock:
            self._jobs.clear()
        for thread in self._threads:
            thread.join()


def _errors_as_jobs(jobs: Iterable[Job[T]]) -> Iterator[Job[T]]:
    """An error in making a job must not overtake an earlier job's."""
    try:
        yield from jobs
    except Exception as error:
        errors = [error]

        def fail() -> T:
            raise errors.pop()

        yield fail


def _result_of(outcome: SimpleQueue[Any]) -> Any:
    result, error = outcome.get()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # its traceback holds this frame, and a cycle would keep pictures alive
