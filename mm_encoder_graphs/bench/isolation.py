"""Measure in a process of its own, so that a crash, a hang or a lost device costs one candidate.

A bad memory access ends a process's use of CUDA for good, and nothing interrupts a kernel that
hangs. So a worker reports each attempt and all results as it goes, and is replaced if it fails.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import torch

from ..errors import SelfCheckError, first_line
from .timing import synchronize

logger = logging.getLogger(__name__)

# For one candidate to compile and run once. On a CPU it runs in Triton's interpreter.
CANDIDATE_SECONDS = {"cuda": 120.0, "cpu": 600.0}


class DeviceLost(Exception):
    """A failure left CUDA unusable in this process. The journal has recorded it."""


class Attempt(NamedTuple):
    who: str
    during: str
    limit: float | None  # in seconds


class Journal:
    """A run's results so far. Code that measures into it must skip what is already there."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.results: dict[str, Any] = {"failures": []}
        self.supervisor: Connection | None = None

    def write(self) -> None:
        """A hook for subclasses to save the results to disk. Runs in the supervising process."""

    def save(self) -> None:
        if self.supervisor is None:
            self.write()
        else:
            self.supervisor.send(self.results)

    def failed(self, fatally: bool = False) -> set[str]:
        """The names that have failed; with `fatally`, only those that cost their process."""
        return {x["who"] for x in self.results["failures"] if x["fatal"] or not fatally}

    def record_failure(self, who: str, during: str, error: str, fatal: bool) -> None:
        failure = {"who": who, "during": during, "error": error, "fatal": fatal}
        self.results["failures"].append(failure)
        self.save()

    @contextmanager
    def attempt(self, who: str, during: str, limit: float | None = None) -> Iterator[None]:
        """Record a failure of the body and go on, or raise DeviceLost if the device is unusable."""
        self._announce(Attempt(who, during, limit))
        try:
            yield
            synchronize(self.device)  # so that an asynchronous error is blamed on this attempt
        except Exception as error:
            is_verdict = isinstance(error, SelfCheckError)
            cause = str(error) if is_verdict else first_line(error)
            logger.error("%s failed in %s: %s", who, during, cause, exc_info=not is_verdict)
            is_lost = not device_works(self.device)
            self.record_failure(who, during, cause, fatal=is_lost)
            if is_lost:
                raise DeviceLost(who) from error
        finally:
            self._announce(None)

    def _announce(self, attempt: Attempt | None) -> None:
        if self.supervisor is not None:
            self.supervisor.send(attempt)


AnyJournal = TypeVar("AnyJournal", bound=Journal)


def device_works(device: torch.device) -> bool:
    # A bad memory access makes every later call fail. A broken capture can leave the default
    # generator believing that it is still being captured, which only a random draw shows.
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


def run_isolated(
    measure: Callable[[AnyJournal], object],
    journal: AnyJournal,
    watch: Callable[[Attempt], object] = lambda attempt: None,
) -> None:
    """Run `measure`, which must be picklable, in one new process after another until it returns."""
    while True:
        if _supervise(measure, journal, watch):
            return
        *earlier, last = journal.results["failures"]
        if last in earlier:
            # `measure` cannot skip that attempt, so a third process would fail there too.
            return


def _supervise(
    measure: Callable[[AnyJournal], object], journal: AnyJournal, watch: Callable[[Attempt], object]
) -> bool:
    """Run `measure` in one worker process, and return whether it finished."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    reports, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(measure, journal, sender))
    worker.start()
    sender.close()
    attempt: Attempt | None = None
    try:
        while reports.poll(attempt.limit if attempt else None):
            message = reports.recv()
            if isinstance(message, bool):
                return message
            if isinstance(message, Exception):
                raise message
            if isinstance(message, dict):
                journal.results = message
                journal.save()
            elif attempt := message:
                watch(attempt)
        assert attempt is not None
        cause = f"it hung: no result within {attempt.limit:g} s"
    except EOFError:
        worker.join(10)
        cause = f"it crashed its process, with exit code {worker.exitcode}"
    finally:
        worker.kill()
        worker.join()
        reports.close()
    if attempt is None:
        raise ChildProcessError(f"the measuring process ended with exit code {worker.exitcode}")
    logger.error("%s failed in %s: %s", attempt.who, attempt.during, cause)
    journal.record_failure(attempt.who, attempt.during, cause, fatal=True)
    return False


def _work(measure: Callable[[Any], object], journal: Journal, supervisor: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to handle
    threading.Thread(target=_exit_with_the_supervisor, daemon=True).start()
    journal.supervisor = supervisor
    try:
        if journal.device.type == "cuda":
            torch.cuda.set_device(journal.device)  # Triton and the recorder use the current one
        measure(journal)
    except DeviceLost:
        supervisor.send(False)
    except Exception as error:
        error.add_note(traceback.format_exc())  # a traceback cannot be pickled
        supervisor.send(error)
    else:
        journal.save()
        supervisor.send(True)


def _exit_with_the_supervisor() -> None:
    """Exit when the supervisor dies, so that a hung worker does not keep the GPU."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
