"""Decode in worker processes, so that a decoder that crashes or hangs fails only its one file.

Workers come from multiprocessing's fork server: the job has a CUDA context and busy threads, and
so cannot fork safely itself.
"""

from __future__ import annotations

import fcntl
import gc
import io
import logging
import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from threading import Event, Lock
from typing import Any, BinaryIO

import torch
from PIL import Image

from ..errors import JobError, first_line, reason_of
from ..media.formats import NotMediaError
from ..media.limits import MAX_PIXELS
from ..media.prepared import Prepared
from ..media.preprocess import Preprocessor
from ..media.sampling import Sampling
from ..media.whole_files import decode
from ..tower.spec import TowerSpec
from .names import printable

logger = logging.getLogger(__name__)

SLOW_SECONDS, HUNG_SECONDS = 30, 300  # without progress
SMALL_FILE_BYTES, SMALL_FILE_HUNG_SECONDS = 1 << 20, 60
_POLL_SECONDS = 0.1
_KILL_SECONDS = 5  # a process blocked on an unresponsive disk survives even SIGKILL

_CONTEXT = multiprocessing.get_context("forkserver")
# Starting one process reads the exit codes of the others, and each code can be read only once.
_processes_lock = Lock()

Decode = Callable[[str, BinaryIO, Event], Iterator[Prepared]]


class Decoders:
    """A pool of workers. Any thread may call `decode`, and has a worker to itself for the call."""

    def __init__(self, preprocessor: Preprocessor, sampling: Sampling, spec: TowerSpec) -> None:
        self._pickled_decode = pickle.dumps(partial(decode, preprocessor, spec, sampling))
        self._idle: list[_Worker] = []

    def decode(self, name: str, content: bytes | BinaryIO, stop: Event) -> list[Prepared]:
        """Decode bytes or an open file on disk. `name` is for messages."""
        # An earlier file or a kill can also end a worker, so a crash is retried in a new one.
        for is_retry in (False, True):
            worker = self._take_worker(must_be_new=is_retry)
            try:
                return list(worker.decode(name, content, stop))
            except (EOFError, ConnectionError):
                pass
            finally:
                if worker.is_busy:
                    exit_code = worker.kill()
                else:
                    self._idle.append(worker)
        raise ValueError(f"the decoder crashed on this file ({_cause(exit_code)})")

    def _take_worker(self, must_be_new: bool) -> _Worker:
        if not must_be_new:
            with suppress(IndexError):
                return self._idle.pop()
        try:
            return _Worker(self._pickled_decode)
        except (EOFError, OSError) as error:
            raise JobError(
                f"a decoder's process cannot start ({first_line(error)}), perhaps for lack of "
                "memory; the same command finishes the rest"
            ) from None

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()


