"""A re-entrant lock that its last holder cannot take straight back from a waiting thread."""

import threading


class FairLock:
    """With a plain RLock, the thread that runs submitted requests would starve direct calls."""

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.RLock(), threading.Lock()
        self._this_thread = threading.local()

    def __enter__(self) -> None:
        if depth := getattr(self._this_thread, "depth", 0):
            self._lock.acquire()
        else:
            with self._turnstile:  # the thread that holds this while it waits gets the lock next
                self._lock.acquire()
        self._this_thread.depth = depth + 1

    def __exit__(self, *exception: object) -> None:
        self._this_thread.depth -= 1
        self._lock.release()
