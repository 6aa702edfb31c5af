"""The recorder that makes real CUDA graphs."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from .recorder import Run

# torch 2.11's host allocator goes on pointing at a graph whose capture was voided.
_VOIDED: list[torch.cuda.CUDAGraph] = []


class CudaRecorder:
    """All graphs share one pool, so they may replay in any order but never at the same time."""

    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, run: Run) -> Run:
        # Nothing may compile inside a capture, so run once first, but not on the capture's stream.
        # That stream's cuBLAS workspace is then made in our pool, where it survives
        # torch.compile's habit of freeing every workspace in the process.
        run()
        torch.cuda.current_stream().synchronize()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`: it empties the allocator's caches for every graph, and leaves
        # the wrong stream current when a capture fails.
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            # In the default mode, any other thread that used CUDA would void the capture.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                run()
            except BaseException:
                # What torch says of the unfinished graph would only hide the cause.
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                    self._end_capture(graph)
                raise
            self._end_capture(graph)
        return graph.replay

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _VOIDED.append(graph)
            self._leave_capture_state()
            raise
        self._graphs.append(graph)

    def _leave_capture_state(self) -> None:
        """After a voided capture, torch 2.11's allocator and generator think that it goes on.

        Every later random number in the process would raise. One good capture resets that.
        """
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()

    def release(self) -> None:
        # Together: destroying one graph can free a cuBLAS workspace that the others point at.
        for graph in self._graphs:
            graph.reset()
        self._graphs.clear()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying someone's forgotten graph in the middle of a capture would void it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
