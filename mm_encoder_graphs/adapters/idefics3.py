"""Idefics3 and SmolVLM: tiles and an overview of each picture, then pixel shuffle and a matrix."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..output import EncoderOutput
from ..tower.layers import Parts, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .records import ModelType, Processors
from .sizes import size_of
from .tiled import RAW_PIXELS, TableStem, TiledAdapter, Tiles, block_names, in_raster_order

_TOWER = "vision_model."


class BucketStem(TableStem):
    def _raster_ids(self, side: int, device: torch.device) -> Tensor:
        """Patches find their row by fp32 fractions, whose rounding moves a few at some sides.

        The rounding differs between devices, so this runs where transformers would run it.
        """
        step = 1.0 / torch.tensor(side, dtype=torch.float32, device=device)
        fractions = torch.arange(side, dtype=torch.float32, device=device) * step
        boundaries = torch.arange(1 / side, 1.0, 1 / side, dtype=torch.float32, device=device)
        buckets = torch.bucketize(fractions, boundaries, right=True)
        return (buckets[:, None] * side + buckets).flatten()


class Connector:
    """A token's rows are adjacent, so pixel shuffle is a view."""

    def __init__(self, source: WeightSource) -> None:
        self._spec = spec = source.spec
        self._norm = source.norm(f"{_TOWER}post_layernorm", spec.width)
        shape = spec.out_width, spec.width * spec.merge**2
        self._weight = source.tensor("connector.modality_projection.proj.weight", shape)

    def __call__(self, run: Run, out: Tensor) -> None:
        torch.mm(run.norm(self._norm).view(len(out), -1), self._weight.T, out=out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return in_raster_order(scratch.normed[:rows], self._spec)


class Idefics3Adapter(TiledAdapter):
    name_starts = (_TOWER, "connector.")
    top_keys, pixel_options = ("scale_factor",), ("max_pixels",)
    implies_its_head = True

    def _read_spec(self, config: Any) -> TowerSpec:
        return self._tower_spec(
            config.vision_config,
            out_width=size_of(config.text_config, "hidden_size"),
            merge=size_of(config, "scale_factor"),
        )

    def processor_classes(self, kind: str) -> tuple[str, ...]:
        return tuple(record.processors.image_class for record in RECORDS)

    def default_settings(self, kind: str) -> dict[str, Any]:
        side = self.config.vision_config.image_size
        return {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": 4 * side}}

    @staticmethod
    def cut_tiles(processor: Any, picture: Tensor, max_pixels: int | None) -> Tiles:
        """`max_pixels` shortens the longest edge, tile by tile, until the tiles' area fits."""
        options: dict[str, Any] = {"return_row_col_info": True, **RAW_PIXELS}
        if max_pixels is not None:
            side, size = processor.max_image_size["longest_edge"], picture.shape[1:]
            if not (edge := processor.do_resize and processor.size.longest_edge):
                raise ValueError("max_pixels needs settings that resize to a longest_edge")
            while edge > side:
                asked = {"size": {"longest_edge": edge}}
                _, rows, columns = processor.get_number_of_image_patches(*size, asked)
                if rows * columns * side**2 <= max_pixels:
                    break
                edge = (edge - 1) // side * side
                options["size"] = {"longest_edge": edge}
        batch = processor(picture, input_data_format="channels_first", **options)
        return Tiles(batch["pixel_values"][0], (batch["rows"][0][0], batch["cols"][0][0]))

    @staticmethod
    def described_for_prompts(processor: Any, images: Sequence[EncoderOutput]) -> dict[str, Any]:
        layouts = [image.origins[0].tiles for image in images]
        if None in layouts:
            raise ValueError(
                f"image {layouts.index(None)} does not say how its tiles lie, which the prompt "
                "needs; encode the picture itself, with encode_images"
            )
        rows, columns = zip(*layouts, strict=True) if layouts else ((), ())
        return {"rows": [rows], "cols": [columns]}

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        hidden = stock.vision_model(pixels, **options).last_hidden_state
        return stock.connector(hidden).flatten(0, 1)


RECORDS = tuple(
    ModelType(
        name,
        Idefics3Adapter,
        Parts(partial(BucketStem, prefix=_TOWER), block_names(_TOWER), Connector),
        Processors(
            f"{classes}Processor",
            f"{classes}ImageProcessor",
            defaults_for=name,
            also_fits=("Idefics3Processor", "SmolVLMProcessor"),
        ),
        transformers_tower=f"{classes}VisionTransformer",
        architecture=f"{classes}ForConditionalGeneration",
        config_path=(),
        holder=f"{classes}Model",
        held_modules=("vision_model", "connector"),
        vllm_modules=("model.vision_model", "model.connector"),
        served_by=("vllm",),
    )
    for name, classes in (("idefics3", "Idefics3"), ("smolvlm", "SmolVLM"))
)
