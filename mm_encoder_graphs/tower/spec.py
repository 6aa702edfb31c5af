"""A tower's sizes and block options, and how its grids turn into rows and tokens.

A *row* is one position of the residual stream, a *token* is one row of the output, and a *frame* is
the rows that attend to each other. A *tile* is a frame of the one size that some towers take.
"""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

Grid = tuple[int, int, int]  # (frames, height, width), in patches


@dataclass(frozen=True)
class TowerSpec:
    """Stored results are keyed on `identity`, so the fields' names and values must stay."""

    depth: int
    width: int
    heads: int
    mlp_width: int
    out_width: int
    patch: int
    temporal_patch: int
    merge: int  # a token's side in patches; its rows are adjacent, and in raster order
    channels: int
    rope_theta: float  # 0 without rotary positions
    activation: str
    gated: bool = False
    embed_bias: bool = False
    norm: Literal["layer", "rms"] = "layer"
    window: int = 0  # side in tokens; 0 where every block attends over whole frames
    frame_blocks: tuple[int, ...] = ()  # with windows, the blocks that attend over whole frames
    position_side: int = 0  # side of a position table that is resampled to each frame
    deepstack_blocks: tuple[int, ...] = ()  # the block that each deepstack head follows
    _: KW_ONLY  # new fields go below
    norm_eps: float = 1e-6
    attention_bias: bool = True
    mlp_bias: bool = True
    qk_norm: bool = False  # each head's queries and keys are normalised before rotary positions
    tile: int = 0  # every frame's side in patches; 0 where frames have any size
    class_rows: int = 0  # rows that the stem adds to each tile
    pooled: bool = False  # the head makes one token of a whole tile
    position_taps: int = 2  # along each axis of the resampled table: 2 is bilinear, 4 bicubic
    raster_patches: bool = False  # transformers keeps a frame's patches by row, and not by token
    head_width: int = 0  # of the head's MLP, where that is not a token's patches side by side
    head_activation: str = "gelu"
    head_bias: bool = True
    head_norm_eps: float = 1e-5  # for a norm of the head's own

    def __post_init__(self) -> None:
        multiple, reason = (4, "2-D rotary positions") if self.rope_theta else (2, "the kernels")
        if self.width % (multiple * self.heads):
            raise ValueError(
                f"a width of {self.width} over {self.heads} heads does not give "
                f"a head size that is a multiple of {multiple}, as {reason} need"
            )
        if self.tile % self.merge:
            raise ValueError(
                f"a tile of {self.tile} patches a side cannot be cut into tokens of {self.merge}"
            )

    def identity(self) -> dict[str, Any]:
        """The fields, without keyword-only ones at their defaults: a new option changes no key."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if not field.kw_only or getattr(self, field.name) != field.default
        }

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def window_rows(self) -> int:
        return (self.window * self.merge) ** 2

    @property
    def patch_shape(self) -> tuple[int, int, int, int]:
        return self.channels, self.temporal_patch, self.patch, self.patch

    @property
    def patch_features(self) -> int:
        return self.channels * self.temporal_patch * self.patch**2

    @property
    def padded_mlp_width(self) -> int:
        """The MLP's width, padded so that its rows are aligned to 16 bytes."""
        return self.mlp_width if self.mlp_width % 8 == 0 else -(-self.mlp_width // 64) * 64

    @property
    def up_width(self) -> int:
        """Columns of a block's first MLP matmul."""
        return self.padded_mlp_width * (2 if self.gated else 1)

    @property
    def outputs(self) -> int:
        """The number of outputs: the embeddings, and one for each deepstack level."""
        return 1 + sum(block in range(self.depth) for block in set(self.deepstack_blocks))

    @property
    def rotates_in_qkv(self) -> bool:
        """Whether rotary positions follow the QKV matmul directly, and so can be fused into it."""
        return bool(self.rope_theta) and not self.qk_norm

    def uses_windows(self, block: int) -> bool:
        return self.window > 0 and block not in self.frame_blocks

    def rows(self, grid: Grid) -> int:
        return grid[0] * (grid[1] * grid[2] + self.class_rows)

    def tokens(self, grid: Grid) -> int:
        return grid[0] if self.pooled else grid[0] * grid[1] * grid[2] // self.merge**2

    @property
    def smallest_frame(self) -> Grid:
        """One tile, or else one token. Every call is a whole number of these."""
        side = self.tile or self.merge
        return 1, side, side

    def grid_for(self, tokens: int) -> Grid:
        """The smallest grid with at least this many tokens: whole tiles, or else a thin strip."""
        count = -(-tokens // self.tokens(self.smallest_frame))
        return (count, self.tile, self.tile) if self.tile else (1, self.merge, self.merge * count)

    def rows_for(self, tokens: int) -> int:
        return self.rows(self.grid_for(tokens))

    def tokens_within(self, patches: int) -> int:
        """The most tokens that this many patches give, but at least the smallest frame's."""
        frame = self.smallest_frame
        return max(1, patches // frame[1] ** 2) * self.tokens(frame)
