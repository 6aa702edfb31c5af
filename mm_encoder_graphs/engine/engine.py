"""The engine: one tower, whose graphs it captures, plans calls for, replays and counts.

It knows rows, frames and tokens, and nothing of files, model families or serving stacks.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..adapters.base import Adapter
from ..checkpoint.tensors import check_tensor, missing_tensors
from ..errors import CheckpointError, SelfCheckError, warn_of_fallback
from ..identity import Identity, identity_of
from ..kernels.registry import Kernels
from ..kernels.target import has_bfloat16
from ..output import EncoderOutput
from ..tower.layers import Tower
from ..tower.layout import LayoutFormat
from ..tower.spec import Grid
from .buffers import Buffers
from .cache import ResultCache
from .config import CaptureConfig
from .graphs import Graph, GraphSize, graph_sizes
from .items import Item, items_sharing
from .options import check_options_for_device, recorder_name
from .planner import Planner
from .recorders import CudaRecorder, Recorder
from .selection import select_kernels
from .self_check import check_graphs, failure_reason
from .tape import TapeRecorder
from .threads import FairLock
from .transfer import StreamMark, release_cached_memory, transfer_for

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stats:
    """Counts since start-up, excluding start-up's own runs."""

    graphs: int = 0
    replays: int = 0
    eager_items: int = 0  # items with at least one frame that ran without a graph
    real_tokens: int = 0  # tokens computed for callers, replayed or eager
    padded_tokens: int = 0  # padding tokens that the replays also computed
    stock_calls: int = 0  # calls that `accelerate` left to transformers' own tower
    cache_hits: int = 0  # items that were found in the cache
    cache_misses: int = 0  # items that were looked for in vain
    cache_bytes: int = 0  # held now


class WeightsStamp(NamedTuple):
    """Differs between two runs if the weights do."""

    loads: int  # reloads and moves
    edits: int  # torch's count of in-place edits of borrowed weights
    identity: Identity  # shows the edits that torch does not count, as through `.data`


