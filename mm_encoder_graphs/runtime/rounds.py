"""Choose the frames of the waiting requests that run next: a round, sized to the largest graph.

The request at the head of the queue takes as many frames as fit, and goes to the back if it has
more. Other requests join only if they can finish in this round. So small requests share rounds
without waiting for all of a long one, and every request eventually reaches the head.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ..capture.plans import Capacity
from ..output import EncoderOutput, Origin
from ..tower.spec import TowerSpec
from .planner import Span
from .staging import Item
from .streams import StreamMark

LOOK_AHEAD = 256  # requests examined for each round, so that a long queue does not slow it down


class Request:
    """A request's prepared items, and how much of them has been encoded."""

    def __init__(
        self,
        future: Future[EncoderOutput],
        items: Sequence[Item],
        origins: tuple[Origin, ...],
        spec: TowerSpec,
        caller: StreamMark,
    ) -> None:
        self.future, self.items, self.origins, self.caller = future, items, origins, caller
        self._spec = spec
        self.tokens = sum(spec.tokens(item.grid) for item in items)
        self.rewind()

    def rewind(self) -> None:
        self._next_item = self._next_frame = self.tokens_done = 0
        self.result: Tensor | None = None  # [outputs, tokens, width]
        self.weights_version: object = None

    def chunk(self, capacity: Capacity, at_least_a_frame: bool = False) -> Chunk:
        """Return as many of the next frames as fit in `capacity`."""
        spans, tokens, frames, first = list[Span](), 0, 0, self._next_frame
        for index in range(self._next_item, min(len(self.items), self._next_item + capacity.items)):
            length, height, width = self.items[index].grid
            size = self._spec.tokens((1, height, width))
            count = min(
                length - first, (capacity.tokens - tokens) // size, capacity.frames - frames
            )
            count = max(count, int(at_least_a_frame and not spans))
            if count > 0:
                spans.append(Span(index, first, (count, height, width)))
                tokens, frames = tokens + count * size, frames + count
            if first + count < length:
                break
            first = 0
        return Chunk(self, spans, Capacity(tokens, frames, len(spans)))

    def add(self, chunk: Chunk, out: Tensor, owns_its_memory: bool) -> None:
        """Store `out`, the tower's output for the chunk, and advance past the chunk's frames."""
        end = self.tokens_done + chunk.size.tokens
        if owns_its_memory and chunk.size.tokens == self.tokens:
            self.result = out
        else:
            if self.result is None:
                self.result = out.new_empty(len(out), self.tokens, out.shape[2])
            self.result[:, self.tokens_done : end].copy_(out)
        self.tokens_done = end
        if chunk.spans:
            index, first, (count, _, _) = chunk.spans[-1]
            whole_items, self._next_frame = divmod(first + count, self.items[index].grid[0])
            self._next_item = index + whole_items


class Chunk(NamedTuple):
    """One request's part of a round."""

    request: Request
    spans: list[Span]
    size: Capacity

    def items(self) -> list[Item]:
        return [
            self.request.items[span.item]._replace(
                grid=span.grid, first_row=span.first_frame, part_of=span
            )
            for span in self.spans
        ]


def next_round(waiting: Iterable[Request], capacity: Capacity) -> list[Chunk]:
    chunks: list[Chunk] = []
    for request in islice(waiting, LOOK_AHEAD):
        tokens_left = request.tokens - request.tokens_done
        if chunks and tokens_left > capacity.tokens:
            continue
        chunk = request.chunk(capacity, at_least_a_frame=not chunks)
        if not chunks or chunk.size.tokens == tokens_left:
            chunks.append(chunk)
            capacity = Capacity(
                *(free - taken for free, taken in zip(capacity, chunk.size, strict=True))
            )
    return chunks
