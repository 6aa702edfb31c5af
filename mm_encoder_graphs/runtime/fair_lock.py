"""Locks that neither Ctrl-C nor a fork leaves held.

Python raises KeyboardInterrupt at the start of a Python function, after a call, or in a loop. So a
`with` block is sure to release its lock only if `__exit__` is the C lock's own.
"""

import ctypes
import os
import threading
import weakref
from functools import partial
from operator import attrgetter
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


def _after_fork() -> None:
    for each in told_of_forks:
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    # GNU OpenMP would wait for ever in the child, for the threads of the forking thread's pool. So
    # that pool is ended first (1 is omp_pause_soft), and each process starts one when it needs it.
    if _pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(_pause, 1))
