"""Makes Triton's interpreter about twice as fast. This patches its private internals."""

from dataclasses import replace

from triton.runtime import interpreter


def skip_needless_work():
    # The interpreter checks all integer arithmetic for overflow, but uses that only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language again at each call of a helper. Once for each module is enough.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
