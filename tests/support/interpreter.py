"""Makes Triton's interpreter about twice as fast. This reaches into its private parts."""

from dataclasses import replace

from triton.runtime import interpreter


def skip_needless_work():
    # It tests all integer arithmetic for overflow, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language anew at each call of a helper. Once for each module is enough.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
