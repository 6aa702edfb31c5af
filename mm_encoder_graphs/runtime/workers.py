"""A pool of threads that Ctrl-C cannot break.

An interrupt inside `ThreadPoolExecutor.submit` can leave one of its locks held, or a thread that
nothing ends. Here a job is handed over in one C call, and the threads are daemons.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue


class Workers:
    """The threads start with the first job. The owner must call `stop`, at the latest on exit."""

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
