"""Decode in worker processes, so that a decoder that crashes or hangs fails only its one file."""

from __future__ import annotations

import io
import logging
import pickle
import signal
import socket
import time
from contextlib import suppress
from importlib import import_module
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from threading import Event
from typing import BinaryIO, NamedTuple

import torch
from PIL import Image

from ..errors import first_line
from ..media.content_warnings import warn_about
from ..media.formats import NotMediaError, identify
from ..media.images import read_page
from ..media.limits import MAX_PIXELS, check_document_tokens
from ..media.picture_files import is_animation, page_positions
from ..media.prepared import Prepared
from ..media.preprocess import Preprocessor
from ..media.sampling import Sampling
from ..media.videos import read_clip
from ..output import Origin
from ..tower.spec import Grid
from .fork_server import ForkServer, Worker, as_socket
from .names import printable
from .source import InputFile

logger = logging.getLogger(__name__)

SLOW_SECONDS, HUNG_SECONDS = 30, 300  # without progress
SMALL_FILE_BYTES = 1 << 20
SMALL_FILE_TIME_FRACTION = 0.2  # a small file times out after this fraction of HUNG_SECONDS
_POLL_SECONDS = 0.1
_PAGES_TO_ESTIMATE = 16  # a cover or a fold-out may be much larger than the other pages


