"""What vLLM's settings mean for our tower: its budgets, or a fallback. This imports no vLLM."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import count
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ...adapters.base import Adapter
from ...engine.config import ENV_VAR, PATCHES_PER_TOKEN, CaptureConfig
from ...tower.limits import MAX_TOKENS
from ..serving import LOAD_FORMATS, interface_differences, tower_fallback_reasons

RELEASES = "0.35 or 0.36"
WEIGHT_TRANSFERS = ("nccl", "ipc")
RANK_SECONDS = 300  # to wait for another rank to build its model, which reads no weights yet
_MODEL_NUMBERS = count()  # the ranks build the same models in the same order


def refuse_two_sets_of_graphs(vllm_config: Any) -> None:
    if getattr(vllm_config.compilation_config, "cudagraph_mm_encoder", False):
        raise ValueError(
            f"{ENV_VAR} and vLLM's cudagraph_mm_encoder both capture the vision encoder. "
            f"Take cudagraph_mm_encoder out of --compilation-config, or unset {ENV_VAR}"
        )


def capture_config(
    profile: CaptureConfig | None, vllm_config: Any, takes_tiles: bool = False
) -> CaptureConfig:
    """The profile, overridden by those of vLLM's encoder graph settings that the user set."""
    given, config = vllm_config.compilation_config, profile or CaptureConfig()
    largest = given.encoder_cudagraph_max_token_budget
    # vLLM does not record whether the user passed the default value explicitly. So that an explicit
    # value is never ignored, vLLM's default applies here too, unless there is a profile.
    is_default = largest == type(given).encoder_cudagraph_max_token_budget
    changes: dict[str, Any] = {}
    if budgets := given.encoder_cudagraph_token_budgets:
        changes = {"token_budgets": budgets, "item_tokens": None, "max_tokens": None}
    elif profile is None or not is_default:
        if largest is None:  # "up to the model's largest budget"
            step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
            # The user did not choose this value, so it is clamped and never refused. The limit is
            # halved because rounding up by `max_items` may nearly double a budget.
            largest = min(step_tokens, vllm_config.model_config.max_model_len, MAX_TOKENS // 2)
        changes = {"token_budgets": None, "item_tokens": None, "max_tokens": largest}
        if is_default and takes_tiles:  # the default is meant for tokens of a few patches each
            changes |= {"max_tokens": None, "max_patches": largest * PATCHES_PER_TOKEN}
    if max_items := given.encoder_cudagraph_max_vision_items_per_batch:
        changes["max_items"] = max_items
    try:
        return replace(config, **changes)
    except ValueError as error:
        raise ValueError(f"vLLM's encoder_cudagraph settings do not fit: {error}") from None


def version_mismatch(difference: object) -> str:
    return f"this vLLM differs from the one supported ({difference}); use vLLM {RELEASES}"


def fallback_reasons(
    stock: Any, adapter: Adapter, config: Any, batch_invariant: bool
) -> Iterator[str]:
    """Why vLLM's own tower must stay. Each reason ends with what the user can change.

    They come lazily, since a quantised tower also fails the shape checks.
    """
    yield from _settings_fallback_reasons(config, batch_invariant)
    yield from tower_fallback_reasons(stock, device := torch.device(config.device_config.device))
    if any(
        weight.device.type != device.type or getattr(weight, "_vllm_is_uva_offloaded", False)
        for weight in stock.parameters()
    ):
        yield "the tower is offloaded; limit --cpu-offload-params to the language model"
    if not adapter.record.holder:
        yield from map(version_mismatch, interface_differences(stock, adapter.spec))
    weights = sum(map(_weights_on_all_ranks, stock.modules()))
    wanted = sum(map(math.prod, adapter.weight_shapes().values()))
    if weights != wanted:
        yield version_mismatch(f"its tower has {weights:,} weights, not {wanted:,}")


def _weights_on_all_ranks(module: Any) -> int:
    if hasattr(module, "output_size"):  # a linear layer, of which this rank may hold a part
        return module.output_size * (module.input_size + (module.bias is not None))
    return sum(weight.numel() for weight in module.parameters(recurse=False))


def reason_of_any_rank(reason: str, ranks: ProcessGroup) -> str:
    """Why the ranks that split vLLM's tower must keep it, or "" if none has a reason.

    A rank that kept it alone would pair its tower's all-reduces with the language model's on the
    others. This is no collective itself, since a rank without the plug-in would never join it.
    """
    store, prefix = ranks.get_group_store(), f"mm_encoder_graphs/{next(_MODEL_NUMBERS)}"
    store.set(f"{prefix}/{ranks.rank()}", reason)
    if reason:
        return reason
    for rank in range(ranks.size()):
        try:
            store.wait([f"{prefix}/{rank}"], timedelta(seconds=RANK_SECONDS))
        except RuntimeError as error:  # a file store has no class of its own for a timeout
            raise RuntimeError(
                f"mm_encoder_graphs has not heard from tensor-parallel rank {rank} in "
                f"{RANK_SECONDS} s; install it and set {ENV_VAR} on every node, or on none"
            ) from error
        if reason := store.get(f"{prefix}/{rank}").decode():
            return f"on rank {rank}, {reason}"
    return ""


def _settings_fallback_reasons(config: Any, batch_invariant: bool) -> Iterator[str]:
    model, multimodal = config.model_config, config.model_config.multimodal_config
    if config.lora_config is not None and config.lora_config.enable_tower_connector_lora:
        yield "the tower takes LoRA adapters; merge them and drop --enable-tower-connector-lora"
    if model.enable_sleep_mode or model.enable_cumem_allocator:
        yield (
            "sleep mode would discard memory that the graphs point at; "
            "drop --enable-sleep-mode and --enable-cumem-allocator"
        )
    if multimodal.mm_encoder_attn_dtype is not None:
        yield "the tower's attention is quantised; drop --mm-encoder-attn-dtype"
    if config.compilation_config.compile_mm_encoder:
        yield "it is to be compiled; take compile_mm_encoder out of --compilation-config"
    if batch_invariant:
        yield "an item's last bits depend on the graph that it ran in; unset VLLM_BATCH_INVARIANT"
    if (load_format := config.load_config.load_format) not in (*LOAD_FORMATS, "hf"):
        yield f"--load-format {load_format} restores vLLM's own layout; use --load-format auto"
    transfer = config.weight_transfer_config
    if transfer is not None and transfer.backend not in WEIGHT_TRANSFERS:
        yield f"the {transfer.backend} weight transfer writes vLLM's own layout; use nccl or ipc"
    if config.parallel_config.enable_elastic_ep:
        yield "new ranks would copy weights in vLLM's own layout; drop --enable-elastic-ep"
