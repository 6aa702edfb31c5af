"""Locks and threads that neither Ctrl-C nor a fork can break.

Python raises KeyboardInterrupt at the start of a Python function, after a call, or in a loop. So a
`with` block is sure to release its lock only if `__exit__` is the C lock's own.
"""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

import torch

# Each member's `after_fork` runs in a forked child, which has no thread but the one that forked.
told_of_forks: weakref.WeakSet[Any] = weakref.WeakSet()


class Condition(threading.Condition):
    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class FairLock:
    """A re-entrant lock that its last holder cannot take straight back from a waiting thread.

    With a plain RLock, the thread that runs submitted requests would starve direct calls.
    """

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._turnstile = threading.Lock()
        self._lost_its_holder = False
        told_of_forks.add(self)

    def __enter__(self) -> None:
        self.require_usable()
        is_nested = self._lock._is_owned()
        try:
            if is_nested:
                self._lock.acquire()
            else:
                with self._turnstile:  # the thread that holds this while it waits is next
                    self._lock.acquire()
        except BaseException:
            if self._lock._is_owned():
                self._lock.release()
            raise

    __exit__: Any = property(attrgetter("_lock.__exit__"))

    def require_usable(self) -> None:
        if self._lost_its_holder:
            raise RuntimeError(
                "this process was forked while another thread was using the encoder, so its copy "
                "may be half written; fork while the encoder is idle, or use the spawn start method"
            )

    def after_fork(self) -> None:
        self._turnstile = threading.Lock()
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lost_its_holder = True


class Workers:
    """A pool of threads, which start with the first job. Call `stop`, at the latest on exit.

    An interrupt inside `ThreadPoolExecutor.submit` can leave one of its locks held, or a thread
    that nothing ends. Here a job is handed over in one C call, and the threads are daemons.
    """

    def __init__(self, count: int, name: str) -> None:
        self._count, self._name = count, f"mm_encoder_graphs-{name}"
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()  # guards the next two lines
        self._threads: dict[threading.Thread, bool] = {}  # true until it has run its last job
        self._is_stopped = False

    def run(self, job: Callable[[], None], unless_one_waits: bool = False) -> None:
        """Run the job, which must not raise, on a thread; or at once if there can be none."""
        with self._lock:
            try:
                while len(self._threads) < self._count and not self._is_stopped:
                    thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                    thread.start()
                    self._threads[thread] = True
            except RuntimeError as error:  # the system has no more threads
                if error.__context__ and not isinstance(error.__context__, Exception):
                    raise error.__context__ from None  # `start` can turn Ctrl-C into this error
            if self._threads and not self._is_stopped:
                if self._jobs.empty() or not unless_one_waits:
                    self._jobs.put(job)
                return
        job()

    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def stop(self) -> None:
        """End the threads once the jobs are done, and wait for that unless called from one."""
        with self._lock:
            self._is_stopped = True
            self._jobs.put(None)
        if not self.is_current():
            # Ctrl-C in a long `join` would mark the thread as ended while it runs.
            while any(self._threads.values()):
                time.sleep(0.002)
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        with self._lock:
            if (thread := threading.current_thread()) not in self._threads:
                return  # its start was interrupted, so another thread takes its place
        try:
            while job := self._jobs.get():
                job()
                del job  # so that an idle thread keeps no request alive
            self._jobs.put(None)
        finally:
            self._threads[thread] = False


def _after_fork() -> None:
    for each in told_of_forks:
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    # GNU OpenMP would wait for ever in the child, for the threads of the forking thread's pool. So
    # that pool is ended first (1 is omp_pause_soft), and each process starts one when it needs it.
    if _pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(_pause, 1))
