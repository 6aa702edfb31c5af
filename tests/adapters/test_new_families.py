"""A family needs only an adapter. This one, CLIP, is added as docs/design.md describes."""

import pytest
import torch
import transformers

from mm_encoder_graphs import CaptureConfig, VisionEncoder, cli
from mm_encoder_graphs.adapters import MODEL_TYPES, adapter_of_config
from mm_encoder_graphs.tower.random_weights import fill_randomly
from tests.support import clip_family
from tests.support.media_files import noise
from tests.support.models import assert_matches

pytestmark = pytest.mark.usefixtures("no_start_up_check")


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for record in clip_family.RECORDS:
        monkeypatch.setitem(MODEL_TYPES, record.name, record)


@pytest.fixture(params=["torch", "triton"])
def encoder_of(request, target, tmp_path):
    if request.param == "triton" and target[0] == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")

    def load(tower, budget=48):
        with torch.no_grad():
            fill_randomly(dict(tower.named_parameters()), torch.Generator().manual_seed(0))
        tower.eval().requires_grad_(False).save_pretrained(tmp_path)
        config = CaptureConfig([budget], recorder=target[1])
        return VisionEncoder.from_pretrained(tmp_path, target[0], "fp32", request.param, config)

    return load


def small_clip(folder):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 172}
    config = transformers.CLIPConfig(
        vision_config={"num_hidden_layers": 2, "image_size": 56, "patch_size": 14, **sizes},
        text_config={"num_hidden_layers": 1, **sizes},
        projection_dim=48,
    )
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    processor.save_pretrained(folder)
    model = transformers.CLIPModel(config)
    return model, processor


def test_a_class_row_and_a_head_beside_the_tower(encoder_of, tmp_path):
    (model, processor), pictures = small_clip(tmp_path), [noise(0, 70, 90), noise(1, 60, 56)]
    with encoder_of(model, budget=3) as encoder:
        wanted = model.get_image_features(**processor(pictures, return_tensors="pt"))
        assert_matches(encoder.encode_images(pictures), wanted.pooler_output[None])
        assert (encoder.stats().replays, encoder.stats().padded_tokens) == (1, 1)
    assert cli.main(["check", str(tmp_path), "--device=cpu"]) == 0


def test_a_model_that_only_holds_a_new_tower_is_not_taken_for_it():
    config = {"model_type": "my_llava", "vision_config": {"model_type": "clip_vision_model"}}
    with pytest.raises(ValueError, match="resembles that of clip"):
        adapter_of_config(config)
