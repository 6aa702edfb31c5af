"""A folder in diffusers' layout, with a small Qwen2-VL as its text encoder."""

import json

import transformers

from tests.support.models import tiny_model

MAX_PIXELS = 6 * 28**2
TEXT_ENCODER = ["transformers", "Qwen2VLForConditionalGeneration"]
PROCESSOR = ["transformers", "Qwen2VLProcessor"]


def save_processor(folder, max_pixels=MAX_PIXELS):
    size = {"shortest_edge": 28**2, "longest_edge": max_pixels}
    processor = transformers.Qwen2VLImageProcessor(size=size, image_mean=[0.1, 0.5, 0.9])
    processor.save_pretrained(folder)


def save_index(root, **components):
    index = {"_class_name": "QwenImageEditPipeline", "vae": ["diffusers", "AutoencoderKL"]}
    (root / "model_index.json").write_text(json.dumps(index | components))


def save_pipeline(root):
    tiny_model("qwen2_vl").save_pretrained(root / "text_encoder")
    (root / "vae").mkdir()
    (root / "vae" / "config.json").write_text('{"_class_name": "AutoencoderKL"}')
    save_index(root, text_encoder=TEXT_ENCODER, processor=PROCESSOR)
    save_processor(root / "processor")
