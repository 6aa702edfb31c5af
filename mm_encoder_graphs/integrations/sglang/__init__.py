"""The SGLang plug-in. SGLang imports this in every process, so the file itself imports nothing."""


def register() -> None:
    """SGLang's entry point. It does nothing unless MM_ENCODER_GRAPHS is `1` or a profile."""
    from ..serving.switch import read_switch

    try:
        if (switch := read_switch()).is_on:
            from .hooks import register_hooks

            register_hooks(switch.profile)
    except ValueError as error:
        # SGLang would log an `Exception`, and then serve as if the variable were unset.
        raise SystemExit(str(error)) from None
