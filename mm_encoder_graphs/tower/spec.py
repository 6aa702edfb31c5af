"""Everything that distinguishes one tower from another."""

from dataclasses import dataclass
from typing import Literal

Grid = tuple[int, int, int]  # (frames, height, width), in patches


@dataclass(frozen=True)
class TowerSpec:
    """Stored results are keyed on a hash of these fields, so their names and values must stay."""

    depth: int
    width: int
    heads: int
    mlp_width: int
    out_width: int
    patch: int
    temporal_patch: int
    merge: int
    channels: int
    rope_theta: float
    activation: str
    gated: bool = False
    embed_bias: bool = False
    norm: Literal["layer", "rms"] = "layer"
    window: int = 0  # side in tokens; 0 where every block attends over whole frames
    frame_blocks: tuple[int, ...] = ()  # with windows, the blocks that attend over whole frames
    position_side: int = 0  # side of the learned position table; 0 without one
    deepstack_blocks: tuple[int, ...] = ()  # the block that each deepstack merger follows

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            raise ValueError(
                f"a width of {self.width} over {self.heads} heads does not give "
                "a head size that is a multiple of 4, as 2-D rotary positions need"
            )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def patches_per_token(self) -> int:
        return self.merge**2

    @property
    def window_rows(self) -> int:
        return self.window**2 * self.patches_per_token

    @property
    def patch_shape(self) -> tuple[int, int, int, int]:
        return self.channels, self.temporal_patch, self.patch, self.patch

    @property
    def patch_features(self) -> int:
        return self.channels * self.temporal_patch * self.patch**2

    @property
    def padded_mlp_width(self) -> int:
        """The MLP's width, padded so rows are aligned to 16 bytes. Qwen2.5-VL's 3,420 needs it."""
        return self.mlp_width if self.mlp_width % 8 == 0 else -(-self.mlp_width // 64) * 64

    @property
    def up_width(self) -> int:
        """Columns of a block's first MLP matmul."""
        return self.padded_mlp_width * (2 if self.gated else 1)

    @property
    def outputs(self) -> int:
        """The number of outputs: the embeddings, and one for each deepstack level."""
        return 1 + sum(block in range(self.depth) for block in set(self.deepstack_blocks))

    def uses_windows(self, block: int) -> bool:
        return self.window > 0 and block not in self.frame_blocks

    def tokens(self, grid: Grid) -> int:
        return grid[0] * grid[1] * grid[2] // self.patches_per_token
