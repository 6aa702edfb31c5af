"""Tell the code of torch and transformers from code that someone has put in its place."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch import nn


def is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in ("torch", "transformers", "builtins", "functools")


def is_library_code(function: Any) -> bool:
    """Whether a function, and all that it wraps, is library code.

    This goes by `__globals__`, since `functools.wraps` copies `__module__`.
    """
    if isinstance(function, partial):
        return is_library_code(function.func)
    namespace = getattr(function, "__globals__", {"__name__": type(function).__module__})
    inner = getattr(function, "__wrapped__", None)
    return is_library(namespace.get("__name__", "")) and (inner is None or is_library_code(inner))


def runs_other_code(module: nn.Module) -> bool:
    """Whether `forward` is replaced, or anything in its file that it names, at any depth."""
    pending, seen = [type(module).forward], set[str]()
    if not (is_library_code(pending[0]) and is_library_code(type(module).__call__)):
        return True
    scope = inspect.unwrap(pending[0]).__globals__
    while pending:
        for name in set(inspect.unwrap(pending.pop()).__code__.co_names) - seen:
            seen.add(name)
            # A name refers to a global or an attribute. Those that nn.Module itself defines, such
            # as `to`, are skipped, since in this code they are tensor methods.
            found = None if hasattr(nn.Module, name) else getattr(module, name, scope.get(name))
            if not callable(found) or isinstance(found, type | nn.Module):
                continue
            if not is_library_code(found):
                return True
            if getattr(inspect.unwrap(found), "__globals__", None) is scope:
                pending.append(found)
    return False
