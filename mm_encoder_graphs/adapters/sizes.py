"""Read the sizes of a vision config, and refuse any that no tower could have.

Each limit is far above every published tower. docs/checkpoints.md lists them.
"""

from typing import Any

from ..tower.limits import require_at_most, require_positive
from ..tower.spec import TowerSpec

LIMITS = {
    "depth": 1024,
    "num_hidden_layers": 1024,
    "embed_dim": 65_536,
    "hidden_size": 65_536,
    "out_hidden_size": 65_536,
    "intermediate_size": 262_144,
    "num_heads": 1024,
    "num_attention_heads": 1024,
    "image_size": 16_384,
    "patch_size": 256,
    "temporal_patch_size": 64,
    "spatial_merge_size": 16,  # the rows of the largest graph then fit in int32
    "scale_factor": 16,
    "mm_tokens_per_image": 512**2,
    "in_channels": 1024,
    "num_channels": 1024,
    "window_size": 16_384,
    "num_position_embeddings": 2048**2,
}
MAX_MLP_RATIO = 256
MAX_WINDOW_SIDE = 256  # in tokens; one such window holds the largest square frame
MAX_TILE_SIDE = 512  # in patches
MAX_TOKEN_VALUES = 1 << 20
MAX_PARAMETERS = 50 * 10**9


def check_depth(fields: dict[str, Any]) -> None:
    """Must run before transformers builds the config, since that may loop over the blocks."""
    for name in ("depth", "num_hidden_layers"):  # transformers accepts either name
        if isinstance(fields.get(name), int):
            require_at_most(name, fields[name], LIMITS["depth"])


def size_of(config: Any, name: str) -> int:
    """Read and check one size. Sizes are checked on use, since configs also carry unused keys."""
    size: int = getattr(config, name)
    require_positive(name, size, LIMITS.get(name, LIMITS["hidden_size"]))
    return size


def table_side(config: Any) -> int:
    """The side of a tile or of a position table, in patches."""
    image, patch = size_of(config, "image_size"), size_of(config, "patch_size")
    if image < patch:
        raise ValueError(f"image_size {image} is smaller than one patch of {patch}")
    require_at_most("image_size / patch_size", image // patch, MAX_TILE_SIDE)
    return image // patch


def feature_depth(config: Any) -> int:
    """How many blocks come before the hidden state that `vision_feature_layer` selects."""
    layer, depth = config.vision_feature_layer, size_of(config.vision_config, "num_hidden_layers")
    if not isinstance(layer, int) or not 0 < abs(layer) <= depth:
        raise ValueError(f"vision_feature_layer must name one block's output, not {layer!r:.40}")
    return layer % (depth + 1)


def blocks_of(config: Any, name: str) -> tuple[int, ...]:
    blocks = tuple(getattr(config, name))
    require_at_most(f"the length of {name}", len(blocks), LIMITS["depth"])
    return blocks


def check_combined_sizes(spec: TowerSpec, config: Any) -> None:
    """Sizes that are each within their limit can still be absurd together."""
    require_at_most(
        "in_channels × temporal_patch_size × (patch_size × spatial_merge_size)²",
        spec.patch_features * spec.merge**2,
        MAX_TOKEN_VALUES,
    )
    if (parameters := matrix_parameters(spec)) > MAX_PARAMETERS:
        names = [name for name in (*LIMITS, "mlp_ratio") if name in vars(config)]
        sizes = ", ".join(f"{name} {getattr(config, name)!r:.20}" for name in names)
        raise ValueError(
            f"the tower has {parameters:,} parameters, over the limit of {MAX_PARAMETERS:,}, "
            f"with {sizes} and {len(spec.deepstack_blocks)} deepstack_visual_indexes"
        )


def matrix_parameters(spec: TowerSpec) -> int:
    """The parameter count without norms and biases, computed with no loop over the blocks.

    Every head counts as a two-layer MLP, which is near enough for a limit.
    """
    token_width = spec.width * spec.merge**2
    block = spec.width * (4 * spec.width + (2 + spec.gated) * spec.mlp_width)
    merger = (spec.head_width or token_width) * (token_width + spec.out_width)
    embeddings = spec.width * (spec.patch_features + spec.position_side**2 + spec.tile**2)
    return spec.depth * block + (1 + len(spec.deepstack_blocks)) * merger + embeddings
