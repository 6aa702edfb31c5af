"""Why a server has to keep vLLM's own tower. This does not import vLLM.

Each reason ends with what the user can change.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from ...adapters.base import Adapter
from ..serving.fallback_reasons import interface_differences, tower_fallback_reasons

TESTED_RELEASE = "0.35.0"
# These hand the checkpoint's tensors to `load_weights`. The rest restore vLLM's own layout.
LOAD_FORMATS = (
    "auto",
    "hf",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
    "pt",
    "npcache",
    "mistral",
    "dummy",
)
WEIGHT_TRANSFERS = ("nccl", "ipc")


def version_mismatch(difference: object) -> str:
    return f"this vLLM differs from the one supported ({difference}); use vLLM {TESTED_RELEASE}"


def fallback_reasons(
    stock: Any, adapter: Adapter, config: Any, batch_invariant: bool
) -> Iterator[str]:
    """Yield the reasons lazily, since a sharded or quantised tower also fails the shape checks."""
    multimodal = config.model_config.multimodal_config
    is_sharded = config.parallel_config.tensor_parallel_size > 1 and (
        multimodal.mm_encoder_tp_mode != "data"
    )
    # vLLM has no data mode for towers that take tiles, so each rank gets the whole of ours.
    if is_sharded and not adapter.takes_tiles:
        yield "the tower's weights are sharded over the ranks; add --mm-encoder-tp-mode data"
    yield from _settings_fallback_reasons(config, batch_invariant)
    yield from tower_fallback_reasons(stock, device := torch.device(config.device_config.device))
    if any(
        weight.device.type != device.type or getattr(weight, "_vllm_is_uva_offloaded", False)
        for weight in stock.parameters()
    ):
        yield "the tower is offloaded; limit --cpu-offload-params to the language model"
    if not adapter.record.holder:
        yield from map(version_mismatch, interface_differences(stock, adapter.spec))
    if not is_sharded:
        yield from map(version_mismatch, _size_differences(stock, adapter))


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
    if (load_format := config.load_config.load_format) not in LOAD_FORMATS:
        yield f"--load-format {load_format} restores vLLM's own layout; use --load-format auto"
    transfer = config.weight_transfer_config
    if transfer is not None and transfer.backend not in WEIGHT_TRANSFERS:
        yield f"the {transfer.backend} weight transfer writes vLLM's own layout; use nccl or ipc"
    if config.parallel_config.enable_elastic_ep:
        yield "new ranks would copy weights in vLLM's own layout; drop --enable-elastic-ep"


def _size_differences(stock: Any, adapter: Adapter) -> Iterator[str]:
    weights = sum(weight.numel() for weight in stock.parameters())
    if weights != (wanted := sum(map(math.prod, adapter.weight_shapes().values()))):
        yield f"its tower has {weights:,} weights, not {wanted:,}"
