"""The vLLM plug-in. vLLM imports this in every process, so the file itself imports nothing."""


def register() -> None:
    """vLLM's entry point. It does nothing unless MM_ENCODER_GRAPHS is `1` or a profile."""
    from ..serving.switch import read_switch

    # Read here, so that a bad profile stops the command before any engine process starts.
    if (switch := read_switch()).is_on:
        from .models import register_models

        register_models(switch.profile)
