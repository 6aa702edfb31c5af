"""A family needs only an adapter. These two use the options that no supported family does.

GLM-OCR's blocks have norms on queries and keys, and may lack biases. CLIP has a class row, and its
head has no norm.
"""

import pytest
import torch
import torch.nn.functional as F
import transformers

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.adapters import MODEL_TYPES, qwen, tiled
from mm_encoder_graphs.adapters.base import ModelType, Processors
from mm_encoder_graphs.adapters.siglip import SiglipAdapter
from mm_encoder_graphs.tower.layers import Parts
from mm_encoder_graphs.tower.random_weights import fill_randomly
from mm_encoder_graphs.tower.weights import PatchEmbedding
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


class ClipAdapter(SiglipAdapter):
    name_starts = ("",)

    def _read_spec(self, config):
        return self._tower_spec(
            config, out_width=config.hidden_size, merge=1, class_rows=1, embed_bias=False
        )


class ClipStem:
    def __init__(self, source):
        spec = source.spec
        kernel, rows = (3, spec.patch, spec.patch), spec.rows(spec.smallest_frame)
        self.embed = PatchEmbedding(source, "embeddings.patch_embedding", kernel)
        self.class_row = source.tensor("embeddings.class_embedding", (spec.width,))
        self.table = source.tensor("embeddings.position_embedding.weight", (rows, spec.width))
        self.norm = source.norm("pre_layrnorm", spec.width)

    def __call__(self, run, pixels):
        tiles = run.scratch.residual.view(-1, *self.table.shape)
        tiles[:, 0] = self.class_row
        tiles[:, 1:] = self.embed(pixels, run.scratch.branch[: len(pixels)]).view_as(tiles[:, 1:])
        tiles += self.table
        run.scratch.residual.copy_(run.norm(self.norm))


class PatchStates:
    def __init__(self, source):
        source.norm("post_layernorm", source.spec.width)  # stored, but for the class row alone

    def __call__(self, run, out):
        tiles = run.residual().view(-1, run.spec.rows(run.spec.smallest_frame), run.spec.width)
        out.view_as(tiles[:, 1:]).copy_(tiles[:, 1:])


GLM_BLOCKS = qwen.block_names(
    ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj", ("attn.q_norm", "attn.k_norm")
)
RECORDS = {
    "glm_ocr": (GlmOcrAdapter, Parts(qwen.RotaryStem, GLM_BLOCKS, GlmHead)),
    "clip": (ClipAdapter, Parts(ClipStem, tiled.block_names(), PatchStates)),
}


@pytest.fixture(params=["torch", "triton"])
def encoder_of(request, target, tmp_path, monkeypatch):
    if request.param == "triton" and target[0] == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    for name, (adapter, parts) in RECORDS.items():
        processors = Processors("", "CLIPImageProcessor", name)
        monkeypatch.setitem(MODEL_TYPES, name, ModelType(name, adapter, parts, processors, "", ""))

    def load(tower):
        with torch.no_grad():
            fill_randomly(dict(tower.named_parameters()), torch.Generator().manual_seed(0))
        tower.eval().requires_grad_(False).save_pretrained(tmp_path)
        config = CaptureConfig([48], recorder=target[1])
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


def test_a_class_row_and_a_head_without_a_norm(encoder_of):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 172}
    config = transformers.CLIPVisionConfig(
        num_hidden_layers=2, image_size=56, patch_size=14, **sizes
    )
    tiles = torch.randn(2, 3, 56, 56, generator=torch.Generator().manual_seed(0))
    with encoder_of(tower := transformers.CLIPVisionModel(config)) as encoder:
        wanted = tower(tiles).last_hidden_state[:, 1:].reshape(1, 32, 128)
        assert_matches(encoder(tiles), wanted)
        assert (encoder.stats().replays, encoder.stats().padded_tokens) == (1, 16)