class _Worker:
    """The job's end of a worker. Any message from it counts as progress."""

    def __init__(self, pickled_decode: bytes) -> None:
        self.is_busy = False
        self._connection, workers_end = _CONTEXT.Pipe()
        arguments = workers_end, pickled_decode, logger.getEffectiveLevel()
        self._process = _CONTEXT.Process(target=_work, args=arguments, daemon=True)
        with workers_end, _processes_lock:
            self._process.start()
        self._connection.recv()  # so that a worker that cannot start does not pass for a crash

    def decode(self, name: str, content: bytes | BinaryIO, stop: Event) -> Iterator[Prepared]:
        self.is_busy = True
        self._connection.send((name, content if isinstance(content, bytes) else None))
        if not isinstance(content, bytes):
            send_handle(self._connection, content.fileno(), None)
        is_small = isinstance(content, bytes) and len(content) <= SMALL_FILE_BYTES
        limit = SMALL_FILE_HUNG_SECONDS if is_small else HUNG_SECONDS
        while self.is_busy:
            match message := self._receive(name, limit, stop):
                case (shape, grid, origin):  # the frames follow as raw bytes, to avoid two copies
                    yield Prepared(self._receive_frames(shape), grid, origin)
                case logging.LogRecord():
                    message.msg = printable(message.msg)
                    logging.getLogger(message.name).handle(message)
                case ValueError():
                    self.is_busy = False
                    raise message
                case "ready":
                    self.is_busy = False

    def _receive(self, name: str, limit: float, stop: Event) -> Any:
        # Count polls, not seconds, because the clock keeps running while the job is suspended.
        for polls in range(round(limit / _POLL_SECONDS)):
            if stop.is_set():
                raise InterruptedError("stopped")
            if self._connection.poll(_POLL_SECONDS):
                return self._connection.recv()
            if polls == round(SLOW_SECONDS / _POLL_SECONDS):
                text = "%s: the decoder has made no progress for %g s, and is stopped at %g s"
                logger.warning(text, printable(name), SLOW_SECONDS, limit)
        raise TimeoutError(f"the decoder hung on this file: no progress for {limit:g} s")

    def _receive_frames(self, shape: tuple[int, ...]) -> torch.Tensor:
        frames = torch.empty(shape, dtype=torch.uint8, device="cpu")
        unfilled = frames.view(-1).numpy().data
        while unfilled:
            if not (count := os.readv(self._connection.fileno(), [unfilled])):
                raise EOFError
            unfilled = unfilled[count:]
        return frames

    def kill(self) -> int | None:
        """Return the exit code, or minus the signal's number. A dead worker keeps its own."""
        with self._connection, _processes_lock:
            self._process.kill()
            self._process.join(_KILL_SECONDS)
            return self._process.exitcode


def _cause(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exit status {exit_code}"
    hint = ", as when memory runs out" if exit_code == -signal.SIGKILL else ""
    return f"signal {-exit_code}, {signal.strsignal(-exit_code)}{hint}"


# In a worker


class _Heartbeat(Event):
    """A decoder's `stop` event, which is never set: polling it reports progress to the job."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._last_sent = connection, time.monotonic()

    def is_set(self) -> bool:
        if time.monotonic() - self._last_sent > _POLL_SECONDS:
            self._connection.send("working")
            self._last_sent = time.monotonic()
        return False


class _LogToJob(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.send(record)  # type: ignore[attr-defined]


def _work(connection: Connection, pickled_decode: bytes, log_level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the job handles Ctrl-C
    _end_with_job()
    # Before the unpickling, whose imports start a collection. That would take 0.3 s, and copy every
    # page that is shared with the fork server.
    gc.freeze()
    decode = pickle.loads(pickled_decode)
    torch.set_num_threads(1)  # the job has a worker for each core
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # some of Pillow's readers apply its lower limit themselves
    our_logger = logging.getLogger("mm_encoder_graphs")
    our_logger.addHandler(_LogToJob(connection))  # type: ignore[arg-type]
    our_logger.setLevel(log_level)
    our_logger.propagate = False
    with suppress(EOFError, ConnectionError):  # the job has ended
        connection.send("ready")
        while True:
            connection.send(_decode_next(connection, decode))


def _end_with_job() -> None:
    """Have the kernel send SIGIO when the job ends. That kills even a worker that hangs in C."""
    job = multiprocessing.parent_process()
    assert job is not None
    fcntl.fcntl(job.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(job.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _decode_next(connection: Connection, decode: Decode) -> ValueError | str:
    name, content = connection.recv()
    with open(recv_handle(connection), "rb") if content is None else io.BytesIO(content) as file:
        try:
            for item in decode(name, file, _Heartbeat(connection)):
                # `send` would put a tensor in shared memory, of which containers have little.
                connection.send_bytes(pickle.dumps((item.frames.shape, item.grid, item.origin)))
                with open(connection.fileno(), "wb", closefd=False) as stream:
                    stream.write(item.frames.reshape(-1).numpy().data)
        except Exception as error:
            # Not every error can be pickled, and the job tells only these two kinds apart.
            return (NotMediaError if isinstance(error, NotMediaError) else ValueError)(
                reason_of(error)
            )
    return "ready"
