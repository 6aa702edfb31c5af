"""The encoder inside other stacks. Importing this package imports none of them, and no torch."""

import os

from ..engine.config import ENV_VAR


def plug_ins_are_on() -> bool:
    """Whether MM_ENCODER_GRAPHS asks the plug-ins of vLLM and SGLang to replace the tower."""
    return os.environ.get(ENV_VAR, "").strip() not in ("", "0")
