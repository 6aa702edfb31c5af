"""The ladders of sizes that graphs are captured at."""

from ..tower.limits import MAX_TOKENS, require_positive


def capture_sizes(n: int) -> list[int]:
    """Batch sizes up to `n`: 1, 2, 4, then multiples of 8, always ending in `n`."""
    require_positive("n", n, MAX_TOKENS)
    return [size for size in (1, 2, 4, *range(8, n, 8)) if size < n] + [n]


def token_ladder(max_tokens: int, step: int = 8) -> list[int]:
    """1 to 16 steps, then eight budgets per doubling, always ending in `max_tokens`.

    From 8 steps up, padding is thus under 12.5%. With steps of 8, 8,192 tokens take 64 graphs.
    """
    budgets, steps = [], 1
    while steps * step < max_tokens:
        budgets.append(steps * step)
        steps += max(1, (1 << steps.bit_length()) // 16)
    return [*budgets, max_tokens]
