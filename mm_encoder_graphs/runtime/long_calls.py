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

PART_BYTES = 64 << 20  # resized pixels in one part: about 100 pictures of 448 × 448


class WeightsChanged(RuntimeError):
    """The weights changed between two parts of a call, so the result would mix old and new."""


def in_parts(prepared: Iterable[Prepared]) -> Iterator[list[Prepared]]:
    """Yield at least one list, of about PART_BYTES. Each is emptied when the next is requested."""
    part, held_bytes, is_first = list[Prepared](), 0, True
    for each in prepared:
        part.append(each)
        held_bytes += each.frames.nbytes
        del each  # so that a long video is not kept alive while the next one is decoded
        if held_bytes >= PART_BYTES:
            yield part
            part.clear()
            held_bytes, is_first = 0, False
    if part or is_first:
        yield part


def encode_parts(runtime: Runtime, parts: Iterable[list[Prepared]]) -> EncoderOutput:
    """The lock is held for one part at a time, and never while the caller's iterable runs."""
    results, grids, origins = list[Tensor](), list[Grid](), list[Origin]()
    version: object = None
    for part in parts:
        with runtime.lock:
            results.append(_encode(runtime, part, first=len(grids)))
            identity = runtime.identity()
            earlier, version = version, (runtime.weights_version, identity)
            if earlier not in (None, version):
                raise WeightsChanged("the weights changed during the call; make it again")
        last_part = StreamMark(results[-1].device)
        grids += [each.grid for each in part]
        origins += [each.origin for each in part]
    _hand_to_current_stream(results, last_part)
    output = runtime.output_of(_join(results), grids)
    return replace(output, identity=identity, origins=tuple(origins))


def _encode(runtime: Runtime, part: list[Prepared], first: int) -> Tensor:
    items = checked_items(part, runtime.adapter.spec, first)
    if first:  # so that an error gives the item's index in the caller's list
        items = [
            item._replace(part_of=Span(n, 0, item.grid)) for n, item in enumerate(items, first)
        ]
    return runtime.encode_stacked(items)


def _hand_to_current_stream(results: list[Tensor], last_part: StreamMark) -> None:
    """Make the results safe to use on the current stream.

    A generator that yields inside `torch.cuda.stream` has its parts encoded on that other stream.
    """
    last_part.wait_on_current_stream()  # calls are serialised, so this covers all earlier parts
    current = StreamMark(results[-1].device)
    for result in results:
        current.record_stream(result)


def _join(results: list[Tensor]) -> Tensor:
    """Concatenate the parts, freeing each once copied, so host memory never holds two copies."""
    if len(results) == 1:
        return results[0]
    (outputs, _, width), dtype, device = results[0].shape, results[0].dtype, results[0].device
    end = sum(result.shape[1] for result in results)
    try:
        joined = torch.empty(outputs, end, width, dtype=dtype, device=device)
    except torch.OutOfMemoryError:  # the GPU may have memory for one copy, but not for two
        results[:] = [result.cpu() for result in results]
        joined = torch.empty(outputs, end, width, dtype=dtype, device=device)
    while results:
        start = end - results[-1].shape[1]
        # Copy level by level, since torch stages a strided host-to-device copy in device memory.
        for level in range(outputs):
            joined[level, start:end].copy_(results[-1][level])
        results.pop()
        end = start
    return joined
