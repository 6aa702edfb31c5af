"""Which graphs to capture, and with which recorder."""

from __future__ import annotations

import difflib
import io
import json
import os
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from ..tower.limits import MAX_TOKENS, require_at_most, require_positive
from ..tower.spec import TowerSpec

ENV_VAR = "MM_ENCODER_GRAPHS"
DEFAULT_MAX_PATCHES = 32_768
PATCHES_PER_TOKEN = 4  # assumed where no tower is named
RECORDERS = ("auto", "cuda", "tape", "none")
MAX_BUDGETS = 8192  # distinct budgets; each is a graph to capture
MAX_LISTED_BUDGETS = 1_000_000  # counting repeats, so that an endless iterable is refused
MAX_BATCH = 32_768  # limits `max_items` with `item_tokens`, where every 8 items add a graph
MAX_PROFILE_BYTES = 1 << 20
# In a checkout this is a symlink to the top-level configs/. A wheel holds the files themselves.
BUILT_IN_PROFILES = Path(__file__).parents[1] / "configs"


@dataclass(frozen=True)
class CaptureConfig:
    """Budgets come from `token_budgets`, or `item_tokens` with `max_items`, or else a ladder.

    The ladder ends at `max_tokens`, or else at the tokens that `max_patches` give. Memory follows
    the patches, of which a token has 4 in some towers and hundreds in others.
    """

    token_budgets: Sequence[int] | None = None
    max_tokens: int | None = None
    max_items: int | None = None
    item_tokens: int | None = None
    recorder: str = "auto"
    max_patches: int = DEFAULT_MAX_PATCHES

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            require_positive("max_tokens", self.max_tokens, MAX_TOKENS)
        require_positive("max_patches", self.max_patches, PATCHES_PER_TOKEN * MAX_TOKENS)
        if self.max_items is not None:  # no limit: a graph has no more items than tokens
            require_positive("max_items", self.max_items)
        if self.item_tokens is not None:
            require_positive("item_tokens", self.item_tokens, MAX_TOKENS)
        if self.recorder not in RECORDERS:
            choices = ", ".join(RECORDERS)
            raise ValueError(f"recorder must be one of {choices}, not {self.recorder!r}")
        if self.token_budgets is not None:
            object.__setattr__(self, "token_budgets", _checked_budgets(self.token_budgets))
            if self.item_tokens is not None:
                raise ValueError("token_budgets and item_tokens both set the budgets; keep one")
        if self.item_tokens is not None and self.max_items is None:
            raise ValueError("item_tokens needs max_items, the largest batch to capture")
        self._check_largest_graph()
        if self.max_tokens and self.budgets()[-1] > self.max_tokens:
            source = "token_budgets" if self.token_budgets else "item_tokens × max_items"
            raise ValueError(
                f"{source} reaches {self.budgets()[-1]}, above max_tokens = {self.max_tokens}"
            )

    def _check_largest_graph(self) -> None:
        if self.max_items is None:
            return
        if self.item_tokens is not None:
            require_at_most("max_items, with item_tokens,", self.max_items, MAX_BATCH)
            require_at_most(
                "item_tokens × max_items", self.item_tokens * self.max_items, MAX_TOKENS
            )
        elif (budget := self.budgets()[-1]) > self.max_items:
            source = "the largest of token_budgets" if self.token_budgets else "max_tokens"
            capacity = budget + -budget % self.max_items
            require_at_most(f"{source}, rounded up by max_items,", capacity, MAX_TOKENS)

    def budgets(self, spec: TowerSpec | None = None) -> list[int]:
        """The token budgets, ascending. The ladder of a tower that takes tiles rises by tiles."""
        if self.token_budgets is not None:
            return list(self.token_budgets)
        if self.item_tokens is not None and self.max_items is not None:
            return [self.item_tokens * items for items in capture_sizes(self.max_items)]
        if spec is None:
            return token_ladder(self.max_tokens or max(1, self.max_patches // PATCHES_PER_TOKEN))
        end = self.max_tokens or spec.tokens_within(self.max_patches)
        return (
            token_ladder(end, spec.tokens(spec.smallest_frame)) if spec.tile else token_ladder(end)
        )

    @property
    def largest_setting(self) -> str:
        """The setting that decides the largest graph's size."""
        if self.token_budgets is not None:
            return "the largest of token_budgets"
        return "max_tokens" if self.item_tokens is None else "max_items"

    @classmethod
    def from_environment(cls) -> CaptureConfig:
        """The settings of every entry point that is given none: the variable's profile, if any."""
        return environment_profile() or cls()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> CaptureConfig:
        """Read a TOML profile whose keys are this class's fields.

        `path` may also name a built-in profile, such as "latency".
        """
        known = [field.name for field in fields(cls)]
        try:
            settings = _read_profile(path)
            for key in settings:
                if key not in known:
                    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
                    raise ValueError(
                        f"unknown key {key!r}; did you mean {nearest!r}? "
                        f"The keys are {', '.join(known)}, outside any [table]"
                    )
            return cls(**settings)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}: {error}") from None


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


def environment_profile() -> CaptureConfig | None:
    value = os.environ.get(ENV_VAR, "").strip()
    if value in ("", "0", "1"):  # these only switch the servers' plug-ins
        return None
    try:
        return CaptureConfig.from_file(os.path.expanduser(value))
    except (OSError, ValueError) as error:
        raise ValueError(f"{ENV_VAR} must be 0, 1 or a capture profile: {error}") from None


def _checked_budgets(given: object) -> tuple[int, ...]:
    budgets = []
    if isinstance(given, Iterable) and not isinstance(given, str):
        budgets = list(islice(given, MAX_LISTED_BUDGETS + 1))
    if not budgets:
        raise ValueError(f"token_budgets must be a non-empty list of integers, not {given!r}")
    if len(budgets) > MAX_LISTED_BUDGETS:
        raise ValueError(
            f"token_budgets is over the limit of {MAX_BUDGETS:,} different budgets, "
            f"or {MAX_LISTED_BUDGETS:,} with repeats"
        )
    for budget in budgets:
        require_positive("each of token_budgets", budget)
    distinct = set(budgets)
    require_at_most("the number of token_budgets", len(distinct), MAX_BUDGETS)
    require_at_most("the largest of token_budgets", max(distinct), MAX_TOKENS)
    return tuple(sorted(distinct))


def _read_profile(path_or_name: str | os.PathLike[str]) -> dict[str, Any]:
    with _open_profile(path_or_name) as file:
        data = file.read(MAX_PROFILE_BYTES + 1)  # a pipe has no size to check beforehand
    if len(data) > MAX_PROFILE_BYTES:
        raise ValueError(f"a profile's size in bytes is over the limit of {MAX_PROFILE_BYTES:,}")
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _open_profile(path_or_name: str | os.PathLike[str]) -> BinaryIO:
    """An existing file takes precedence over a built-in profile. A folder does not."""
    try:
        return open(path_or_name, "rb")
    except (FileNotFoundError, IsADirectoryError) as error:
        names = sorted(path.stem for path in BUILT_IN_PROFILES.glob("*.toml"))
        if path_or_name in names:
            return open(BUILT_IN_PROFILES / f"{path_or_name}.toml", "rb")
        if isinstance(error, FileNotFoundError):
            error.strerror = f"No such file or built-in profile ({', '.join(names)})"
        raise
