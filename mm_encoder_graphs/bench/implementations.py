"""Our encoder and the baselines, all on the same weights and behind one interface."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoint import open_checkpoint
from ..encoder import VisionEncoder
from ..engine.cases import Expected
from ..engine.config import CaptureConfig
from ..engine.options import recorder_name
from ..engine.transfer import release_cached_memory
from ..errors import FallbackWarning
from .graph_baseline import GraphBaseline, without_convolution
from .reference import expected_by_transformers, tower_outputs, transformers_tower
from .settings import EAGER_BASELINES, FA3_BASELINES, OURS, Settings
from .timing import seconds_of
from .workloads import Call, pixels_of_file

Encode = Callable[[], Sequence[Tensor]]  # the embeddings, then each deepstack level
MIB = 2**20


class Implementation(NamedTuple):
    bind: Callable[[Call], Encode]  # sets up a call, outside the timing
    encoder: VisionEncoder | None = None  # a baseline has neither of these
    startup: dict[str, Any] | None = None


class LoadedModel:
    """Builds every implementation, and the expected results, from one reading of the checkpoint."""

    def __init__(self, settings: Settings) -> None:
        checkpoint = open_checkpoint(settings.model, settings.revision, settings.subfolder)
        self.adapter, self.preprocessor = checkpoint.adapter, checkpoint.preprocessor()
        self._config, self._device, self._dtype = settings.config, settings.device, settings.dtype
        self._stored = list(checkpoint.weights())
        # Copied, so that nothing computes on a mapped file.
        self._weights = [(n, w.to(self._device, self._dtype, copy=True)) for n, w in self._stored]

    @cached_property
    def stock_tower(self) -> Any:
        return self._tower()

    @cached_property
    def _matmul_tower(self) -> Any:
        return without_convolution(self._tower())

    @cached_property
    def _exact_tower(self) -> Any:
        if self._dtype == torch.float32:
            return self._matmul_tower
        tower = transformers_tower(self.adapter, self._stored, self._device, torch.float32)
        return without_convolution(tower)

    def expected(self, call: Call) -> Expected:
        """No patch convolution runs here: if it is slow or broken, only `transformers` suffers."""
        grid = torch.tensor(call.grids)
        return expected_by_transformers(self._exact_tower, self._matmul_tower, call.pixels, grid)

    def build(self, name: str) -> Implementation:
        if name in OURS:
            with warnings.catch_warnings():
                if name == "ours-torch":  # a table that the user names is for the Triton kernels
                    warnings.filterwarnings("ignore", "ignoring the tuning table", FallbackWarning)
                return self._ours(name)
        if name in EAGER_BASELINES:
            return self._eager(self.stock_tower if name == "transformers" else self._matmul_tower)
        return self._graph(compiled=name.endswith("-compiled"), fa3=name in FA3_BASELINES)

    def _tower(self) -> Any:
        return transformers_tower(self.adapter, self._weights, self._device, self._dtype)

    def _encoder(self, kernels: str, config: CaptureConfig) -> VisionEncoder:
        encoder = VisionEncoder(
            self.adapter, self.preprocessor, self._device, self._dtype, kernels, config
        )
        encoder.load_weights(self._weights)
        return encoder

    def _ours(self, name: str) -> Implementation:
        # No choice is left on `auto`, which could fall back and be timed under the wrong name.
        device, config = self._device, self._config
        kernels = "triton" if device.type == "cuda" and name != "ours-torch" else "torch"
        recorder = "none" if name == "ours-eager" else recorder_name(config, device)
        startup: dict[str, Any] = {"kernels": kernels, "recorder": recorder}
        if recorder != "none":
            with self._encoder(kernels, replace(config, recorder="none")) as warm_up:
                startup["compile_seconds"] = seconds_of(warm_up.capture, device)
        encoder = self._encoder(kernels, replace(config, recorder=recorder))
        before = _memory_in_use(device)
        startup["capture_seconds"] = seconds_of(encoder.capture, device)
        startup |= {key: used - before[key] for key, used in _memory_in_use(device).items()}
        startup |= {"graphs": encoder.stats().graphs, "tuning": encoder.info()["tuning"]}

        def bind(call: Call) -> Encode:
            grid_thw = torch.tensor(call.grids, device="cpu")

            def encode() -> Sequence[Tensor]:
                path = call.path
                out = encoder.encode_images([path]) if path else encoder(call.pixels, grid_thw)
                return out.embeddings, *out.deepstack

            return encode

        return Implementation(bind, encoder, startup)

    def _eager(self, tower: Any) -> Implementation:
        def bind(call: Call) -> Encode:
            grid_thw = torch.tensor(call.grids, device=self._device)
            return lambda: tower_outputs(tower(self._pixels(call), grid_thw))

        return Implementation(bind)

    def _graph(self, compiled: bool, fa3: bool) -> Implementation:
        baseline = GraphBaseline(self._tower(), self.adapter, compiled, fa3)

        def bind(call: Call) -> Encode:
            encode = baseline.for_shape(call.pixels.shape, call.grids)
            return lambda: encode(self._pixels(call))

        return Implementation(bind)

    def _pixels(self, call: Call) -> Tensor:
        if call.path is None:
            return call.pixels
        return pixels_of_file(self.adapter, self.preprocessor, call.path)[0].to(self._device)


def _memory_in_use(device: torch.device) -> dict[str, float]:
    """By the driver's count, which includes the graphs themselves, and by torch's."""
    if device.type != "cuda":
        return {}
    release_cached_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    return {
        "graph_mib": (total - free) / MIB,
        "allocator_mib": torch.cuda.memory_reserved(device) / MIB,
    }
