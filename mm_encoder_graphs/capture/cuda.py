"""The recorder that makes real CUDA graphs."""

import contextlib

import torch

from .recorder import Run


class CudaRecorder:
    """All graphs share one pool, so they may replay in any order but never at the same time."""

    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, run: Run) -> Run:
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._graphs.append(graph)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                # Compiling a kernel, or making this stream's cuBLAS workspace, must happen first.
                run()
                self._stream.synchronize()
                self._capture(graph, run)
        finally:
            caller.wait_stream(self._stream)
        return graph.replay

    def _capture(self, graph: torch.cuda.CUDAGraph, run: Run) -> None:
        # Not `torch.cuda.graph`: it empties the allocator's caches for every graph, and leaves
        # the wrong stream current when a capture fails. In the default error mode, any other
        # thread that used CUDA would void the capture.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            run()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would only hide the cause
                graph.capture_end()
            raise
        graph.capture_end()

    def release(self) -> None:
        # Together: destroying one graph can free a cuBLAS workspace that the others point at.
        self._stream.synchronize()
        for graph in self._graphs:
            graph.reset()
        self._graphs.clear()
