"""Order work that passes between CUDA streams. On a CPU these classes do nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
