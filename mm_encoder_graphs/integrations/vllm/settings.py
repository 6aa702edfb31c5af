"""What to capture, from the profile and from vLLM's own settings. This does not import torch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...engine.config import PATCHES_PER_TOKEN, CaptureConfig
from ...tower.limits import MAX_TOKENS
from ..serving.switch import ENV_VAR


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
