"""Cut a picture into the tiles of a tower that takes only one size, and stay in uint8."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..adapters.tiled import Tiles
from ..output import Origin
from ..tower.spec import TowerSpec
from .prepared import Prepared


@dataclass(frozen=True)
class Tiler:
    processor: Any
    spec: TowerSpec
    cut_tiles: Callable[[Any, Tensor, int | None], Tiles]
    max_pixels: int | None

    @property
    def pixel_range(self) -> tuple[float, float]:
        """The area of a picture that the processor need not enlarge, however it is shaped."""
        size = self.processor.size
        # Twice a tile's side leaves enough pixels across a page that is squashed into a square.
        edge = size.longest_edge or 2 * self.spec.tile * self.spec.patch
        return edge**2, edge**2

    def image(self, picture: Tensor) -> Prepared:
        tiles, layout = self.cut_tiles(self.processor, picture.permute(2, 0, 1), self.max_pixels)
        frames = tiles_as_frames(tiles, self.spec)
        grid = len(frames), self.spec.tile, self.spec.tile
        return Prepared(frames, grid, Origin("image", tiles=layout))


def is_tile_shape(shape: tuple[int, ...], spec: TowerSpec) -> bool:
    """Whether this is the [channels, height, width] of one of the tower's tiles."""
    patches = [side // spec.patch for side in shape[1:]]
    return (*shape[:1], *patches) == (spec.channels, spec.tile, spec.tile)


def tiles_as_frames(tiles: Tensor, spec: TowerSpec) -> Tensor:
    """View [tiles, C, H, W] as [tiles, 1, H, W, C], without any margin that fills no patch."""
    side = spec.tile * spec.patch
    if not is_tile_shape(tiles.shape[1:], spec):
        raise ValueError(
            f"the tiles are {list(tiles.shape[1:])}, but the tower takes "
            f"[{spec.channels}, {side}, {side}]; use the processor settings of this checkpoint"
        )
    return tiles[:, None, :, :side, :side].permute(0, 1, 3, 4, 2)
