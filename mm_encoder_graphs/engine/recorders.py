"""What a recorder does, and the one that makes real CUDA graphs."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol
from weakref import WeakValueDictionary

import torch

Replay = Callable[[], None]

# Graphs whose capture was invalidated are kept alive: torch 2.11's host allocator points at them.
_INVALIDATED_GRAPHS: list[torch.cuda.CUDAGraph] = []

# torch cycles through this many streams of each priority, so a new stream may already be in use.
_POOLED_STREAMS = 32
_RARE_PRIORITY = -2  # applications ask for 0 or -1, and NCCL for 0 or the highest
_STREAM_OWNERS: WeakValueDictionary[torch.cuda.Stream, object] = WeakValueDictionary()


class Recorder(Protocol):
    name: str

    def record(self, run: Callable[[], None]) -> Replay:
        """Freeze what `run` does to existing tensors, and return the function that replays it.

        The contents of those tensors are unspecified until the first replay.
        """
        ...

    def release(self) -> None:
        """Free every recording. None may be replayed afterwards."""
        ...


class CudaRecorder:
    """All graphs share one pool, so they may replay in any order but never at the same time."""

    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._stream = _unshared_stream(device, self)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, run: Callable[[], None]) -> Replay:
        # Nothing may compile inside a capture, so run once first, but not on the capture's stream.
        # That stream's cuBLAS workspace is then made in our pool, where it survives
        # torch.compile's habit of freeing every workspace in the process.
        run()
        torch.cuda.current_stream().synchronize()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`: it empties the allocator's caches for every graph, and leaves
        # the wrong stream current when a capture fails.
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            # In the default mode, another thread's use of CUDA would invalidate the capture.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                run()
            except BaseException:
                # torch's errors and warnings about the unfinished graph would hide the cause.
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                    self._end_capture(graph)
                raise
            self._end_capture(graph)
        return graph.replay

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        self._graphs.append(graph)  # even an invalidated graph holds the pool until it is reset
        try:
            graph.capture_end()
        except RuntimeError:
            _INVALIDATED_GRAPHS.append(graph)
            self._leave_capture_state()
            raise

    def _leave_capture_state(self) -> None:
        """Reset torch 2.11's allocator and generator after an invalidated capture.

        Both still count it as running, so every random draw raises until one capture succeeds.
        """
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()

    def release(self) -> None:
        # All graphs go together: destroying one can free a cuBLAS workspace that the others use.
        for graph in self._graphs:
            graph.reset()
        self._graphs.clear()
        if _STREAM_OWNERS.get(self._stream) is self:
            del _STREAM_OWNERS[self._stream]


def _unshared_stream(device: torch.device, owner: object) -> torch.cuda.Stream:
    """Return a stream that no other recorder owns, at a priority that other code rarely uses.

    Another thread's work on a capturing stream would be recorded, not run. Two recorders on one
    stream would also share a cuBLAS workspace, which the first to be released would free.
    """
    for _ in range(_POOLED_STREAMS):
        stream = torch.cuda.Stream(device, priority=_RARE_PRIORITY)
        if _STREAM_OWNERS.setdefault(stream, owner) is owner:
            return stream
    raise RuntimeError(f"{_POOLED_STREAMS} sets of graphs are open on {device}; close an encoder")


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting an unreferenced CUDA graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
