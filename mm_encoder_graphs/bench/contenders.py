"""The implementations that are timed, all on the same weights and behind one interface."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoint import open_checkpoint
from ..encoder import VisionEncoder
from ..engine.config import CaptureConfig
from ..engine.engine import Stats
from ..engine.recorders import CudaRecorder, Recorder, Replay
from ..engine.tape import TapeRecorder
from ..engine.transfer import release_cached_memory
from ..errors import FallbackWarning
from .graph_baseline import GraphBaseline, tower_outputs, without_convolution
from .reference import transformers_tower
from .settings import EAGER_BASELINES, FA3_BASELINES, OURS, Settings
from .timing import seconds_of
from .workloads import Call, pixels_of_file

Encode = Callable[[], Sequence[Tensor]]  # the embeddings, then each deepstack level
MIB = 2**20


class Contender(NamedTuple):
    bind: Callable[[Call], Encode]  # sets up a call, outside the timing
    stats: Callable[[], Stats] | None = None
    startup: dict[str, Any] | None = None
    encoder: VisionEncoder | None = None


class _NoRecorder:
    """A recorder that records nothing, since the tape cannot see compiled CPU kernels."""

    name = "none"

    def record(self, run: Replay) -> Replay:
        run()
        return run

    def release(self) -> None:
        pass


class ContenderFactory:
    """Builds contenders from one reading of the checkpoint. `cleanup` frees their graphs."""

    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        checkpoint = open_checkpoint(settings.model, settings.revision, settings.subfolder)
        self.adapter, self.preprocessor = checkpoint.adapter, checkpoint.preprocessor()
        self._settings, self._cleanup = settings, cleanup
        self._device, self._dtype = settings.device, settings.dtype
        self._stored = list(checkpoint.weights())
        # Copied, so that no contender computes on a mapped file.
        self._weights = [(n, w.to(self._device, self._dtype, copy=True)) for n, w in self._stored]

    @cached_property
    def stock_tower(self) -> Any:
        return self._tower()

    @cached_property
    def matmul_tower(self) -> Any:
        return without_convolution(self._tower())

    @cached_property
    def exact_tower(self) -> Any:
        if self._dtype == torch.float32:
            return self.matmul_tower
        tower = transformers_tower(self.adapter, self._stored, self._device, torch.float32)
        return without_convolution(tower)

    def build(self, name: str) -> Contender:
        if name in OURS:
            with warnings.catch_warnings():
                if name == "ours-torch":  # a table that the user names is for the Triton kernels
                    warnings.filterwarnings("ignore", "ignoring the tuning table", FallbackWarning)
                return self._ours(name)
        if name in EAGER_BASELINES:
            return self._eager(self.stock_tower if name == "transformers" else self.matmul_tower)
        return self._graph(compiled=name.endswith("-compiled"), fa3=name in FA3_BASELINES)

    def _tower(self) -> Any:
        return transformers_tower(self.adapter, self._weights, self._device, self._dtype)

    def _encoder(self, kernels: str, config: CaptureConfig) -> VisionEncoder:
        encoder = VisionEncoder(
            self.adapter, self.preprocessor, self._device, self._dtype, kernels, config
        )
        self._cleanup.callback(encoder.close)
        encoder.load_weights(self._weights)
        return encoder

    def _ours(self, name: str) -> Contender:
        # No choice is left on `auto`, which could fall back and be timed under the wrong name.
        device, config = self._device, self._settings.config
        kernels = "triton" if device.type == "cuda" and name != "ours-torch" else "torch"
        recorder = "none" if name == "ours-eager" else config.recorder
        if recorder == "auto":
            recorder = "cuda" if device.type == "cuda" else "none"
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

        return Contender(bind, encoder.stats, startup, encoder)

    def _eager(self, tower: Any) -> Contender:
        def bind(call: Call) -> Encode:
            grid_thw = torch.tensor(call.grids, device=self._device)
            return lambda: tower_outputs(tower(self._patches(call), grid_thw))

        return Contender(bind)

    def _graph(self, compiled: bool, fa3: bool) -> Contender:
        recorder: Recorder = _NoRecorder() if compiled else TapeRecorder()
        if self._device.type == "cuda":
            recorder = CudaRecorder(self._device)
        self._cleanup.callback(recorder.release)
        baseline = GraphBaseline(self._tower(), self.adapter.spec, recorder, compiled, fa3)

        def bind(call: Call) -> Encode:
            encode = baseline.for_shape(call.grids)
            return lambda: encode(self._patches(call))

        return Contender(bind)

    def _patches(self, call: Call) -> Tensor:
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
