from .prepared import is_tile_shape as is_tile_shape
from .prepared import tiles_as_frames as tiles_as_frames
