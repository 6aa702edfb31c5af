"""Tell the user when part of an input does not reach the tower."""

import logging
from collections.abc import Callable
from functools import partial

logger = logging.getLogger(__name__)

Warn = Callable[[str], None]


def warn_about(file_name: str | None, otherwise: str = "the input") -> Warn:
    # A name is quoted, since it can hold line breaks and a terminal's escape codes.
    return partial(logger.warning, "%s: %s", repr(file_name) if file_name else otherwise)
