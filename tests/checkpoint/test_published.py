"""published_configs.json holds values from the config files of the checkpoints that it names."""

import json
import re
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.bench.reference import transformers_tower
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from tests.support.models import VISION

PUBLISHED = json.loads(Path(__file__).with_name("published_configs.json").read_text())
# depth, width, head size, MLP width, output width, deepstack levels
SHAPES = {
    "qwen2-vl-2b": (32, 1280, 80, 5120, 1536, 0),
    "qwen2-vl-7b": (32, 1280, 80, 5120, 3584, 0),
    "qwen2.5-vl-3b": (32, 1280, 80, 3420, 2048, 0),
    "qwen2.5-vl-7b": (32, 1280, 80, 3420, 3584, 0),
    "qwen3-vl-2b": (24, 1024, 64, 4096, 2048, 3),
    "qwen3-vl-4b": (24, 1024, 64, 4096, 2560, 3),
    "qwen3-vl-8b": (27, 1152, 72, 4304, 4096, 3),
    "qwen3-vl-32b": (27, 1152, 72, 4304, 5120, 3),
    "qwen3-vl-30b-a3b": (27, 1152, 72, 4304, 2048, 3),
    "qwen3-vl-235b-a22b": (27, 1152, 72, 4304, 4096, 3),
    "qwen3.5-0.8b": (12, 768, 64, 3072, 1024, 0),
    "qwen3.5-4b": (24, 1024, 64, 4096, 2560, 0),
    "qwen3.5-9b": (27, 1152, 72, 4304, 4096, 0),
    "qwen3.5-27b": (27, 1152, 72, 4304, 5120, 0),
    "qwen3.5-35b-a3b": (27, 1152, 72, 4304, 2048, 0),
    "qwen3.5-122b-a10b": (27, 1152, 72, 4304, 3072, 0),
    "qwen3.5-397b-a17b": (27, 1152, 72, 4304, 4096, 0),
    "qwen3.6-35b-a3b": (27, 1152, 72, 4304, 2048, 0),
    "glm-4.1v-9b": (24, 1536, 128, 4096, 4096, 0),
    "glm-4.5v": (24, 1536, 128, 4096, 4096, 0),
    "glm-ocr": (24, 1024, 64, 4096, 1536, 0),
    "paddleocr-vl": (27, 1152, 72, 4304, 1024, 0),
    "mistral-small-3.1": (24, 1024, 64, 4096, 5120, 0),
    "gemma-3-4b": (27, 1152, 72, 4304, 2560, 0),
    "gemma-3-12b": (27, 1152, 72, 4304, 3840, 0),
    "gemma-3-27b": (27, 1152, 72, 4304, 5376, 0),
    "paligemma-3b-224": (27, 1152, 72, 4304, 2048, 0),
    "paligemma-3b-448": (27, 1152, 72, 4304, 2048, 0),
    "llava-1.5-7b": (23, 1024, 64, 4096, 4096, 0),
    "smolvlm-256m": (12, 768, 64, 3072, 576, 0),
    "smolvlm2-2.2b": (27, 1152, 72, 4304, 2048, 0),
    "siglip-base-224": (12, 768, 64, 3072, 768, 0),
    "siglip-so400m-384": (27, 1152, 72, 4304, 1152, 0),
}


@pytest.mark.parametrize("name", GEOMETRIES)
def test_named_geometries(name):
    adapter = open_checkpoint(f"random:{name}").adapter
    s = adapter.spec
    assert (s.depth, s.width, s.head_dim, s.mlp_width, s.out_width, s.outputs - 1) == SHAPES[name]
    # transformers' own tower takes exactly these names and shapes, or this raises.
    weights = [(key, torch.empty(n, device="meta")) for key, n in adapter.weight_shapes().items()]
    transformers_tower(adapter, weights, torch.device("meta"), torch.float32)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_resolve_to_their_geometry(tmp_path, name):
    config = dict(PUBLISHED[name])
    settings = config.pop("preprocessor", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    if settings:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    checkpoint = open_checkpoint(tmp_path)
    named = open_checkpoint("random:" + re.sub("-Instruct.*|-it$|-hf$|-pt", "", name.split("/")[1]))

    assert checkpoint.adapter.spec == named.adapter.spec
    assert checkpoint.adapter.model_type == named.adapter.model_type
    # Where the file exists, this shows that the published values are the family's defaults.
    ours, defaults = checkpoint.preprocessor(), named.preprocessor()
    for setting in ("size", "crop_size", "resample"):
        assert getattr(ours.image_processor, setting) == getattr(defaults.image_processor, setting)
    assert torch.equal(ours.normalisation(False), defaults.normalisation(False))


def test_random_weights_are_seeded_and_labelled(monkeypatch, caplog):
    monkeypatch.setitem(GEOMETRIES, "small", ("qwen3_vl", VISION["qwen3_vl"]))
    results = []
    for _ in range(2):
        with VisionEncoder.from_pretrained("random:small", "cpu") as encoder:
            results.append(encoder(torch.ones(8, 1536), [(1, 2, 4)]).embeddings)
    assert torch.equal(*results)
    assert results[0].std() > 0.1
    assert "random:small has RANDOM weights" in caplog.text


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"random:qwen9 is not a known .*random:qwen3-vl-2b"):
        open_checkpoint("random:qwen9")
