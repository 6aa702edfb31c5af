"""Measure in a child process, so that a crash, a hang or a lost device costs only its cause.

A bad memory access ends a process's use of CUDA for good, and nothing interrupts a kernel that
hangs. So the child reports each attempt and all results as it goes, and is replaced if it fails.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from tqdm.auto import tqdm

from ..atomic_write import write_json
from ..errors import SelfCheckError, first_line
from .timing import synchronize

logger = logging.getLogger(__name__)
package_logger = logging.getLogger("mm_encoder_graphs")
T = TypeVar("T")

START_METHOD = "spawn"  # CUDA does not survive a fork
# For one candidate to compile and run once. On a CPU it runs in Triton's interpreter.
CANDIDATE_SECONDS = {"cuda": 120.0, "cpu": 600.0}


class DeviceLost(Exception):
    """A failure left CUDA unusable in this process. The journal has recorded it."""


class Attempt(NamedTuple):
    who: str
    during: str
    limit: float | None


@dataclass
class Journal:
    """A run's results and failures so far. A new child starts from them, and skips what is done."""

    device: torch.device
    results: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None  # where the results are saved as they come
    limit: float | None = None  # the seconds after which an attempt counts as hung
    supervisor: Connection | None = None  # set in the child

    @property
    def failures(self) -> list[dict[str, Any]]:
        return self.results.setdefault("failures", [])

    def save(self) -> None:
        if self.supervisor is not None:
            self.supervisor.send(self.results)
        elif self.path is not None:
            write_json(self.path, self.results)

    def record_failure(self, who: str, during: str, error: str, fatal: bool) -> None:
        self.failures.append({"who": who, "during": during, "error": error, "fatal": fatal})
        self.save()

    def attempt(self, who: str, during: str, action: Callable[[], T]) -> T | None:
        """Return the action's result, or record its failure and return None.

        An attempt that has failed is not repeated, and whoever cost a process gets no other.
        """
        if any(x["who"] == who and (x["fatal"] or x["during"] == during) for x in self.failures):
            return None
        self._announce(Attempt(who, during, self.limit))
        try:
            result = action()
            synchronize(self.device)  # so that an asynchronous error is blamed on this attempt
            return result
        except Exception as error:
            is_verdict = isinstance(error, SelfCheckError)
            cause = str(error) if is_verdict else first_line(error)
            logger.error("%s failed in %s: %s", who, during, cause, exc_info=not is_verdict)
            is_lost = not device_works(self.device)
            self.record_failure(who, during, cause, fatal=is_lost)
            if is_lost:
                raise DeviceLost(who) from error
            return None
        finally:
            self._announce(None)

    def attempt_each(
        self, actions: Mapping[str, Callable[[], T]], during: str, prefix: str = ""
    ) -> dict[str, T]:
        """The results of the actions that succeed. A failure is blamed on `prefix` and the name."""
        results = {name: self.attempt(prefix + name, during, run) for name, run in actions.items()}
        return {name: result for name, result in results.items() if result is not None}

    def _announce(self, attempt: Attempt | None) -> None:
        if self.supervisor is not None:
            self.supervisor.send(attempt)


def device_works(device: torch.device) -> bool:
    # A bad memory access makes every later call fail. A broken capture can leave the default
    # generator believing that it is still being captured, which only a random draw shows.
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


Measure = Callable[[Journal], object]


def run_isolated(measure: Measure, journal: Journal) -> None:
    """Run `measure`, which must be picklable, in one child after another until it returns."""
    while not _supervise(measure, journal):
        logger.info("going on in a new process, without %s", journal.failures[-1]["who"])


def _supervise(measure: Measure, journal: Journal) -> bool:
    """Run `measure` in one child, and return whether it finished."""
    context: Any = multiprocessing.get_context(START_METHOD)
    messages, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(measure, journal, sender, package_logger.level))
    child.start()
    sender.close()
    attempt: Attempt | None = None
    try:
        while messages.poll(attempt.limit if attempt else None):
            match messages.recv():
                case bool(has_finished):
                    return has_finished
                case Exception() as error:
                    raise error
                case dict(results):
                    journal.results = results
                    journal.save()
                case announced:
                    attempt = announced
        assert attempt is not None
        cause = f"it hung: no result within {attempt.limit:g} s"
    except EOFError:
        child.join(10)
        cause = f"it crashed its process, with exit code {child.exitcode}"
    finally:
        child.kill()
        child.join()
        messages.close()
    if attempt is None:
        raise ChildProcessError(f"the measuring process ended with exit code {child.exitcode}")
    logger.error("%s failed in %s: %s", attempt.who, attempt.during, cause)
    journal.record_failure(attempt.who, attempt.during, cause, fatal=True)
    return False


def _work(measure: Measure, journal: Journal, supervisor: Connection, log_level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to handle
    threading.Thread(target=_exit_with_the_supervisor, daemon=True).start()
    package_logger.handlers = [logging.StreamHandler()]
    package_logger.setLevel(log_level)
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed child would leak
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
    """Exit when the supervisor dies, so that a hung child does not keep the GPU."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
