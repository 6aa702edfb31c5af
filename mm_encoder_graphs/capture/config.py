"""Which graphs to capture, and with which recorder."""

from __future__ import annotations

import difflib
import os
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from ..text_files import read_text
from .budgets import capture_sizes, require_positive, token_ladder

DEFAULT_MAX_TOKENS = 8192
RECORDERS = ("auto", "cuda", "tape", "none")


@dataclass(frozen=True)
class CaptureConfig:
    """Budgets come from `token_budgets`, or `item_tokens` with `max_items`, or `max_tokens`."""

    token_budgets: Sequence[int] | None = None
    max_tokens: int = DEFAULT_MAX_TOKENS
    max_items: int | None = None
    item_tokens: int | None = None
    recorder: str = "auto"

    def __post_init__(self) -> None:
        require_positive("max_tokens", self.max_tokens)
        for name in ("max_items", "item_tokens"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.recorder not in RECORDERS:
            choices = ", ".join(RECORDERS)
            raise ValueError(f"recorder must be one of {choices}, not {self.recorder!r}")
        if self.token_budgets is not None:
            object.__setattr__(self, "token_budgets", _checked_budgets(self.token_budgets))
            if self.item_tokens is not None:
                raise ValueError("token_budgets and item_tokens both set the budgets; keep one")
        if self.item_tokens is not None and self.max_items is None:
            raise ValueError("item_tokens needs max_items, the largest batch to capture")
        # The default is only where the generated ladder ends, so it contradicts nothing.
        if self.max_tokens != DEFAULT_MAX_TOKENS and self.budgets()[-1] > self.max_tokens:
            source = "token_budgets" if self.token_budgets else "item_tokens × max_items"
            raise ValueError(
                f"{source} reaches {self.budgets()[-1]}, above max_tokens = {self.max_tokens}"
            )

    def budgets(self) -> list[int]:
        """The token budgets, ascending."""
        if self.token_budgets is not None:
            return list(self.token_budgets)
        if self.item_tokens is not None and self.max_items is not None:
            return [self.item_tokens * items for items in capture_sizes(self.max_items)]
        return token_ladder(self.max_tokens)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> CaptureConfig:
        """Read a TOML profile whose keys are this class's fields."""
        text = read_text(path)
        known = [field.name for field in fields(cls)]
        try:
            settings = tomllib.loads(text)
            for key in settings:
                if key not in known:
                    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
                    raise ValueError(
                        f"unknown key {key!r}; did you mean {nearest!r}? "
                        f"The keys are {', '.join(known)}, outside any [table]"
                    )
            return cls(**settings)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _checked_budgets(given: object) -> tuple[int, ...]:
    budgets = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not budgets:
        raise ValueError(f"token_budgets must be a non-empty list of integers, not {given!r}")
    for budget in budgets:
        require_positive("each of token_budgets", budget)
    return tuple(sorted(set(budgets)))
