"""Put our tower into vLLM's model classes. This is the only file that imports vLLM."""

from __future__ import annotations

from functools import cache
from typing import Any

import vllm
from vllm.logger import init_logger

from ...adapters import adapter_of_model
from ...adapters.base import Adapter
from ...adapters.model_types import MODEL_TYPES
from ...engine.config import CaptureConfig
from ...errors import first_line
from .held_tower import HeldModules, HeldTowerMethods
from .settings import capture_config, refuse_two_sets_of_graphs

logger = init_logger("vllm.mm_encoder_graphs")

MODEL_TYPE_OF = {
    record.architecture: name for name, record in MODEL_TYPES.items() if "vllm" in record.served_by
}


class RegistryEntry:
    """Wraps the registry's entry for an architecture, to load a subclass that has our tower.

    `register_model` would need the stock class's module, which differs between devices and
    releases, and vLLM would cache what it learns of the class under the hash of our file: stale
    after an upgrade of vLLM.
    """

    def __init__(self, stock: Any, model_type: str, profile: CaptureConfig | None) -> None:
        self.stock, self._model_type, self._profile = stock, model_type, profile
        self.inspect_model_cls = stock.inspect_model_cls

    def load_model_cls(self) -> type:
        return _with_our_tower(self.stock.load_model_cls(), self._model_type, self._profile)


def register_models(profile: CaptureConfig | None) -> None:
    try:
        # Check that vLLM has this hook, which makes the tower capture before the memory profile.
        from vllm.model_executor.model_loader.weight_utils import (
            finalize_model_weights,  # noqa: F401
        )

        entries, ours = vllm.ModelRegistry.models, {}
        for architecture in MODEL_TYPE_OF.keys() & entries.keys():
            entry = entries[architecture]
            stock = entry.stock if isinstance(entry, RegistryEntry) else entry
            ours[architecture] = RegistryEntry(stock, MODEL_TYPE_OF[architecture], profile)
    except (AttributeError, ImportError) as error:
        from .fallback_reasons import version_mismatch

        _warn(version_mismatch(first_line(error)))
    else:
        entries.update(ours)


@cache
def _with_our_tower(stock_class: Any, model_type: str, profile: CaptureConfig | None) -> type:
    mixins = [HeldTowerMethods] if MODEL_TYPES[model_type].holder else []

    class Model(*mixins, stock_class):  # type: ignore[misc]
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            refuse_two_sets_of_graphs(vllm_config)
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            replace_tower(self, model_type, profile, vllm_config)

    # vLLM looks some things up by the name of the class.
    Model.__name__ = Model.__qualname__ = stock_class.__name__
    return Model


def replace_tower(model: Any, model_type: str, profile: CaptureConfig | None, config: Any) -> None:
    from .fallback_reasons import fallback_reasons, version_mismatch
    from .tower import VllmTower

    held = MODEL_TYPES[model_type].held_modules
    try:
        stock, envs = getattr(model.model, held[0]) if held else model.visual, vllm.envs
        if type(stock).__name__ == "StageMissingLayer":
            return  # this process runs no tower: a later pipeline stage, or no pictures allowed
        if held:
            stock = HeldModules(model.model, held)
        try:
            adapter = adapter_of_model(model_type, config.model_config.hf_config)
        except ValueError as error:
            return _warn(f"its config is not supported ({error}); unset MM_ENCODER_GRAPHS")
        if reason := next(
            fallback_reasons(stock, adapter, config, envs.VLLM_BATCH_INVARIANT), None
        ):
            return _warn(reason)
        input_norm: Any = None if held else stock.input_norm
        arguments = adapter, input_norm, stock.device, stock.dtype
        capture = capture_config(profile, config, adapter.takes_tiles)
        options = {
            "dummy_weights": config.load_config.load_format == "dummy",
            "largest_image_tokens": _largest_frame_to_profile(adapter, config.model_config),
            "log_seconds": envs.VLLM_LOG_STATS_INTERVAL,
        }
    except AttributeError as error:
        return _warn(version_mismatch(first_line(error)))
    if getattr(config.compilation_config, "encoder_cudagraph_max_frames_per_batch", None):
        logger.info_once(
            "mm_encoder_graphs does not need encoder_cudagraph_max_frames_per_batch: "
            "a batch with more frames than a graph holds takes several replays"
        )
    model.visual = VllmTower(*arguments, capture, **options)
    # vLLM ignores a LoRA adapter's tower weights only in layers that it knows, so skip ours.
    model.lora_skip_prefixes = [*getattr(model, "lora_skip_prefixes", ()), "visual."]
    for name in held:
        delattr(model.model, name)
        model.lora_skip_prefixes.append(f"model.{name}.")


def _largest_frame_to_profile(adapter: Adapter, model_config: Any) -> int:
    if adapter.takes_tiles or model_config.multimodal_config.skip_mm_profiling:
        return 0
    from vllm.multimodal import MULTIMODAL_REGISTRY

    return MULTIMODAL_REGISTRY.get_processing_info(model_config).get_max_image_tokens()


def _warn(reason: str) -> None:
    logger.warning_once("mm_encoder_graphs keeps vLLM's own vision tower: %s", reason)
