"""Override a method on one module object, and take the override off again.

Other code patches `forward` too, before and after us. None of its patches is lost or bypassed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import CodeType, MethodType
from typing import Any

Method = Callable[..., Any]


class Override:
    """An instance attribute that sends a method's calls to `handler(stock_method, ...)`."""

    # No __dict__, which `functools.wraps` would copy into a later wrapper.
    __slots__ = ("_handler", "_module", "_name", "hidden")

    def __init__(self, module: Any, name: str, handler: Method) -> None:
        self._module, self._name, self._handler = module, name, handler
        slot = _slot_of(module, name)
        self.hidden: Method | None = vars(module).get(slot)  # the attribute that was there before
        vars(module)[slot] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self._call_stock, *args, **kwargs)

    def remove_from(self, attributes: dict[str, Any]) -> None:
        """`attributes` are the module's, or a copy's. A wrapper added since keeps calling this."""
        for slot in [slot for slot, value in attributes.items() if value is self]:
            if slot == self._name and self.hidden is None:
                del attributes[slot]
            else:
                attributes[slot] = self._stock

    @property
    def _stock(self) -> Method:
        return self.hidden or MethodType(getattr(type(self._module), self._name), self._module)

    def _call_stock(self, *args: Any, **kwargs: Any) -> Any:
        """Call the stock method directly: torch.compile cannot trace how `_stock` binds it."""
        if self.hidden is not None:
            return self.hidden(*args, **kwargs)
        return getattr(type(self._module), self._name)(self._module, *args, **kwargs)

    @property
    def __name__(self) -> str:
        return self._name

    @property
    def __code__(self) -> CodeType:
        return self._stock.__code__  # torch.export reads it

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._stock)

    def __reduce__(self) -> tuple[Method, tuple[Any, ...]]:
        # An override is copied only as part of someone else's wrapper. The copy must not run on the
        # original's weights, so it becomes the stock method.
        return partial, (self._stock,)


def _slot_of(module: Any, name: str) -> str:
    # A dispatch hook of the accelerate library calls `_old_forward`, and must still run.
    return "_old_forward" if name == "forward" and "_old_forward" in vars(module) else name


def has_wrapped_forward(module: Any) -> bool:
    """Whether an override of `forward` would cover someone else's wrapper."""
    forward = vars(module).get(_slot_of(module, "forward"))
    while isinstance(forward, Override):
        forward = forward.hidden
    return replaces_forward(module, forward)


def replaces_forward(module: Any, attribute: Any) -> bool:
    """False for None, and for the plain bound method that an undone patch leaves behind."""
    return attribute is not None and attribute != MethodType(type(module).forward, module)
