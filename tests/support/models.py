"""Small models made by transformers, and its results for them.

They have the real head sizes (80, 72 and 64), MLP widths that need padding, and weights under
which a mistake shows.
"""

from copy import deepcopy
from functools import cache

import torch
import transformers

from mm_encoder_graphs.bench.reference import run_transformers
from mm_encoder_graphs.tower.random_weights import fill_randomly

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
MODEL_TYPES = (*FAMILIES, "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
OUT_WIDTH = 64
IMAGE_TOKEN, VIDEO_TOKEN, VISION_START, VISION_END = 290, 291, 292, 293

_QWEN3 = {
    "depth": 3,
    "num_heads": 2,
    "intermediate_size": 172,
    "out_hidden_size": OUT_WIDTH,
    "num_position_embeddings": 36,
}
VISION = {
    "qwen2_vl": {
        "depth": 2,
        "embed_dim": 160,
        "num_heads": 2,
        "mlp_ratio": 1,
        "hidden_size": OUT_WIDTH,
    },
    "qwen2_5_vl": {
        "depth": 3,
        "hidden_size": 160,
        "num_heads": 2,
        "intermediate_size": 172,
        "out_hidden_size": OUT_WIDTH,
        "fullatt_block_indexes": [1],
    },
    "qwen3_vl": {**_QWEN3, "hidden_size": 144, "deepstack_visual_indexes": [0, 1]},
    "qwen3_vl_moe": {**_QWEN3, "hidden_size": 128, "deepstack_visual_indexes": [2, 0]},
    "qwen3_5": {**_QWEN3, "hidden_size": 128},
    "qwen3_5_moe": {**_QWEN3, "hidden_size": 144},
}


def tiny_config(model_type, **vision):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    text = {
        "vocab_size": 300,
        "hidden_size": OUT_WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": rope,
        "bos_token_id": 298,
        "eos_token_id": 299,
    }
    if model_type != "qwen3_5_moe":
        text["intermediate_size"] = 64
    if model_type.startswith("qwen3"):
        text["head_dim"] = 32
    if model_type.endswith("moe"):
        text |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    if model_type.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 1.0
        text |= {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        }
    return transformers.CONFIG_MAPPING[model_type](
        text_config=text,
        vision_config=deepcopy(VISION[model_type]) | vision,
        image_token_id=IMAGE_TOKEN,
        video_token_id=VIDEO_TOKEN,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )


def tiny_model(model_type, seed=0, **vision):
    """A whole model in fp32, the same for the same arguments."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(tiny_config(model_type, **vision))
    with torch.no_grad():
        weights = dict(model.model.visual.named_parameters())
        fill_randomly(weights, torch.Generator().manual_seed(seed))
    return model.eval()


@cache
def stock_tower(model_type):
    return tiny_model(model_type).model.visual


def random_pixels(model_type, grids, seed=0):
    patch = 16 if model_type.startswith("qwen3") else 14
    rows = sum(t * h * w for t, h, w in grids)
    return torch.randn(rows, 3 * 2 * patch**2, generator=torch.Generator().manual_seed(seed))


def expected(tower, pixels, grids):
    """transformers' result for each item alone, as [outputs, tokens, width].

    `tower` is one of its towers, or a model type.
    """
    tower = stock_tower(tower) if isinstance(tower, str) else tower
    grids = torch.as_tensor(grids)
    parts = zip(pixels.flatten(1).split(grids.prod(1).tolist()), grids, strict=True)
    return torch.cat([run_transformers(tower, part, grid[None]) for part, grid in parts], dim=1)


def stacked(out):
    return torch.stack([out.embeddings, *out.deepstack]).cpu()


def errors(actual, wanted):
    assert actual.shape == wanted.shape
    actual, wanted = actual.cpu().double(), wanted.cpu().double()
    return (actual - wanted).norm(dim=-1) / wanted.norm(dim=-1)


def assert_matches(out, wanted):
    """Every token within 5e-5, relative. NaN fails."""
    worst = errors(stacked(out), wanted).max()
    assert worst <= 5e-5, f"the worst token is off by {worst:.3g}"


def encode_and_check(encoder, grids, seed=0):
    model_type = encoder.adapter.model_type
    pixels = random_pixels(model_type, grids, seed)
    out = encoder(pixels, grids)
    assert_matches(out, expected(model_type, pixels, grids))
    return out
