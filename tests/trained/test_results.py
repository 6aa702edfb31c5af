"""Trained SmolVLM and SigLIP against transformers, from real files on.

A tile of SmolVLM takes seconds on a CPU, so its pictures are narrow or small, which gives few.
"""

import pytest
import torch
import transformers
from PIL import Image

from mm_encoder_graphs import (
    CaptureConfig,
    VisionEncoder,
    accelerate,
    save_output,
    transformers_inputs,
)
from tests.support.models import errors, stacked
from tests.support.tiled_models import features, tiles_of
from tests.support.trained import SIGLIP, SMOLVLM, photo, trained_folder

pytestmark = pytest.mark.trained
PHOTOS = ["chelsea.png", "rocket.jpg", "text.png", "logo.png", "retina.jpg", "coffee.png"]


def stock(name, dtype=torch.float32):
    auto = transformers.AutoModel if name == SIGLIP else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(trained_folder(name), dtype=dtype)


def stock_tiles(name, paths, **options):
    processor = transformers.AutoProcessor.from_pretrained(trained_folder(name)).image_processor
    return torch.cat([tiles_of(processor, Image.open(path), **options) for path in paths])


def test_siglip_matches_in_fp32_from_the_file_on_and_under_accelerate():
    paths, model = list(map(photo, PHOTOS)), stock(SIGLIP)
    wanted = features(model, tiles := stock_tiles(SIGLIP, paths))
    with VisionEncoder.from_pretrained(trained_folder(SIGLIP), "cpu") as encoder:
        assert errors(stacked(encoder.encode_images(paths)), wanted).max() <= 1e-4
    with accelerate(model, CaptureConfig([4], recorder="tape"), strict=True) as encoder:
        assert errors(features(model, tiles), wanted).max() <= 1e-4
        assert encoder.stats().replays == 2


@pytest.mark.parametrize("name", [SMOLVLM, SIGLIP])
def test_bf16_is_as_near_to_fp32_as_transformers(name):
    """On a CPU both round at the same places, so their errors differ only by chance."""
    paths, ours, theirs = list(map(photo, PHOTOS)), {}, {}
    if name == SMOLVLM:
        paths, ours, theirs = paths[:1], {"max_pixels": 512**2}, {"size": {"longest_edge": 512}}
    tiles = stock_tiles(name, paths, **theirs)
    exact = features(stock(name), tiles)
    with VisionEncoder.from_pretrained(trained_folder(name), "cpu", "bf16") as encoder:
        our_error = errors(stacked(encoder.encode_images(paths, **ours)), exact).mean()
    assert our_error <= 1.1 * errors(features(stock(name, torch.bfloat16), tiles), exact).mean()


def test_smolvlm_gives_one_text_stock_accelerated_and_from_stored_results(tmp_path):
    model = stock(SMOLVLM)
    processor = transformers.AutoProcessor.from_pretrained(
        trained_folder(SMOLVLM), size={"longest_edge": 1024}, padding_side="left"
    )
    Image.open(photo("chelsea.png")).crop((0, 40, 451, 260)).save(cat := tmp_path / "cat.jpg")
    pictures, questions = [[Image.open(cat)], []], ["What animal is this?", "Name a colour."]
    prompts = [
        processor.apply_chat_template(
            [
                {
                    "role": "user",
                    "content": [
                        *[{"type": "image"}] * len(own),
                        {"type": "text", "text": question},
                    ],
                }
            ],
            add_generation_prompt=True,
        )
        for own, question in zip(pictures, questions, strict=True)
    ]

    def answers(inputs):
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :])

    inputs = processor(text=prompts, images=pictures, padding=True, return_tensors="pt")
    tokens_of_tiles = []
    connector = model.model.connector
    with connector.register_forward_hook(lambda *call: tokens_of_tiles.append(call[-1])):
        wanted = answers(inputs)
    assert "cat" in wanted[0].lower()

    config = CaptureConfig([64, 128], recorder="tape")
    with accelerate(model, config, processor=processor, strict=True) as encoder:
        assert answers(inputs) == wanted
        assert (encoder.stats().real_tokens, encoder.stats().eager_items) == (3 * 64, 0)

    with VisionEncoder.from_pretrained(trained_folder(SMOLVLM), "cpu") as encoder:
        out = encoder.encode_images([cat], max_pixels=1024**2)
    assert (out.grid_thw.tolist(), out.origins[0].tiles) == ([[3, 32, 32]], (1, 2))
    assert errors(out.embeddings, tokens_of_tiles[0].flatten(0, 1)).max() <= 1e-4
    save_output(tmp_path / "out", out)
    stored = transformers_inputs(processor, prompts, images=[tmp_path / "out"], model=model)
    assert answers(stored) == wanted
