"""A family needs only an adapter. These two use the options that no supported family does.

GLM-OCR's blocks have norms on queries and keys, and may lack biases. CLIP has a class row and a
head beside its tower.
"""

import pytest
import torch
import torch.nn.functional as F
import transformers

from mm_encoder_graphs import CaptureConfig, VisionEncoder, cli
from mm_encoder_graphs.adapters import MODEL_TYPES, adapter_of_config, qwen
from mm_encoder_graphs.adapters.base import ModelType, Processors
from mm_encoder_graphs.tower.layers import Parts
from mm_encoder_graphs.tower.random_weights import fill_randomly
from tests.support import clip_family
from tests.support.media_files import noise
from tests.support.models import assert_matches


class GlmOcrAdapter(qwen.QwenAdapter):
    name_starts = ("",)

    def _spec_fields(self, config):
        return {
            "width": config.hidden_size,
            "mlp_width": config.intermediate_size,
            "out_width": config.out_hidden_size,
            "gated": True,
            "embed_bias": True,
            "norm": "rms",
            "norm_eps": config.rms_norm_eps,
            "attention_bias": config.attention_bias,
            "mlp_bias": config.attention_bias,
            "qk_norm": True,
        }


class GlmHead:
    def __init__(self, source):
        width, out = source.spec.width, source.spec.out_width
        self.norm = source.norm("post_layernorm", width)
        self.downsample = source.linear("downsample", (out, width, 2, 2))
        self.proj = source.tensor("merger.proj.weight", (out, out))
        self.inner_norm = [
            source.tensor(f"merger.post_projection_norm.{part}", (out,))
            for part in ("weight", "bias")
        ]
        self.gate = source.tensor("merger.gate_proj.weight", (3 * out, out))
        self.up = source.tensor("merger.up_proj.weight", (3 * out, out))
        self.down = source.tensor("merger.down_proj.weight", (out, 3 * out))

    def __call__(self, run, out):
        channel_major = run.norm(self.norm).view(len(out), 4, -1).mT.flatten(1)
        x = F.linear(channel_major, self.downsample.weight.flatten(1), self.downsample.bias)
        x = F.gelu(F.layer_norm(x @ self.proj.T, x.shape[1:], *self.inner_norm))
        torch.mm(F.silu(x @ self.gate.T) * (x @ self.up.T), self.down.T, out=out)


GLM_BLOCKS = qwen.block_names(
    ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj", ("attn.q_norm", "attn.k_norm")
)
GLM_OCR = ModelType(
    "glm_ocr",
    GlmOcrAdapter,
    Parts(qwen.RotaryStem, GLM_BLOCKS, GlmHead),
    Processors("", "CLIPImageProcessor", "glm_ocr"),
    "",
    "",
)
pytestmark = pytest.mark.usefixtures("no_start_up_check")


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for record in (GLM_OCR, *clip_family.RECORDS):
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


@pytest.mark.parametrize("has_biases", [True, False])
def test_norms_on_queries_and_keys_with_and_without_biases(encoder_of, has_biases):
    sizes = {"hidden_size": 128, "num_heads": 2, "intermediate_size": 172, "out_hidden_size": 64}
    config = transformers.GlmOcrVisionConfig(
        depth=2, attention_bias=has_biases, rms_norm_eps=0.01, **sizes
    )
    grids = torch.tensor([(1, 6, 10), (2, 4, 2)])
    pixels = torch.randn(76, 1176, generator=torch.Generator().manual_seed(0))
    with encoder_of(tower := transformers.GlmOcrVisionModel(config)) as encoder:
        assert_matches(encoder(pixels, grids), tower(pixels, grids).pooler_output[None])
        assert encoder.stats().replays == 1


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
