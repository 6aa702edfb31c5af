"""A copy of this process as it was before the model was loaded, which forks workers on request.

The job itself cannot fork safely once it has a CUDA context and busy threads. multiprocessing's
own fork server is a new interpreter, which takes seconds and hundreds of MiB to import torch.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle, send_handle
from threading import Lock
from typing import Any, NamedTuple

_FORK = multiprocessing.get_context("fork")
_KILL_SECONDS = 5  # a process blocked on an unresponsive disk survives even SIGKILL


class Worker(NamedTuple):
    pid: int
    connection: Connection


class ForkServer:
    """Forks workers that run `work(connection)`. None outlives the job, even if it is killed."""

    def __init__(self, work: Callable[[Connection], None]) -> None:
        self._control, child_end = _FORK.Pipe()
        self._lock = Lock()
        self._process = _FORK.Process(target=_serve, args=(child_end, self._control, work))
        # Until the child calls `gc.freeze`, a collection there could free an inherited CUDA tensor.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with child_end:
                self._process.start()
        finally:
            if was_collecting:
                gc.enable()

    def start(self) -> Worker:
        job_end, child_end = _FORK.Pipe()
        with child_end:
            return Worker(self._request(None, child_end), job_end)

    def kill(self, worker: Worker) -> int | None:
        """Kill the worker, and return its exit code or minus the signal's number.

        For a worker that was already dead, this is the code with which it died.
        """
        with worker.connection:
            return self._request(worker.pid)

    def close(self) -> None:
        # Unlike `close`, `shutdown` reaches the server even if a fork has inherited the descriptor.
        with self._control, as_socket(self._control) as channel, suppress(OSError):
            channel.shutdown(socket.SHUT_RDWR)
        self._process.join()

    def _request(self, pid: int | None, connection: Connection | None = None) -> Any:
        try:
            with self._lock:
                self._control.send(pid)
                if connection is not None:
                    send_handle(self._control, connection.fileno(), None)
                return self._control.recv()
        except (EOFError, OSError):
            raise ChildProcessError(
                "the process that starts decoders has ended, perhaps for lack of memory; "
                "the same command finishes the rest"
            ) from None


def as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # overrides `socket.setdefaulttimeout`
    return channel


def _serve(control: Connection, job_end: Connection, work: Callable[[Connection], None]) -> None:
    def run(connection: Connection) -> None:
        control.close()
        with suppress(EOFError, ConnectionError):
            work(connection)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the job handles Ctrl-C
    gc.freeze()  # a collection would write to every page that is shared with the job
    gc.enable()
    job_end.close()
    workers: dict[int | None, BaseProcess] = {}
    try:
        while True:
            if (pid := control.recv()) is None:
                with Connection(recv_handle(control)) as connection:
                    process: BaseProcess = _FORK.Process(target=run, args=(connection,))
                    process.start()
                workers[process.pid] = process
                control.send(process.pid)
            else:
                process = workers.pop(pid)
                process.kill()
                process.join(_KILL_SECONDS)
                control.send(process.exitcode)
    except (EOFError, ConnectionError):
        pass  # the job has ended
    finally:
        for process in workers.values():
            process.kill()
