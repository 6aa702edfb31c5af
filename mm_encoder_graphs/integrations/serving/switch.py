"""The variable that switches a plug-in on. This does not import torch."""

from __future__ import annotations

import os
from typing import NamedTuple

from ...capture.config import CaptureConfig

ENV_VAR = "MM_ENCODER_GRAPHS"


class Switch(NamedTuple):
    is_on: bool
    profile: CaptureConfig | None = None


def read_switch() -> Switch:
    value = os.environ.get(ENV_VAR, "").strip()
    if value in ("", "0", "1"):
        return Switch(is_on=value == "1")
    try:
        return Switch(True, CaptureConfig.from_file(os.path.expanduser(value)))
    except (OSError, ValueError) as error:
        raise ValueError(f"{ENV_VAR} must be 0, 1 or a capture profile: {error}") from None
