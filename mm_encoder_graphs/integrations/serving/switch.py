"""The variable that switches a plug-in on. This does not import torch."""

from __future__ import annotations

import os
from typing import NamedTuple

from ...engine.config import ENV_VAR, CaptureConfig, environment_profile


class Switch(NamedTuple):
    is_on: bool
    profile: CaptureConfig | None = None


def read_switch() -> Switch:
    is_on = os.environ.get(ENV_VAR, "").strip() not in ("", "0")
    return Switch(is_on, environment_profile())
