import json
import math

import pytest

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.adapters.sizes import LIMITS, matrix_parameters
from tests.support.models import FAMILIES, VISION, stock_tower
from tests.support.refusals import assert_refused

PATCH_SIZES = ["in_channels", "patch_size", "temporal_patch_size", "spatial_merge_size"]
SHARED = ["depth", "hidden_size", "num_heads", *PATCH_SIZES]
OWN = {
    "qwen2_vl": ["embed_dim"],
    "qwen2_5_vl": ["intermediate_size", "out_hidden_size", "window_size"],
    "qwen3_vl": ["intermediate_size", "out_hidden_size", "num_position_embeddings"],
}


def refuses(folder, model_type, fields, message):
    config = {"model_type": model_type, "vision_config": VISION[model_type] | fields}
    (folder / "config.json").write_text(json.dumps(config))
    assert_refused(folder, f"config.json .*{message}")


@pytest.mark.parametrize(("family", "name"), [(f, n) for f in OWN for n in SHARED + OWN[f]])
def test_every_size_is_refused_under_its_own_name(tmp_path, family, name):
    for size in (LIMITS[name] + 1, 10**12, 10**400):
        refuses(tmp_path, family, {name: size}, f": {name} is .*limit of {LIMITS[name]:,}$")
    refuses(tmp_path, family, {name: 0}, f": {name} must be a positive integer")


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("qwen2_vl", {"depth": 10**6}, "depth is 1,000,000, over the limit of 1,024"),
        ("qwen2_vl", {"depth": 10**6, "per_layer_config": {"0": {"hidden_size": 64}}}, ": depth"),
        ("qwen3_vl", {"num_hidden_layers": 10**6}, "num_hidden_layers .* limit of 1,024"),
        ("qwen2_vl", {"mlp_ratio": 10**9}, "mlp_ratio .* limit of 256"),
        ("qwen2_vl", {"mlp_ratio": 0}, "mlp_ratio 0 leaves"),
        ("qwen2_vl", {"mlp_ratio": math.inf}, "mlp_ratio"),
        ("qwen2_vl", {"mlp_ratio": math.nan}, "mlp_ratio"),
        ("qwen2_5_vl", {"window_size": 4096, "patch_size": 1}, "window_size / .* limit of 256"),
        ("qwen2_5_vl", {"fullatt_block_indexes": [0] * 1025}, "fullatt_block_indexes .* 1,024"),
        ("qwen3_vl", {"deepstack_visual_indexes": [0] * 1025}, "deepstack_visual_indexes .* 1,024"),
        ("qwen3_vl", {"patch_size": 256, "in_channels": 64}, "in_channels × .* limit of 1,048,576"),
        (
            "qwen3_vl",
            {"depth": 1000, "hidden_size": 8192, "num_heads": 64},
            "limit of 50,000,000,000, with depth 1000, hidden_size 8192",
        ),
    ],
)
def test_ratios_lists_and_products_have_limits_too(tmp_path, family, fields, message):
    refuses(tmp_path, family, fields, message)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parameter_count_is_that_of_the_matrices_in_transformers_tower(family):
    adapter = adapter_for(family, VISION[family])
    matrices = [weight for weight in stock_tower(family).parameters() if weight.ndim > 1]
    assert matrix_parameters(adapter.spec) == sum(weight.numel() for weight in matrices)


def test_keys_that_a_family_does_not_read_refuse_nothing_and_size_nothing():
    stray = {"window_size": 0, "embed_dim": 10**12, "num_labels": 100_000}
    adapter = adapter_for("qwen3_vl", stray)
    assert adapter.spec == adapter_for("qwen3_vl", {}).spec
    assert len(adapter.config.id2label) == 2
