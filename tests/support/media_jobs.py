"""Run `encode` on a small model, and hold its outputs against transformers."""

from functools import cache

import transformers

from mm_encoder_graphs import cli, load_output
from tests.support.media_files import noise
from tests.support.models import assert_matches, expected

# Qwen2-VL enlarges a small picture least, which keeps these tests quick.
MODEL_TYPE = "qwen2_vl"


def encode(model, *arguments, out="out"):
    defaults = ["--device", "cpu", "--out", str(out)]
    return cli.main(["encode", str(model), *defaults, *map(str, arguments)])


@cache
def _stock_result(seed):
    size = {"shortest_edge": 3136, "longest_edge": 1003520}
    inputs = transformers.Qwen2VLImageProcessor(size=size)(noise(seed), return_tensors="pt")
    return expected(MODEL_TYPE, inputs["pixel_values"], inputs["image_grid_thw"])


def assert_holds(path, seed):
    """The file is the result of `write_image(..., seed)`."""
    assert_matches(load_output(path), _stock_result(seed))


def assert_outputs(out, seeds):
    """Exactly these outputs, given as a seed for each name without its suffix."""
    found = {str(path.relative_to(out)) for path in out.rglob("*.safetensors") if path.is_file()}
    assert found == {f"{name}.safetensors" for name in seeds}
    for name, seed in seeds.items():
        assert_holds(out / f"{name}.safetensors", seed)
