"""A tower under graphs, behind a lock. It knows nothing of files, pictures or serving stacks."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..adapters.base import Adapter
from ..capture.config import CaptureConfig
from ..capture.selection import untuned
from ..capture.startup import (
    check_options_for_device,
    release_cached_memory,
    start_engine,
    wants_triton,
)
from ..checkpoint.tensors import check_tensor, missing_tensors
from ..errors import CheckpointError
from ..identity import Identity, identity_of
from ..output import EncoderOutput
from ..tower.layers import Tower
from ..tower.spec import Grid
from ..tuning.lookup import find_table
from .fair_lock import FairLock
from .runner import GraphRunner, Stats
from .staging import Item, fill_buffers
from .transfer import transfer_for

logger = logging.getLogger(__name__)


class Runtime:
    """A tower with its weights and graphs. It may be called from any thread and CUDA stream.

    `normalisation` holds two fp32 [channels, 256] tables for uint8 pixels: one for images, then one
    for videos. Where a table is None, only normalised floats are accepted.

    Without `borrow`, the runtime allocates weights for `load_weights` to fill. Otherwise it calls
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
        self.adapter, self.config = adapter, config or CaptureConfig.from_environment()
        self.checkpoint_name, self.has_merged_adapter = "", False
        self.device, self.dtype = device, dtype
        self._normalisation, self._kernels, self._borrow = normalisation, kernels, borrow
        self.lock = FairLock()  # held for each call; borrowed weights' owner may hold it longer
        self._tower: Tower | None = None
        self._runner: GraphRunner | None = None
        self._unloaded: set[str] = set()
        self._stats = Stats()
        self.closed = False
        self._loads = 0  # incremented when weights are reloaded or moved
        self._identity: tuple[int, Identity] | None = None  # with the value of `_loads` for it
        if borrow is None:
            check_options_for_device(kernels, self.config, device, dtype)
            # Inference tensors could not be written by a later caller outside inference mode.
            with torch.inference_mode(False):
                tower = adapter.allocate(device, dtype)
            self._adopt(tower)
            self._unloaded = set(tower.weights)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The tower's tensors by checkpoint name. The graphs see whatever is written to them."""
        return self._tower.weights if self._tower else {}

    @property
    def weights_version(self) -> tuple[int, int]:
        """Changes when the weights are reloaded or moved, or borrowed ones are edited in place.

        torch does not count edits through `.data`, or those of inference tensors. `identity` shows
        those.
        """
        borrowed = self.weights.values() if self.borrows_weights else ()
        return self._loads, sum(weight._version for weight in borrowed if not weight.is_inference())

    @property
    def borrows_weights(self) -> bool:
        return self._borrow is not None

    def identity(self) -> Identity:
        """Hold the lock from a result's last step until this call, so that the two agree."""
        with self.lock:
            # Borrowed weights are read each time, since torch does not count every edit of them.
            if self.borrows_weights or not self._identity or self._identity[0] != self._loads:
                with self._in_use() as tower:
                    weights = tower.weights.items()
                    found = identity_of(self.checkpoint_name, weights, self.has_merged_adapter)
                    self._identity = self._loads, found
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
            _require_values(name, tensor)
            check_tensor(name, tensor.shape, tensor.dtype, shapes, name)
            if name in self._unloaded:  # no old value to keep; it counts as loaded only on exit
                with self.lock, self._in_use():
                    self.weights[name].copy_(tensor)
                written.add(name)
            else:  # staged on the host, since a server has no GPU memory for a second tower
                copy = torch.empty(tensor.shape, dtype=self.dtype, device="cpu")
                staged[name] = copy.copy_(tensor.detach())

        yield load
        with self.lock, self._in_use():
            for name, tensor in staged.items():
                self.weights[name].copy_(tensor)
            self._unloaded -= written
            self._loads += bool(staged)

    def write_weight(self, name: str, tensor: Tensor) -> None:
        """Write one weight immediately. Only a single `copy_` reads the tensor's values."""
        _require_tensor(name, tensor)
        with self.lock, self._in_use():
            shapes = {key: tuple(weight.shape) for key, weight in self.weights.items()}
            check_tensor(name, tensor.shape, tensor.dtype, shapes, name)
            self.weights[name].copy_(tensor)
            self._unloaded.discard(name)
            self._loads += 1

    def capture(self, *, progress: bool = False) -> None:
        """Choose and check the kernels, then record and check every graph, if not yet done."""
        with self.lock, self._in_use() as tower:
            if self._runner is None:
                self._start(tower, progress)

    @property
    def is_captured(self) -> bool:
        return self._runner is not None

    def encode(
        self, items: Sequence[Item], hidden_states: list[Tensor] | None = None
    ) -> EncoderOutput:
        """`hidden_states`, if given, gets the parts of transformers' `last_hidden_state`."""
        stacked = self.encode_stacked(items, hidden_states)
        return self.output_of(stacked, [item.grid for item in items])

    def encode_stacked(
        self, items: Sequence[Item], hidden_states: list[Tensor] | None = None
    ) -> Tensor:
        """Return [outputs, tokens, out width]: the embeddings, then each deepstack level."""
        for item in items:
            if item.pixels.dtype == torch.uint8 and self._normalisation[item.is_video] is None:
                raise ValueError(
                    f"the normalisation of {self.adapter.model_type} is not known here, so uint8 "
                    "pixels cannot be used; pass the float pixel_values of the model's processor"
                )
        with self.lock, self._in_use() as tower:
            if self._runner is None and self._borrow is not None:
                self._start(tower, progress=False)
            if self._runner is None:
                raise RuntimeError("the encoder is not ready: call load_weights, then capture")
            return self._runner.encode(items, hidden_states)

    def output_of(self, stacked: Tensor, grids: Sequence[Grid]) -> EncoderOutput:
        with torch.no_grad():
            embeddings, *deepstack = stacked
        grid_thw = torch.tensor(grids, dtype=torch.int64, device="cpu").reshape(-1, 3)
        return EncoderOutput(
            embeddings, tuple(deepstack), grid_thw, model_type=self.adapter.model_type
        )

    @property
    def budgets(self) -> list[int]:
        return [budget for graph in self.info()["graphs"] for budget in graph["budgets"]]

    def stats(self) -> Stats:
        runner = self._runner
        return runner.stats if runner else self._stats

    def info(self) -> dict[str, Any]:
        runner = self._runner
        return {
            "model_type": self.adapter.model_type,
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            **(runner.info() if runner else GraphRunner.idle_info()),
        }

    def describe(self) -> str:
        """The summary that is logged at start-up."""
        assert self._runner is not None
        return (
            f"{self.adapter.model_type} on {self.device}, {self.dtype}, {self._runner.describe()}"
        )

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
            if self._tower is None:
                return
            self._transfer.wait()
            if self._runner is not None:
                self._runner.engine.release()
            self._stats = replace(self.stats(), graphs=0)
            self._runner, self._tower = None, None
            release_cached_memory(self.device)

    def _adopt(self, tower: Tower) -> None:
        self._tower = tower
        self._loads += 1
        self.device, self.dtype = self._tower.device, self._tower.dtype
        self._transfer = transfer_for(self.device)
        with self._transfer.in_order():
            pass  # makes later calls, on any stream, wait for what this stream has written

    def _start(self, tower: Tower, progress: bool) -> None:
        if self._unloaded:
            raise CheckpointError(f"{missing_tensors(sorted(self._unloaded))}: never loaded")
        began = time.perf_counter()
        fill = partial(fill_buffers, self._transfer)
        target = tower.target(wants_triton(self._kernels, self.device))
        table = find_table(tower.spec, target, self.device)
        tuned = partial(table.choice_at, tower.spec, target) if table else untuned
        with torch.inference_mode(False), torch.no_grad():
            engine = start_engine(
                self.adapter, tower, self._kernels, self.config, tuned, fill, progress
            )
            tables = [
                None if each is None else each.to(self.device, self.dtype)
                for each in self._normalisation
            ]
        fell_back = target.uses_triton and engine.kernels_at(0).name != "triton"
        table_path = table.path if table and not fell_back else None
        self._runner = GraphRunner(engine, self.config, tables, table_path, self._stats)
        logger.info("ready in %.1f s: %s", time.perf_counter() - began, self.describe())

    @contextmanager
    def _in_use(self) -> Iterator[Tower]:
        """Use the weights and buffers, with gradients and autocast off.

        The caller takes the lock, since Ctrl-C can leave a generator suspended with it held.
        """
        self.require_open()
        if self._borrow is not None:
            self._adopt_if_new(self._borrow())
        assert self._tower is not None
        with (
            self._transfer.in_order(),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield self._tower

    def _adopt_if_new(self, tower: Tower) -> None:
        if self._tower is not tower:
            self.release()
            check_options_for_device(self._kernels, self.config, tower.device, tower.dtype)
            self._adopt(tower)


def _require_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise CheckpointError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def _require_values(name: str, tensor: Tensor) -> None:
    _require_tensor(name, tensor)
    if tensor.is_meta:
        raise CheckpointError(f"{name} is on the meta device, so it has no values; load it first")
