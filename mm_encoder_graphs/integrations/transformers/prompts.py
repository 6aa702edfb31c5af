"""Prompts for results: check their placeholders, expand those from the grids, and tokenize."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from transformers.video_utils import VideoMetadata

from ...adapters.base import ModelType
from ...output import EncoderOutput
from ..results import frame_times


def checked_prompts(text: Any) -> list[str]:
    is_batch = isinstance(text, Iterable) and not isinstance(text, str | Mapping | Set)
    prompts = list(text) if is_batch else [text]
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError(
            "text must be a string or a list of strings; for chat messages, pass "
            "processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)"
        )
    return prompts


def check_placeholders(processor: Any, prompts: list[str], kind: str, counts: list[int]) -> None:
    """`counts` are the numbers of items: one for each prompt, or any that add up to the total."""
    token = getattr(processor, f"{kind}_token")
    found = [prompt.count(token) for prompt in prompts]
    cases = [("the text", sum(found), sum(counts))]
    if len(counts) == len(prompts):
        cases += [(f"prompt {index}", found[index], count) for index, count in enumerate(counts)]
    for where, placeholders, given in cases:
        if placeholders != given:
            raise ValueError(
                f"{where} has {placeholders} {kind} placeholders ({token}), but {given} {kind}s "
                f"were given; write one for each {kind}, not one for each of its tokens"
            )


def tokenize(
    processor: Any,
    prompts: list[str],
    media: dict[str, list[EncoderOutput]],
    record: ModelType,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Tokenize, with placeholders expanded by the processor, since releases differ in the form."""
    described, videos = record.adapter.described_for_prompts(media["image"]), media.get("video", [])
    described["video_grid_thw"] = [video.grid_thw[0] for video in videos]
    if record.processors.time_input == "timestamps":
        times = [frame_times(video, index).tolist() for index, video in enumerate(videos)]
        # At one frame a second, a frame's index is its time.
        described["video_metadata"] = [VideoMetadata(len(t), 1, frames_indices=t) for t in times]
    expanded, _ = processor.get_text_with_replacements(
        prompts,
        [processor.replace_image_token(described, index) for index in range(len(media["image"]))],
        [processor.replace_video_token(described, index) for index in range(len(videos))],
    )
    defaults = {"padding": len(prompts) > 1, "return_token_type_ids": False, "return_tensors": "pt"}
    options = defaults | _checked_options(processor.tokenizer, options)
    data = dict(processor.tokenizer(expanded, **options))
    for kind, items in media.items():
        kept = int((data["input_ids"] == getattr(processor, f"{kind}_token_id")).sum())
        if kept != (tokens := sum(len(item.embeddings) for item in items)):
            raise ValueError(
                f"the tokenizer kept {kept} of the {tokens} {kind} tokens; "
                "raise max_length, or turn truncation off"
            )
    if not record.takes_tiles:  # these models find their rotary positions by the tokens' types
        types = processor.create_mm_token_type_ids(data["input_ids"])
        data["mm_token_type_ids"] = torch.tensor(types)
    return data


def _checked_options(tokenizer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Refuse unknown options, which a tokenizer would silently ignore."""
    options = {name: value for name, value in given.items() if name != "text_kwargs"}
    options |= given.get("text_kwargs", {})
    if unknown := options.keys() - inspect.signature(tokenizer).parameters.keys():
        raise ValueError(
            f"{', '.join(sorted(unknown))}: not an option of the tokenizer; "
            "a picture's size and a video's frames are set when they are encoded"
        )
    if options.get("return_tensors", "pt") != "pt":
        raise ValueError("return_tensors must be 'pt', as the embeddings are torch's")
    return options
