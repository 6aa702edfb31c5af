"""Put our tower into vLLM's model classes. This is the only file that imports vLLM.

The engine and its kernels are imported only where a model is built, and not in vLLM's front end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import vllm
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from ...adapters import MODEL_TYPES, adapter_of_model
from ...adapters.base import Adapter
from ...engine.config import ENV_VAR, CaptureConfig
from ...errors import first_line

logger = init_logger("vllm.mm_encoder_graphs")

MODEL_TYPE_OF = {
    record.architecture: name for name, record in MODEL_TYPES.items() if "vllm" in record.served_by
}
_towers: WeakSet[Any] = WeakSet()  # ours, in this process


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
        from vllm.model_executor.model_loader.base_loader import BaseModelLoader

        # Check that vLLM has this hook, which makes the tower capture before the memory profile.
        from vllm.model_executor.model_loader.weight_utils import (
            finalize_model_weights,  # noqa: F401
        )
        from vllm.ray.ray_env import DEFAULT_ENV_VAR_PREFIXES

        entries, ours = vllm.ModelRegistry.models, {}
        for architecture in MODEL_TYPE_OF.keys() & entries.keys():
            entry = entries[architecture]
            stock = entry.stock if isinstance(entry, RegistryEntry) else entry
            ours[architecture] = RegistryEntry(stock, MODEL_TYPE_OF[architecture], profile)
        # Under --data-parallel-backend ray, an engine gets only the variables that vLLM lists.
        DEFAULT_ENV_VAR_PREFIXES.add(ENV_VAR)
        if vllm.envs.VLLM_ENABLE_STARTUP_PLAN:
            from vllm.v1.worker import startup_plan

            _wrap(startup_plan, "compute_plan_fingerprint", _fingerprint_with_towers)
        _wrap(BaseModelLoader, "create_model", _report_other_model)
    except (AttributeError, ImportError) as error:
        from .settings import version_mismatch

        _warn(version_mismatch(first_line(error)))
    else:
        entries.update(ours)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Have `hook` called in place of a function, with that function as its first argument."""
    if (stock := getattr(owner, name)).__module__ != __name__:  # plug-ins may be loaded twice
        setattr(owner, name, lambda *arguments, **options: hook(stock, *arguments, **options))


def _fingerprint_with_towers(compute: Callable[..., str], *arguments: Any, **options: Any) -> str:
    """A start-up plan fixes the KV cache's size, so it holds only beside the same graphs.

    `additional_config` is in the fingerprint too, but would also discard vLLM's compiled code.
    """
    ours = sorted(tower.fingerprint() for tower in _towers)
    return "-".join([compute(*arguments, **options), *ours])


def _report_other_model(
    create: Callable[..., Any],
    loader: Any,
    vllm_config: Any,
    model_config: Any,
    *rest: Any,
    **more: Any,
) -> Any:
    """Say so if the model that vLLM has built is not of one of our classes."""
    model = create(loader, vllm_config, model_config, *rest, **more)
    if not isinstance(model, ServedModel) and model_config.runner_type != "draft":
        name = type(model).__name__
        if model_config.is_multimodal_model:
            _warn(f"it supports {', '.join(MODEL_TYPE_OF)}, not {name}")
        else:
            _say_unused(f"this {name} takes no pictures")
    return model


class ServedModel:
    """Marks the classes that try to replace their tower, and report the outcome themselves."""


@cache
def _with_our_tower(stock_class: Any, model_type: str, profile: CaptureConfig | None) -> type:
    mixins = [HeldTowerMethods] if MODEL_TYPES[model_type].holder else []

    class Model(*mixins, stock_class, ServedModel):  # type: ignore[misc]
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            from .settings import refuse_two_sets_of_graphs

            refuse_two_sets_of_graphs(vllm_config)
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            replace_tower(self, model_type, profile, vllm_config)

    # vLLM looks some things up by the name of the class.
    Model.__name__ = Model.__qualname__ = stock_class.__name__
    return Model


