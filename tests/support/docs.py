"""The Python blocks of the README and the docs, and a folder with the files that they name."""

import re
from pathlib import Path

from mm_encoder_graphs import VisionEncoder, save_output
from tests.support import tiled_models
from tests.support.media_files import clip, write_image, write_video

ROOT = Path(__file__).parents[2]


def code_blocks(page, language="python"):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def write_example_files(folder, checkpoint):
    """A folder that is named like a hub model takes its place, so the blocks run unchanged."""
    for owner in ("Qwen", "HuggingFaceTB", "google"):
        (folder / owner).mkdir()
    tiled_models.save(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    tiled_models.save(folder / "google/siglip-base-patch16-224", "siglip")
    (folder / "Qwen/Qwen3-VL-2B-Instruct").symlink_to(checkpoint)
    cat = write_image(folder / "cat.jpg", height=320, width=480, format="JPEG")
    write_image(folder / "page.png", height=128, width=96)
    write_image(folder / "report.pdf", height=30, width=600, format="PDF")
    write_video(folder / "talk.mp4", clip(20, 64, 96))
    (folder / "out").mkdir()
    with VisionEncoder.from_pretrained(checkpoint, "cpu") as encoder:
        out = encoder.encode_images([cat])
    save_output(folder / "out/cat.jpg.safetensors", out, {"source": str(cat)})
