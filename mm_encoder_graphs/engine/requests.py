"""Requests, and the rounds in which their frames run. A round is one call of the engine."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from ..media.prepared import Prepared
from ..output import EncoderOutput, Origin
from ..tower.spec import Grid
from .cache import Hit, Miss
from .engine import Engine, WeightsStamp
from .graphs import Capacity
from .items import Item, item_of_prepared
from .transfer import StreamMark

LOOK_AHEAD = 256  # requests examined for each round, so that a long queue does not slow it down

Input = Prepared | Hit | Miss


class WeightsChanged(RuntimeError):
    """A request has results of older weights, and not the pixels to make them again."""


_WEIGHTS_CHANGED = "the weights changed during the call; make it again"


class Request:
    """One caller's items, and the results of the frames that have run so far."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._grids: list[Grid] = []
        self._origins: list[Origin] = []
        self._hits: dict[int, Hit] = {}  # by the item's index
        self._keys: dict[int, bytes] = {}  # of the items whose results the cache is to keep
        self._items: list[Item] = []  # those that it can start again from
        self._can_start_again = True
        self._start()

    def _start(self) -> None:
        self.waiting = deque(self._items)
        self.tokens_left = self._tokens(self._items)
        self._results: list[Tensor] = []  # one for each round
        self._stamp: WeightsStamp | None = None  # of the weights that made the results

    def add(self, given: Input) -> None:
        index = len(self._grids)
        if isinstance(given, Miss):
            self._keys |= {index: given.key} if given.key else {}
            given = given.prepared
        if isinstance(given, Hit):
            self._hits[index], grid = given, given.grid
        else:
            item = item_of_prepared(given, self._engine.spec, index)
            self._items.append(item)
            self.waiting.append(item)
            self.tokens_left += self._tokens([item])
            grid = item.grid
        self._grids.append(grid)
        self._origins.append(given.origin)

    def drop_pixels(self) -> None:
        """Free the pixels of the frames that have run. The request can then not start again."""
        self._can_start_again = False
        self._items.clear()

    def next_items(self, room: Capacity, at_least_a_frame: bool) -> list[Item]:
        """As many of the waiting frames as fit in `room`."""
        taken, tokens, frames = list[Item](), room.tokens, room.frames
        for item in islice(self.waiting, room.items):
            length, height, width = item.grid
            size = self._engine.spec.tokens((1, height, width))
            count = max(min(length, tokens // size, frames), int(at_least_a_frame and not taken))
            if count:
                taken.append(item.frames(0, count))
                tokens, frames = tokens - count * size, frames - count
            if count < length:
                break
        return taken

    def advance(
        self, items: list[Item], result: Tensor, stamp: WeightsStamp, mark: StreamMark
    ) -> None:
        """Take a round's `result` for `items`, which are the next waiting frames."""
        if self._stamp not in (None, stamp):  # the result must not mix old and new weights
            if not self._can_start_again:
                raise WeightsChanged(_WEIGHTS_CHANGED)
            self._start()
            return
        self._stamp, self._last_round = stamp, mark
        self._results.append(result)
        self.tokens_left -= result.shape[1]
        for item in items:
            whole, done = self.waiting.popleft(), item.grid[0]
            if done < whole.grid[0]:
                self.waiting.appendleft(whole.frames(done, whole.grid[0] - done))

    @property
    def is_finished(self) -> bool:
        return bool(self._results) and not self.waiting

    def take_output(self) -> EncoderOutput:
        """The finished request's result, ready on the current stream."""
        assert self._stamp is not None
        if any(hit.loads != self._stamp.loads for hit in self._hits.values()):
            raise WeightsChanged(_WEIGHTS_CHANGED)
        # A generator that yields inside `torch.cuda.stream` has its rounds run on that stream.
        # Rounds are serialised, so the last one's mark covers all.
        self._last_round.hand_to_current_stream(self._results)
        result = _join(self._results)
        parts = self._exchange_with_cache(result) if self._hits or self._keys else []
        if self._hits:
            del result  # so that `_join` can free it
            result = _join(parts) if len(parts) > 1 else parts[0].clone()
        output = self._engine.output_of(result, self._grids)
        return replace(output, identity=self._stamp.identity, origins=tuple(self._origins))

    def _exchange_with_cache(self, computed: Tensor) -> list[Tensor]:
        """Give the cache the new results. Returns each item's, as a view or as the cache's own."""
        assert self._stamp is not None
        parts, start = [], 0
        for index, grid in enumerate(self._grids):
            if hit := self._hits.get(index):
                hit.written.hand_to_current_stream([hit.result])
                parts.append(hit.result)
                continue
            parts.append(computed.narrow(1, start, self._engine.spec.tokens(grid)))
            start += parts[-1].shape[1]
            if key := self._keys.get(index):
                self._engine.cache.keep(
                    key, parts[-1], self._stamp.loads, grid, self._origins[index]
                )
        return parts

    def _tokens(self, items: Iterable[Item]) -> int:
        return sum(self._engine.spec.tokens(item.grid) for item in items)

    def size_of(self, items: Sequence[Item]) -> Capacity:
        return Capacity(self._tokens(items), sum(item.grid[0] for item in items), len(items))


R = TypeVar("R", bound=Request)


def next_round(waiting: Iterable[R], room: Capacity) -> dict[R, list[Item]]:
    """Choose the frames that run next, to fill `room`.

    The request at the head of the queue takes as many frames as fit, and goes to the back if it has
    more. Other requests join only if they can finish in this round. So small requests share rounds
    without waiting for all of a long one, and every request eventually reaches the head.
    """
    chosen: dict[R, list[Item]] = {}
    for request in islice(waiting, LOOK_AHEAD):
        if chosen and request.tokens_left > room.tokens:
            continue
        items = request.next_items(room, at_least_a_frame=not chosen)
        size = request.size_of(items)
        if not chosen or size.tokens == request.tokens_left:
            chosen[request] = items
            room = Capacity(*(free - taken for free, taken in zip(room, size, strict=True)))
    return chosen


def run_round(engine: Engine, chosen: Mapping[R, list[Item]]) -> None:
    """Run the chosen frames together. If that fails, no request has advanced."""
    with engine.lock:
        results = [engine.run([item for items in chosen.values() for item in items])]
        stamp = engine.weights_stamp()
    if len(chosen) > 1:  # copies, so that no request's result holds another's memory
        tokens = [request.size_of(items).tokens for request, items in chosen.items()]
        results = [part.clone() for part in results[0].split(tokens, dim=1)]
    mark = StreamMark(results[0].device)
    for (request, items), result in zip(chosen.items(), results, strict=True):
        request.advance(items, result, stamp, mark)


def _join(results: list[Tensor]) -> Tensor:
    """Concatenate the results, freeing each once copied, so that a host need not hold both."""
    if len(results) == 1:
        return results.pop()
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