def replace_tower(model: Any, model_type: str, profile: CaptureConfig | None, config: Any) -> None:
    from .settings import reason_of_any_rank, version_mismatch

    held = MODEL_TYPES[model_type].vllm_paths
    try:
        stock = model.get_submodule(held[0]) if held else model.visual
        if type(stock).__name__ == "StageMissingLayer":
            return _say_unused("this is a later pipeline stage, or the server takes no pictures")
        build = _builder_or_reason(model, model_type, profile, config)
    except AttributeError as error:
        build = version_mismatch(first_line(error))
    reason, ranks = build if isinstance(build, str) else "", get_tp_group()
    if is_split := ranks.world_size > 1 and not getattr(model, "use_data_parallel", False):
        reason = reason_of_any_rank(reason, ranks.cpu_group)
    if reason or isinstance(build, str):
        return _warn(reason)
    if getattr(config.compilation_config, "encoder_cudagraph_max_frames_per_batch", None):
        logger.info_once(
            "mm_encoder_graphs does not need encoder_cudagraph_max_frames_per_batch: "
            "a batch with more frames than a graph holds takes several replays"
        )
    tower = build()
    for path in held:
        parent, _, name = path.rpartition(".")
        delattr(model.get_submodule(parent), name)
    model.visual = tower
    _towers.add(model.visual)
    if is_split and hasattr(model, "use_data_parallel"):
        # Each rank has the whole tower, so one encodes a picture and the others gather it. All
        # then hold the same bits, even with other kernels, and prune the same video tokens.
        model.use_data_parallel = True
    # vLLM ignores a LoRA adapter's tower weights only in layers that it knows, so skip ours.
    skipped = ("visual", *held, *MODEL_TYPES[model_type].held_modules)
    model.lora_skip_prefixes = [
        *getattr(model, "lora_skip_prefixes", ()),
        *(f"{x}." for x in skipped),
    ]


def _builder_or_reason(
    model: Any, model_type: str, profile: CaptureConfig | None, config: Any
) -> Callable[[], nn.Module] | str:
    """A function that builds our tower, or the reason why this rank cannot use one."""
    from .settings import capture_config, fallback_reasons
    from .tower import VllmTower

    held = MODEL_TYPES[model_type].vllm_paths
    stock: Any = HeldModules(model, held) if held else model.visual
    try:
        adapter = adapter_of_model(model_type, config.model_config.hf_config)
    except ValueError as error:
        return f"its config is not supported ({error}); unset {ENV_VAR}"
    if reason := next(fallback_reasons(stock, adapter, config, vllm.envs.VLLM_BATCH_INVARIANT), ""):
        return reason
    return partial(
        VllmTower,
        adapter,
        _input_norm_of(stock, model, held[0]) if held else stock.input_norm,
        stock.device,
        stock.dtype,
        capture_config(profile, config, adapter.takes_tiles),
        dummy_weights=config.load_config.load_format == "dummy",
        largest_image_tokens=_largest_frame_to_profile(adapter, config.model_config),
        log_seconds=vllm.envs.VLLM_LOG_STATS_INTERVAL,
    )


def _input_norm_of(stock: nn.Module, model: nn.Module, tower_path: str) -> nn.Module | None:
    """It lies in a held tower or beside it. Without one, the processor has normalised."""
    places = (*stock.modules(), model.get_submodule(tower_path.rpartition(".")[0]))
    return next((x for place in places if (x := getattr(place, "input_norm", None))), None)


def _largest_frame_to_profile(adapter: Adapter, model_config: Any) -> int:
    # A held tower takes no videos, so the profile itself runs its largest image.
    if adapter.record.holder or model_config.multimodal_config.skip_mm_profiling:
        return 0
    from vllm.multimodal import MULTIMODAL_REGISTRY

    return MULTIMODAL_REGISTRY.get_processing_info(model_config).get_max_image_tokens()


def _warn(reason: str) -> None:
    logger.warning_once("mm_encoder_graphs keeps vLLM's own vision tower: %s", reason)


def _say_unused(reason: str) -> None:
    logger.info_once("mm_encoder_graphs has nothing to do here: %s", reason)


class HeldModules(nn.Module):
    """vLLM's tower and head as one module, for the checks that a lone tower gets."""

    def __init__(self, holder: nn.Module, paths: Sequence[str]) -> None:
        super().__init__()
        for path in paths:
            self.add_module(path.rpartition(".")[2], holder.get_submodule(path))
        weight = next(self.parameters())
        self.device, self.dtype = weight.device, weight.dtype


class HeldTowerMethods:
    """Comes before the class of a model whose head lies beside its tower.

    Our module takes the place of both, as `visual`. Without it, the model has kept its own.
    """

    visual: Any

    @property
    def _has_our_tower(self) -> bool:
        return getattr(self, "visual", None) in _towers

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        if self._has_our_tower:
            weights = _named_for_visual(weights, self.visual.encoder.adapter)
        return super().load_weights(weights)  # type: ignore[misc]

    def _process_image_input(self, image_input: Any) -> Sequence[Tensor]:
        if image_input["type"] == "image_embeds" or not self._has_our_tower:
            return super()._process_image_input(image_input)  # type: ignore[misc]
        from .tower import pixels_and_grids

        adapter = self.visual.encoder.adapter
        pixels, grids = pixels_and_grids(vars(image_input), adapter)
        return self.visual(pixels, grids).split(list(map(adapter.spec.tokens, grids)))


def _named_for_visual(
    weights: Iterable[tuple[str, Tensor]], adapter: Adapter
) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in weights:
        if not (stored := key.removeprefix("model.")).startswith(adapter.name_starts):
            yield key, tensor
        elif name := adapter.weight_name(stored):
            yield f"visual.{name}", tensor
