"""Which frames of the waiting requests run next. A round is what the largest graph holds.

The request at the head of the line takes all that fits, and goes to the back if it has more.
Others join only if they can finish. So small requests share rounds, without being held up by a
long one's frames, and every request comes to the head in its turn.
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

LOOK_AHEAD = 256  # requests; this keeps the cost of a round apart from the length of the line


class Request:
    """Items that are ready for the tower, and how far they have come."""

    def __init__(
        self,
        future: Future[EncoderOutput],
        items: Sequence[Item],
        origins: tuple[Origin, ...],
        spec: TowerSpec,
        caller: StreamMark,
    ) -> None:
        self.future, self.items, self.origins, self.caller = future, items, origins, caller
        self._spec, self.tokens = spec, sum(spec.tokens(item.grid) for item in items)
        self.rewind()

    def rewind(self) -> None:
        self._next_item = self._next_frame = self.tokens_done = 0
        self.result: Tensor | None = None  # [outputs, tokens, width]
        self.weights_version: int | None = None

    def chunk(self, capacity: Capacity, at_least_a_frame: bool = False) -> Chunk:
        """The next frames, as many as fit."""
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
        """`out` is the tower's output for the share."""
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
                *(had - taken for had, taken in zip(capacity, chunk.size, strict=True))
            )
    return chunks
