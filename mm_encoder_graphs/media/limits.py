"""Sizes past which an input is refused, before it is decoded or memory is taken for it."""

MAX_PIXELS = 300_000_000  # phone cameras reach 200 million
MAX_ASPECT_RATIO = 200  # that of transformers' Qwen processors
MAX_FRAME_TOKENS = 65_536  # the published processors stop at 16,384


class FrameTooLarge(ValueError):
    """A frame that is valid, but has more than MAX_FRAME_TOKENS."""


def check_picture_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise ValueError(f"the picture is empty: {width}×{height}")
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise ValueError(f"{width}×{height} is over the aspect ratio limit of {MAX_ASPECT_RATIO}")


def check_frame_tokens(tokens: int) -> None:
    if tokens > MAX_FRAME_TOKENS:
        raise FrameTooLarge(
            f"{tokens:,} tokens in one frame is over the limit of {MAX_FRAME_TOKENS:,}"
        )
