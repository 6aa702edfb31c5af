"""The ladders of sizes that graphs are captured at."""

from ..tower.limits import MAX_TOKENS, require_positive


def capture_sizes(n: int) -> list[int]:
    """Batch sizes up to `n`: 1, 2, 4, then multiples of 8, always ending in `n`."""
    require_positive("n", n, MAX_TOKENS)
    return [size for size in (1, 2, 4, *range(8, n, 8)) if size < n] + [n]


def token_ladder(max_tokens: int) -> list[int]:
    """Budgets 8 tokens apart up to 128, then eight per doubling, always ending in `max_tokens`.

    From 64 tokens up, padding is thus under 12.5%, and the default 8,192 takes 64 graphs.
    """
    budgets, budget = [], 8
    while budget < max_tokens:
        budgets.append(budget)
        budget += max(8, (1 << budget.bit_length()) // 16)
    return [*budgets, max_tokens]
