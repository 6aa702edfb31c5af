"""The vLLM plug-in. vLLM imports this in every process, so the file imports nothing heavy."""

from ...engine.config import environment_profile
from .. import plug_ins_are_on


def register() -> None:
    """vLLM's entry point. It does nothing unless MM_ENCODER_GRAPHS is `1` or a profile."""
    if plug_ins_are_on():
        # Read here, so that a bad profile stops the command before any engine process starts.
        profile = environment_profile()
        from .models import register_models

        register_models(profile)
