"""Host-to-device copies, and the order of work across CUDA streams. On a CPU these are trivial."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# The host may run this far ahead of the GPU. Without a bound, a long video would be copied whole.
UPLOAD_AHEAD_BYTES = 256 << 20


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Run the device work issued inside after that of every earlier `in_order` block."""
        yield

    def upload(self, tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Bring tensors to the device. Floats may arrive already converted to `dtype`."""
        return [tensor.to(self.device) for tensor in tensors]

    def layout_array(self, size: int) -> Tensor:
        """Host memory for a layout, from which a non-blocking copy is safe."""
        return torch.empty(size, dtype=torch.int32, device="cpu")

    def wait(self) -> None:
        """Return once the device has finished the work of every `in_order` block."""


class CudaTransfer(Transfer):
    """Uploads through pinned memory, taken from torch's host allocator for each copy.

    That allocator guards each block with an event, and hands it out again only once its copy has
    finished. A caller's own pinned tensor is copied too: the caller may rewrite it at any time.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._copy_stream = torch.cuda.Stream(device)
        self._last_use = torch.cuda.Event()
        self._pending: deque[tuple[torch.cuda.Event, int]] = deque()

    @contextmanager
    def in_order(self) -> Iterator[None]:
        # The lock orders only the host. This event orders the streams that share the buffers.
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self._last_use)
            try:
                yield
            finally:
                self._last_use.record(stream)

    def upload(self, tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        if any(tensor.device.type != "cpu" for tensor in tensors):
            return super().upload(tensors, dtype)
        self._throttle_uploads()
        pinned = [_pinned_copy(tensor, dtype) for tensor in tensors]
        # On a stream of their own, these copies overlap the replay before them.
        stream = torch.cuda.current_stream()
        with torch.cuda.stream(self._copy_stream):
            uploaded = [tensor.to(self.device, non_blocking=True) for tensor in pinned]
        stream.wait_stream(self._copy_stream)
        for tensor in uploaded:
            tensor.record_stream(stream)
        self._pending.append((stream.record_event(), sum(tensor.nbytes for tensor in uploaded)))
        return uploaded

    def _throttle_uploads(self) -> None:
        pending = self._pending
        while pending and pending[0][0].query():
            pending.popleft()
        while sum(nbytes for _, nbytes in pending) > UPLOAD_AHEAD_BYTES:
            pending.popleft()[0].synchronize()

    def layout_array(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=True)

    def wait(self) -> None:
        with torch.cuda.device(self.device):  # avoids opening a context on another GPU
            self._last_use.synchronize()


def _pinned_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The copy keeps the order of the axes in memory, since the GPU reorders them much faster."""
    copy_dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return torch.empty_like(tensor, dtype=copy_dtype, device="cpu", pin_memory=True).copy_(tensor)


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)


def release_cached_memory(device: torch.device) -> None:
    """Return unreferenced GPU memory to the driver."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


class StreamMark:
    """An event that marks the work issued so far on a device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, None
        if device.type == "cuda":
            with torch.cuda.device(device):
                self._stream = torch.cuda.current_stream()
                # The event is blocking, so that a waiting thread sleeps and does not spin.
                self._event = self._stream.record_event(torch.cuda.Event(blocking=True))

    def wait_on_host(self) -> None:
        if self._stream is not None:
            with torch.cuda.device(self._device):  # avoids opening a context on another GPU
                self._event.synchronize()

    def wait_on_current_stream(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)

    def hand_to_current_stream(self, tensors: Iterable[Tensor]) -> None:
        """Make tensors that were written before the mark safe to use on the current stream."""
        if self._stream is not None:
            self.wait_on_current_stream()
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(self._device))

    def record_stream(self, tensor: Tensor) -> None:
        """Keep the tensor's memory from being reused until the marked stream is done with it."""
        if self._stream is not None and tensor.device == self._device:
            tensor.record_stream(self._stream)


class SideStream:
    """A stream of our own, so that the callers' work never queues behind a long video."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            yield
            return
        with torch.cuda.device(device):
            if self._stream is None or self._stream.device != device:
                self._stream = torch.cuda.Stream(device)
            with torch.cuda.stream(self._stream):
                yield