class Engine:
    """A tower with its weights and graphs. It may be called from any thread and CUDA stream.

    `normalisation` holds two fp32 [channels, 256] tables for uint8 pixels: one for images, then one
    for videos. Where a table is None, only normalised floats are accepted.

    Without `borrow`, the engine allocates weights for `load_weights` to fill. Otherwise it calls
    `borrow` before every call, and captures again whenever that returns a new object.
    """

    def __init__(
        self,
        adapter: Adapter,
        normalisation: Sequence[Tensor | None],
        device: torch.device,
        dtype: torch.dtype,
        kernels: str = "auto",
        config: CaptureConfig | None = None,
        borrow: Callable[[], Tower] | None = None,
    ) -> None:
        self.adapter, self.spec = adapter, adapter.spec
        self.config = config or CaptureConfig.from_environment()
        self.device, self.dtype = device, dtype
        self.checkpoint_name, self.has_merged_lora = "", False
        self.lock = FairLock()  # held for each call; borrowed weights' owner may hold it longer
        self.closed = False
        self._normalisation, self._kernel_option, self._borrow = normalisation, kernels, borrow
        # It also counts reloads and moves. It stays off for borrowed weights, which change unseen.
        self.cache = ResultCache()
        self._stats = Stats()
        self._logged_causes: set[str] = set()

        self.tower: Tower | None = None
        self._unloaded: set[str] = set()
        self._identity: tuple[int, Identity] | None = None  # with the count of loads for it

        # `capture` sets these, the planner last.
        self._tables: list[Tensor | None] = []  # `normalisation`, on the device
        self._kernels: dict[int, Kernels] = {}  # for runs of up to this many tokens
        self._tuning_table: Path | None = None
        self._recorder: Recorder | None = None
        self.graphs: list[Graph] = []  # smallest first
        self._planner: Planner | None = None

        if borrow is None:
            check_options_for_device(kernels, self.config, device, dtype)
            # Inference tensors could not be written by a later caller outside inference mode.
            with torch.inference_mode(False):
                self._adopt(adapter.allocate(device, dtype))
            self._unloaded = set(self.weights)

    # Capturing

    def capture(self, *, progress: bool = False) -> None:
        """Choose and check the kernels, then record and check every graph, if not yet done."""
        with self.lock, self._in_use() as tower:
            if not self.is_captured:
                self._capture(tower, progress)

    @property
    def is_captured(self) -> bool:
        return self._planner is not None

    def _capture(self, tower: Tower, progress: bool) -> None:
        if self._unloaded:
            raise CheckpointError(f"{missing_tensors(sorted(self._unloaded))}: never loaded")
        if self._recorder is not None:  # Ctrl-C ended an earlier capture
            self._abandon_capture()
        began = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():
            self._tables = [
                None if table is None else table.to(self.device, self.dtype)
                for table in self._normalisation
            ]
            self._kernels, self._tuning_table = select_kernels(
                tower, self._kernel_option, self.config, self.transfer
            )
            if recorder_name(self.config, self.device) != "none":
                self._record_or_fall_back(tower, progress)
        capacities = [graph.capacity for graph in self.graphs]
        self._planner = Planner(capacities, self.config.budgets(self.spec)[-1], self.spec)
        logger.info("ready in %.1f s: %s", time.perf_counter() - began, self.describe())

    def _record_or_fall_back(self, tower: Tower, progress: bool) -> None:
        sizes = graph_sizes(self.adapter, self.config)
        doing = (
            f"capturing graphs of up to {sizes[-1].budgets[-1]} tokens; "
            f"lower {self.config.largest_setting}"
        )
        try:
            failure = failure_reason(lambda: self._record_all(tower, sizes, progress), doing)
        except BaseException:
            self._abandon_capture()
            raise
        if failure:
            self._abandon_capture()
            if self.config.recorder != "auto":
                raise SelfCheckError(
                    f"recorder={self.config.recorder!r} failed at start-up: {failure}"
                )
            warn_of_fallback(f"CUDA graphs failed at start-up ({failure}); running without graphs")

    def _abandon_capture(self) -> None:
        StreamMark(self.device).wait_on_host()  # the check's replays may still be running
        self._drop_graphs()

    def _record_all(self, tower: Tower, sizes: list[GraphSize], progress: bool) -> None:
        """Record largest first, so that the smaller graphs reuse the largest one's pool."""
        is_tape = recorder_name(self.config, self.device) == "tape"
        self._recorder = recorder = TapeRecorder() if is_tape else CudaRecorder(self.device)
        shared = Buffers.allocate(sizes[-1].format, self.device, self.dtype)
        for size in tqdm(sizes[::-1], "capturing", unit="graph", disable=not progress):
            self.graphs.insert(0, self._record(recorder, tower, size, shared.prefix(size.format)))
        check_graphs(tower, self.graphs, self.transfer)

    def _record(self, recorder: Recorder, tower: Tower, size: GraphSize, buffers: Buffers) -> Graph:
        # Dummy items past the frame slots are left as padding.
        grids = [(t, h, w) for t, h, w in size.dummy.grid_thw[: size.capacity.frames].tolist()]
        dummies = items_sharing(size.dummy.pixel_values.flatten(1), grids)
        kernels = self._kernels_for(size.budgets[-1])
        buffers.fill(dummies, self._tables, kernels, self.transfer)
        replay = recorder.record(lambda: buffers.run(tower, kernels))
        return Graph(size.budgets, size.capacity, kernels, buffers, replay)

    def _kernels_for(self, tokens: int) -> Kernels:
        fitting = (size for size in self._kernels if size >= tokens)
        return self._kernels[min(fitting, default=max(self._kernels))]

    # Encoding

    def encode(
        self, items: Sequence[Item], hidden_states: list[Tensor] | None = None
    ) -> EncoderOutput:
        return self.output_of(self.run(items, hidden_states), [item.grid for item in items])

    def run(self, items: Sequence[Item], hidden_states: list[Tensor] | None = None) -> Tensor:
        """Return [outputs, tokens, out width]: the embeddings, then each deepstack level.

        The caller owns that memory. If `hidden_states` is given, each step of the plan appends its
        part of transformers' `last_hidden_state`.
        """
        for item in items:
            if item.pixels.dtype == torch.uint8 and self._normalisation[item.is_video] is None:
                raise ValueError(
                    f"the normalisation of {self.adapter.model_type} is not known here, so uint8 "
                    "pixels cannot be used; pass the float pixel_values of the model's processor"
                )
        with self.lock, self._in_use() as tower:
            if self.borrows_weights and not self.is_captured:
                self._capture(tower, progress=False)
            return self._run_plan(tower, items, hidden_states)

    def _run_plan(
        self, tower: Tower, items: Sequence[Item], hidden_states: list[Tensor] | None
    ) -> Tensor:
        if self._planner is None:
            raise RuntimeError("the encoder is not ready: call load_weights, then capture")
        spec, steps = self.spec, self._planner.plan(tuple(item.grid for item in items))
        tokens = sum(step.tokens for step in steps)
        shape = spec.outputs, tokens, spec.out_width
        result = torch.empty(shape, device=self.device, dtype=self.dtype)
        replays, padding, eager_items = 0, 0, set[int]()
        for step in steps:
            out = result[:, step.first_token : step.first_token + step.tokens]
            taken = step.take_from(items)
            if step.graph is None:
                buffers = self._run_eagerly(tower, taken, out)
                eager_items.update(step.item_indices)
            else:
                buffers = self._replay(self.graphs[step.graph], taken, out)
                replays += 1
                padding += buffers.format.tokens - step.tokens
            if hidden_states is not None:
                rows = spec.rows_for(step.tokens)
                hidden_states.append(tower.head.last_hidden_state(buffers.scratch, rows))
            del buffers  # so that two eager steps' buffers are never held at once
            if self.dtype == torch.float16:
                self._refuse_overflow(taken, out)
        stats = self._stats
        self._stats = Stats(
            replays=stats.replays + replays,
            # A video that runs in several rounds is counted only in the first.
            eager_items=stats.eager_items + sum(not items[i].first_frame for i in eager_items),
            real_tokens=stats.real_tokens + tokens,
            padded_tokens=stats.padded_tokens + padding,
        )
        return result

    def _replay(self, graph: Graph, items: list[Item], out: Tensor) -> Buffers:
        graph.buffers.fill(items, self._tables, graph.kernels, self.transfer)
        graph.replay()
        out.copy_(graph.buffers.out[:, : out.shape[1]])
        return graph.buffers

    def _run_eagerly(self, tower: Tower, items: list[Item], out: Tensor) -> Buffers:
        spec, tokens, grids = self.spec, out.shape[1], [item.grid for item in items]
        self._log_why_eager(max(spec.tokens((1, height, width)) for _, height, width in grids))
        format = LayoutFormat(spec, tokens, sum(grid[0] for grid in grids), grids)
        buffers = Buffers.allocate(format, self.device, self.dtype, out)
        kernels = self._kernels_for(tokens)
        buffers.fill(items, self._tables, kernels, self.transfer)
        buffers.run(tower, kernels)
        return buffers

    def _log_why_eager(self, frame_tokens: int) -> None:
        assert self._planner is not None
        level, what = logging.WARNING, f"a frame of {frame_tokens:,} tokens"
        if not self.graphs:
            level, what, cause = logging.INFO, "every item", "the recorder is 'none'"
        elif frame_tokens > (largest := self.graphs[-1].capacity.tokens):
            cause = f"the largest holds {largest:,}; raise {self.config.largest_setting}"
        else:
            limit = self._planner.padding_limit
            cause = f"each would pad it by {limit:,} tokens or more; add a nearer budget"
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            logger.log(level, "%s runs without a graph: %s", what, cause)

    def _refuse_overflow(self, items: list[Item], out: Tensor) -> None:
        """Trained towers can exceed float16's largest value, 65,504. This waits for the device."""
        if out.isfinite().all():
            return
        results = out.split([self.spec.tokens(item.grid) for item in items], dim=1)
        for item, result in zip(items, results, strict=True):
            # NaN in an item's own pixels is not an overflow: that item just gets NaN back.
            if not result.isfinite().all() and item.pixels[item.extent].isfinite().all():
                remedy = (
                    "bf16 (dtype='bfloat16')" if has_bfloat16(self.device) else "dtype='float32'"
                )
                raise ValueError(f"item {item.number} overflows float16 in the tower; use {remedy}")

    def output_of(self, result: Tensor, grids: Sequence[Grid]) -> EncoderOutput:
        with torch.no_grad():
            embeddings, *deepstack = result
        grid_thw = torch.tensor(grids, dtype=torch.int64, device="cpu").reshape(-1, 3)
        return EncoderOutput(
            embeddings, tuple(deepstack), grid_thw, model_type=self.adapter.model_type
        )

    # Reporting

    @property
    def budgets(self) -> list[int]:
        return [budget for graph in self.graphs for budget in graph.budgets]

    def stats(self) -> Stats:
        return replace(
            self._stats,
            graphs=len(self.graphs),
            cache_hits=self.cache.hits,
            cache_misses=self.cache.misses,
            cache_bytes=self.cache.nbytes,
        )

    def info(self) -> dict[str, Any]:
        recorder, table = self._recorder, self._tuning_table
        return {
            "model_type": self.adapter.model_type,
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "kernels": next((kernels.name for kernels in self._kernels.values()), None),
            "recorder": recorder.name if recorder else "none",
            "tuning": table and str(table),
            "graphs": [
                {
                    "budgets": list(graph.budgets),
                    "capacity": graph.capacity.tokens,
                    "kernels": dict(graph.kernels.choice),
                }
                for graph in self.graphs
            ],
        }

    def describe(self) -> str:
        """The summary that is logged at start-up."""
        info = self.info()
        text = f"{info['model_type']} on {self.device}, {self.dtype}, {info['kernels']} kernels"
        if info["tuning"]:
            text += f" from the table {info['tuning']!r}"
        elif info["kernels"] == "triton":
            text += " (defaults; `mm-encoder-graphs tune` may find faster kernels)"
        if not self.graphs:
            return f"{text}, no graphs"
        return (
            f"{text}, {len(self.graphs)} {info['recorder']} graphs on "
            f"{self.graphs[-1].buffers.nbytes / 2**20:.0f} MiB of buffers, budgets {self.budgets}"
        )

    # The weights

    @property
    def weights(self) -> dict[str, Tensor]:
        """The tower's tensors by checkpoint name. The graphs see whatever is written to them."""
        return self.tower.weights if self.tower else {}

    @property
    def borrows_weights(self) -> bool:
        return self._borrow is not None

    def weights_stamp(self) -> WeightsStamp:
        identity = self.identity()  # first, since it takes up borrowed weights that have moved
        borrowed = self.weights.values() if self.borrows_weights else ()
        edits = sum(weight._version for weight in borrowed if not weight.is_inference())
        return WeightsStamp(self.cache.loads, edits, identity)

    def identity(self) -> Identity:
        """The weights' fingerprint. Hold the lock from a result's run until this call."""
        with self.lock:
            # Borrowed weights are read each time, since torch does not count every edit of them.
            if self.borrows_weights or not self._identity or self._identity[0] != self.cache.loads:
                with self._in_use() as tower:
                    weights = tower.weights.items()
                    found = identity_of(self.checkpoint_name, weights, self.has_merged_lora)
                    self._identity = self.cache.loads, found
            return self._identity[1]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load the tensors and return their names. If one is refused, none is copied."""
        names = set()
        with self.loading() as load:
            for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
                load(name, tensor)
                names.add(name)
        return names

    @contextmanager
    def loading(self) -> Iterator[Callable[[str, Tensor], None]]:
        """Yield `load(name, tensor)`. All tensors take effect on exit, and none after an error.

        Each tensor is copied at once, since a streaming loader reuses its memory for the next.
        """
        with self.lock, self._in_use():
            shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        staged: dict[str, Tensor] = {}
        written = set()

        def load(name: str, tensor: Tensor) -> None:
            _check_weight(name, tensor, shapes)
            if tensor.is_meta:
                raise CheckpointError(
                    f"{name} is on the meta device, so it has no values; load it first"
                )
            if name in self._unloaded:  # no old value to keep; it counts as loaded only on exit
                with self.lock, self._in_use():
                    self.weights[name].copy_(tensor)
                written.add(name)
            else:  # staged on the host, since a server has no GPU memory for a second tower
                copy = torch.empty(tensor.shape, dtype=self.dtype, device="cpu")
                staged[name] = copy.copy_(tensor.detach())

        yield load
        with self.lock, self._in_use():
            if staged:
                self.cache.count_load()
            for name, tensor in staged.items():
                self.weights[name].copy_(tensor)
            self._unloaded -= written

    def write_weight(self, name: str, tensor: Tensor) -> None:
        """Write one weight immediately. Only a single `copy_` reads the tensor's values."""
        with self.lock, self._in_use():
            _check_weight(name, tensor, {key: tuple(x.shape) for key, x in self.weights.items()})
            self.cache.count_load()
            self.weights[name].copy_(tensor)
            self._unloaded.discard(name)

    # Taking a tower, and letting it go

    @contextmanager
    def _in_use(self) -> Iterator[Tower]:
        """Use the weights and buffers, with gradients and autocast off.

        The caller takes the lock, since Ctrl-C can leave a generator suspended with it held.
        """
        self.require_open()
        if self._borrow is not None and (tower := self._borrow()) is not self.tower:
            self.release()
            check_options_for_device(self._kernel_option, self.config, tower.device, tower.dtype)
            self._adopt(tower)
        assert self.tower is not None
        with (
            self.transfer.in_order(),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield self.tower

    def _adopt(self, tower: Tower) -> None:
        self.tower, self.device, self.dtype = tower, tower.device, tower.dtype
        self.cache.count_load()
        self.transfer = transfer_for(self.device)
        with self.transfer.in_order():
            pass  # makes later calls, on any stream, wait for what this stream has written

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("the encoder is closed")

    def close(self) -> None:
        """Release the graphs, buffers and weights for good, once running calls have finished."""
        with self.lock:
            self.closed, self._borrow = True, None
            self.release()

    def release(self) -> None:
        """Release the graphs, buffers and weights. The next call requests borrowed ones again."""
        with self.lock:
            if self.tower is not None:
                self.transfer.wait()
                self.cache.count_load()
                self._planner, self._kernels, self._tuning_table = None, {}, None
                self.tower, self._tables = None, []
                self._drop_graphs()

    def _drop_graphs(self) -> None:
        """The device must have finished with them."""
        if self._recorder is not None:
            self._recorder.release()
        self._recorder, self.graphs = None, []
        release_cached_memory(self.device)


def _check_weight(name: str, tensor: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not isinstance(tensor, Tensor):
        raise CheckpointError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    check_tensor(name, tensor.shape, tensor.dtype, shapes, name)
