"""Range checks for settings that determine time or memory use. This does not import torch."""

# The most tokens in one graph. The smallest published tower would need over 200 GiB of buffers.
MAX_TOKENS = 1 << 22


def require_positive(name: str, value: object, limit: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r:.80}")
    if limit is not None:
        require_at_most(name, value, limit)


def require_at_most(name: str, value: float, limit: int) -> None:
    if not value <= limit:
        # Python refuses to print an integer of thousands of digits.
        shown = "" if isinstance(value, int) and value >= 10**30 else f" {value:,},"
        raise ValueError(f"{name} is{shown} over the limit of {limit:,}")
