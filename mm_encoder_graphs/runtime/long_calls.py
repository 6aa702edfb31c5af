"""Encode a call's items as they are prepared, so that the host holds only a few at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..media.prepared import Prepared
from ..output import EncoderOutput, Origin
from ..tower.spec import Grid
from .arguments import checked_items
from .planner import Span
from .runtime import Runtime
from .streams import StreamMark

PART_BYTES = 64 << 20  # of resized pixels: about 100 pictures of 448 × 448


class WeightsChanged(RuntimeError):
    """The result would be half of the old weights, and half of the new."""


def in_parts(prepared: Iterable[Prepared]) -> Iterator[list[Prepared]]:
    """At least one part. Each is emptied when the next is asked for."""
    part, held, is_first = list[Prepared](), 0, True
    for each in prepared:
        part.append(each)
        held += each.frames.nbytes
        del each  # or a long video would stay while the next one is decoded
        if held >= PART_BYTES:
            yield part
            part.clear()
            held, is_first = 0, False
    if part or is_first:
        yield part


def encode_parts(runtime: Runtime, parts: Iterable[list[Prepared]]) -> EncoderOutput:
    """The lock is held for one part at a time, and never while the caller's iterable runs."""
    results, grids, origins, version = list[Tensor](), list[Grid](), list[Origin](), None
    for part in parts:
        with runtime.lock:
            results.append(_encode(runtime, part, first=len(grids)))
            if version not in (None, runtime.weights_version):
                raise WeightsChanged("the weights changed during the call; make it again")
            version = runtime.weights_version
        last_part = StreamMark(results[-1].device)
        grids += [each.grid for each in part]
        origins += [each.origin for each in part]
    _hand_to_current_stream(results, last_part)
    return replace(runtime.output_of(_join(results), grids), origins=tuple(origins))


def _encode(runtime: Runtime, part: list[Prepared], first: int) -> Tensor:
    items = checked_items(part, runtime.adapter.spec, first)
    if first:  # so that an error counts items as the caller does
        items = [
            item._replace(part_of=Span(n, 0, item.grid)) for n, item in enumerate(items, first)
        ]
    return runtime.encode_stacked(items)


def _hand_to_current_stream(results: list[Tensor], last_part: StreamMark) -> None:
    """A generator that yields inside `torch.cuda.stream` has its parts encoded on that stream."""
    last_part.wait_on_current_stream()  # calls take turns, so it follows all earlier parts
    current = StreamMark(results[-1].device)
    for result in results:
        current.record_stream(result)


def _join(results: list[Tensor]) -> Tensor:
    """Empties the list as it goes, so that on a host the result is never resident twice."""
    if len(results) == 1:
        return results[0]
    (outputs, _, width), dtype, device = results[0].shape, results[0].dtype, results[0].device
    end = sum(result.shape[1] for result in results)
    try:
        joined = torch.empty(outputs, end, width, dtype=dtype, device=device)
    except torch.OutOfMemoryError:  # a GPU may have room for the result, but not for two
        results[:] = [result.cpu() for result in results]
        joined = torch.empty(outputs, end, width, dtype=dtype, device=device)
    while results:
        start = end - results[-1].shape[1]
        # Level by level: torch would stage a strided copy from the host on the device.
        for level in range(outputs):
            joined[level, start:end].copy_(results[-1][level])
        results.pop()
        end = start
    return joined