def decode(
    path: str, file: BinaryIO, preprocessor: Preprocessor, sampling: Sampling, stop: Event
) -> list[Prepared]:
    """Decode and resize one file, in a worker: its video, or each of its pages.

    `file` may be in memory. Each call of `stop.is_set()` counts as progress.
    """
    warn = warn_about(path)
    if identify(file).kind == "video" or is_animation(file):
        return [read_clip(file, preprocessor.resizer("video"), sampling, warn, stop)]
    sizer, positions = preprocessor.image_sizer(), page_positions(file)
    pages, tokens = list[Prepared](), 0
    for number, position in enumerate(positions, 1):
        stop.is_set()
        try:
            pages.append(sizer.image(read_page(file, position, warn, sizer.pixel_range)))
        except ValueError as error:
            raise ValueError(f"page {number}: {error}" if len(positions) > 1 else error) from None
        tokens += sizer.spec.tokens(pages[-1].grid)
        if number >= min(_PAGES_TO_ESTIMATE, len(positions)):
            check_document_tokens(tokens * len(positions) // number, len(positions))
    return pages


def start_fork_server() -> ForkServer:
    # Import before the fork, so that the workers share the module. The job needs it too.
    import_module("transformers.video_processing_utils")
    return ForkServer(_work)


class Decoders:
    """A pool of workers. Any thread may call `decode`, and has a worker to itself for the call."""

    def __init__(self, server: ForkServer, preprocessor: Preprocessor, sampling: Sampling) -> None:
        self._server = server
        self._settings = pickle.dumps((preprocessor, sampling))
        self._idle: list[Worker] = []

    def decode(self, source: InputFile, stop: Event) -> list[Prepared]:
        # An earlier file or a kill can also end a worker, so a crash is retried in a new one.
        for is_retry in (False, True):
            worker, is_new = self._take_worker(is_retry)
            try:
                if is_new:
                    worker.connection.send_bytes(self._settings)
                result = _run_decode(worker.connection, source, stop)
            except (InterruptedError, TimeoutError):
                self._server.kill(worker)
                raise
            except (EOFError, OSError):
                code = self._server.kill(worker)
                continue
            except BaseException:
                self._server.kill(worker)
                raise
            self._idle.append(worker)
            if isinstance(result, ValueError):
                raise result
            return result
        raise ValueError(f"the decoder crashed on this file ({_cause(code)})")

    def _take_worker(self, must_be_new: bool) -> tuple[Worker, bool]:
        if not must_be_new:
            with suppress(IndexError):
                return self._idle.pop(), False
        return self._server.start(), True


class _Decoded(NamedTuple):
    """A `Prepared` without its frames, which follow as raw bytes to avoid two copies."""

    shape: tuple[int, ...]
    grid: Grid
    origin: Origin


def _run_decode(
    connection: Connection, source: InputFile, stop: Event
) -> list[Prepared] | ValueError:
    _send(connection, (source.path, source.content))
    if source.content is None:
        send_handle(connection, source.file.fileno(), None)
    while True:
        match message := _receive(connection, source, stop):
            case logging.LogRecord():
                message.msg = printable(message.msg)
                logging.getLogger(message.name).handle(message)
            case ValueError():
                return message
            case list():
                return [_receive_frames(connection, decoded) for decoded in message]


def _receive_frames(connection: Connection, decoded: _Decoded) -> Prepared:
    frames = torch.empty(decoded.shape, dtype=torch.uint8, device="cpu")
    unfilled = frames.view(-1).numpy().data
    with as_socket(connection) as channel:
        while unfilled:
            if not (count := channel.recv_into(unfilled, 0, socket.MSG_WAITALL)):
                raise EOFError
            unfilled = unfilled[count:]
    return Prepared(frames, decoded.grid, decoded.origin)


def _receive(connection: Connection, source: InputFile, stop: Event) -> object:
    is_small = source.content is not None and len(source.content) <= SMALL_FILE_BYTES
    limit = HUNG_SECONDS * (SMALL_FILE_TIME_FRACTION if is_small else 1)
    # Count polls, not seconds, because the clock keeps running while the job is suspended.
    for polls in range(round(limit / _POLL_SECONDS)):
        if stop.is_set():
            raise InterruptedError("stopped")
        if connection.poll(_POLL_SECONDS):
            return connection.recv()
        if polls == round(SLOW_SECONDS / _POLL_SECONDS):
            text = "%s: the decoder has made no progress for %g s, and is stopped at %g s"
            logger.warning(text, printable(source.path), SLOW_SECONDS, limit)
    raise TimeoutError(f"the decoder hung on this file: no progress for {limit:g} s")


def _send(connection: Connection, message: object) -> None:
    """Send a plain pickle.

    `Connection.send` would put a tensor in shared memory, of which containers have little.
    """
    connection.send_bytes(pickle.dumps(message))


def _cause(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exit status {code}"
    hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
    return f"signal {-code}, {signal.strsignal(-code)}{hint}"


class _Heartbeat(Event):
    """A worker's `stop` event, which is never set: polling it reports progress to the job.

    It also serves as the queue for the worker's log records.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._last_sent = time.monotonic()

    def is_set(self) -> bool:
        if time.monotonic() - self._last_sent > _POLL_SECONDS:
            self.put_nowait(None)
            self._last_sent = time.monotonic()
        return False

    def put_nowait(self, message: object) -> None:
        _send(self._connection, message)


def _work(connection: Connection) -> None:
    torch.set_num_threads(1)  # the job has a worker for each core, and OpenMP's pool is not forked
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # some of Pillow's readers apply its lower limit themselves
    heartbeat = _Heartbeat(connection)
    our_logger = logging.getLogger("mm_encoder_graphs")
    # QueueHandler calls only `put_nowait` on its queue.
    our_logger.handlers = [QueueHandler(heartbeat)]  # type: ignore[arg-type]
    our_logger.propagate = False
    preprocessor, sampling = connection.recv()
    while True:
        _serve_request(connection, preprocessor, sampling, heartbeat)


def _serve_request(
    connection: Connection, preprocessor: Preprocessor, sampling: Sampling, heartbeat: Event
) -> None:
    path, content = connection.recv()
    try:
        with (
            open(recv_handle(connection), "rb") if content is None else io.BytesIO(content) as file
        ):
            items = decode(path, file, preprocessor, sampling, heartbeat)
    except Exception as error:
        # Not every error can be pickled, and the job tells only these two kinds apart.
        error_class = NotMediaError if isinstance(error, NotMediaError) else ValueError
        reason = str(error) if isinstance(error, ValueError | OSError) else first_line(error)
        _send(connection, error_class(reason))
        return
    _send(
        connection, [_Decoded(tuple(each.frames.shape), each.grid, each.origin) for each in items]
    )
    with as_socket(connection) as channel:
        while items:  # each is freed as it is sent, so that a document is not in memory twice
            channel.sendall(items.pop(0).frames.reshape(-1).numpy().data)
