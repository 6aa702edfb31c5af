"""Put our tower into a model that SGLang has built, or log why the stock tower stays."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import Any

from sglang.srt.runtime_context import get_disagg, get_exec, get_model, get_parallel

from ...adapters import MODEL_TYPES, adapter_for
from ...engine.config import CaptureConfig
from ...errors import first_line
from ..serving import LOAD_FORMATS, interface_differences, tower_fallback_reasons
from . import STATS_SECONDS, logger, version_mismatch, warn_of_stock_tower
from .tower import SglangTower

MODEL_TYPE_OF = {
    record.architecture: name
    for name, record in MODEL_TYPES.items()
    if "sglang" in record.served_by
}


def replace_tower(
    model: Any, profile: CaptureConfig | None, model_config: Any, load_config: Any
) -> None:
    try:
        if reason := _why_tower_is_unused(model, model_config):
            return logger.info("mm_encoder_graphs has nothing to do here: %s", reason)
        if (model_type := MODEL_TYPE_OF.get(type(model).__name__)) is None:
            return warn_of_stock_tower(
                f"it supports {', '.join(MODEL_TYPE_OF)}, not {type(model).__name__}"
            )
        try:
            adapter = adapter_for(model_type, _vision_fields(model_config.hf_config))
        except ValueError as error:
            return warn_of_stock_tower(f"its config is not supported ({error})")
        stock = model.visual
        load_format = getattr(load_config.load_format, "value", load_config.load_format)
        for reasons in (
            _settings_fallback_reasons(load_format),
            tower_fallback_reasons(stock, stock.device),
            map(version_mismatch, interface_differences(stock, adapter.spec)),
        ):
            if reason := next(reasons, None):
                return warn_of_stock_tower(reason)
        arguments = adapter, stock.device, stock.dtype, profile or CaptureConfig()
        runs_on_every_rank = get_parallel().attn_tp_size > 1 and not getattr(
            model, "use_data_parallel", False
        )
    except AttributeError as error:
        return warn_of_stock_tower(version_mismatch(first_line(error)))
    log_seconds = STATS_SECONDS if logging.root.isEnabledFor(logging.INFO) else math.inf
    tower = SglangTower(*arguments, dummy_weights=load_format == "dummy", log_seconds=log_seconds)
    tower.install(model)
    if runs_on_every_rank and hasattr(model, "use_data_parallel"):
        logger.info(
            "mm_encoder_graphs encodes every picture on every rank; "
            "--mm-enable-dp-encoder shares them out"
        )


def _why_tower_is_unused(model: Any, model_config: Any) -> str | None:
    if not model_config.is_multimodal or getattr(model, "visual", True) is None:
        return f"this {type(model).__name__} takes no pictures"
    if model_config.is_draft_model:
        return "this is the draft model"
    if get_parallel().pp_rank > 0:
        return "only the first pipeline stage runs the vision tower"
    roles = get_disagg()
    if roles.disaggregation_mode == "decode" and not roles.enable_pd_role_switch:
        return "under --disaggregation-mode decode, the prefill servers run the vision tower"
    if roles.language_only and not roles.enable_adaptive_dispatch_to_encoder:
        return "under --language-only, the encoder servers run the vision tower"
    return None


def _vision_fields(config: Any) -> dict[str, Any]:
    """The vision config as a dict, since SGLang's classes lack some of transformers' defaults."""
    fields = config.vision_config.to_dict()
    # On a CPU, SGLang pads sizes for its layers, and keeps the checkpoint's as `original_*`.
    unpadded = {k.removeprefix("original_"): v for k, v in fields.items() if "original_" in k}
    return fields | unpadded


def _settings_fallback_reasons(load_format: object) -> Iterator[str]:
    """Server settings that rule our tower out. Each reason ends with what the user can change."""
    settings, loading = get_exec(), get_model()
    if settings.features.enable_memory_saver:
        yield "releasing memory would discard what the graphs point at; drop --enable-memory-saver"
    if settings.deterministic.enable_deterministic_inference:
        yield (
            "an item's last bits depend on the graph that it ran in; "
            "drop --enable-deterministic-inference and --rl-on-policy-target"
        )
    if settings.graph.cuda_graph_persistence:
        yield "the archive would not hold our graphs; drop --cuda-graph-persistence"
    if loading.is_startup_weight_load_overlap:
        yield "capture would come before the weights; use --startup-weight-load-mode serial"
    if loading.weight_cache_mode != "off":
        yield "the weight cache holds SGLang's own layout; use --weight-cache-mode off"
    if loading.remote_instance_weight_loader_start_seed_via_transfer_engine:
        yield (
            "other instances would copy weights in SGLang's own layout; "
            "drop --remote-instance-weight-loader-start-seed-via-transfer-engine"
        )
    if load_format not in LOAD_FORMATS:
        yield f"--load-format {load_format} restores SGLang's own layout; use --load-format auto"
