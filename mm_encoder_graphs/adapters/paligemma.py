"""PaliGemma: SigLIP's blocks on one tile, and a linear layer that makes each patch a token."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..tower.layers import Parts, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .records import ModelType, Processors
from .sizes import size_of
from .tiled import TableStem, TiledAdapter, block_names, in_raster_order

TOWER, PROJECTOR = "vision_tower.", "multi_modal_projector."
_IGNORED_LABEL = -100


class LinearProjector:
    def __init__(self, source: WeightSource) -> None:
        self._spec = spec = source.spec
        self._norm = source.norm(f"{TOWER}post_layernorm", spec.width)
        self._linear = source.linear(f"{PROJECTOR}linear", (spec.out_width, spec.width))

    def __call__(self, run: Run, out: Tensor) -> None:
        torch.addmm(self._linear.bias, run.norm(self._norm), self._linear.weight.T, out=out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return in_raster_order(scratch.normed[:rows], self._spec)


class ProjectedSiglipAdapter(TiledAdapter):
    """What PaliGemma shares with Gemma 3. Neither reads SigLIP's pooling head, if it has one."""

    name_starts, unread_starts = (TOWER, PROJECTOR), (f"{TOWER}head.",)
    old_names: ClassVar[Mapping[str, str]] = {f"{TOWER}vision_model.": TOWER}
    vision_types = ("siglip_vision_model",)
    implies_its_head = True

    @staticmethod
    def pooler_output(embeddings: Sequence[Tensor], frames: int) -> Any:
        return torch.cat(list(embeddings)).unflatten(0, (frames, -1))

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        hidden = stock.vision_tower(pixels, **options).last_hidden_state
        return stock.multi_modal_projector(hidden).flatten(0, 1)

    def tower_output(self, tower: Any, hidden: Tensor) -> dict[str, Any]:
        pooled = tower.head(hidden) if tower.use_head else None
        return {"last_hidden_state": hidden, "pooler_output": pooled}


class PaliGemmaAdapter(ProjectedSiglipAdapter):
    top_keys, prompt_options = ("projection_dim",), ("suffix",)

    def _read_spec(self, config: Any) -> TowerSpec:
        out_width = size_of(config, "projection_dim")
        return self._tower_spec(config.vision_config, out_width=out_width, merge=1)

    @staticmethod
    def tokenize(processor: Any, prompts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        """A prompt is a prefix, which attends both ways. `suffix` is the answer to train on."""
        tokenizer, options = processor.tokenizer, options | {"return_token_type_ids": True}
        if (suffix := options.pop("suffix", None)) is not None:
            answers = [suffix] if isinstance(suffix, str) else suffix
            options["text_pair"] = [answer + tokenizer.eos_token for answer in answers]
        parts = (prompt.rpartition(processor.image_token) for prompt in prompts)
        prefixes = [f"{start}{last}{tokenizer.bos_token}{text}\n" for start, last, text in parts]
        data = dict(tokenizer(prefixes, **options))
        labels = data["input_ids"].masked_fill(data["token_type_ids"] == 0, _IGNORED_LABEL)
        return data | {"labels": labels}


RECORDS = (
    ModelType(
        "paligemma",
        PaliGemmaAdapter,
        Parts(partial(TableStem, prefix=TOWER), block_names(TOWER), LinearProjector),
        Processors("PaliGemmaProcessor", "SiglipImageProcessor", defaults_for="paligemma"),
        transformers_tower="SiglipVisionModel",
        architecture="PaliGemmaForConditionalGeneration",
        config_path=(),
        holder="PaliGemmaModel",
        held_modules=("vision_tower", "multi_modal_projector"),
        served_by=("vllm",),
    ),
)
