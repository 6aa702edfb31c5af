"""The few methods that `accelerate` overrides on one tower object, and how they are removed.

Other code patches `forward` too, before and after us. None of its patches is lost or bypassed.
"""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable
from functools import partial
from types import CodeType, MethodType
from typing import Any, ClassVar, Protocol
from weakref import WeakValueDictionary

import torch

Method = Callable[..., Any]


class Listener(Protocol):
    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The tower's output, or None to leave the call to the stock `forward`."""

    def count_stock_call(self, cause: str) -> None: ...

    def after_move(self) -> None: ...

    def close(self) -> None: ...


def is_patched(module: Any, name: str, attribute: Any) -> bool:
    """Whether `attribute` replaces the class's method.

    False for None, and for the plain bound method that an undone patch leaves behind.
    """
    if isinstance(attribute, partial) and not attribute.keywords:
        if not attribute.args:
            return is_patched(module, name, attribute.func)
        return (attribute.func, attribute.args) != (getattr(type(module), name), (module,))
    return attribute is not None and attribute != MethodType(getattr(type(module), name), module)


class _Override:
    """An instance attribute that takes the place of a method, and can still call it."""

    # No __dict__, which `functools.wraps` would copy into a later wrapper.
    __slots__ = ("_call", "_name", "_visual", "hidden")

    def __init__(self, visual: Any, name: str, call: Method) -> None:
        self._visual, self._name, self._call = visual, name, call
        self.hidden: Method | None = None  # the instance attribute that was there before

    @property
    def stock(self) -> Method:
        return self.hidden or MethodType(getattr(type(self._visual), self._name), self._visual)

    def call_stock(self, *args: Any, **kwargs: Any) -> Any:
        """Call the stock method directly: torch.compile cannot trace how `stock` binds it."""
        if self.hidden is not None:
            return self.hidden(*args, **kwargs)
        return getattr(type(self._visual), self._name)(self._visual, *args, **kwargs)

    @property
    def __name__(self) -> str:
        return self._name

    @property
    def __code__(self) -> CodeType:
        return self.stock.__code__  # torch.export reads it

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.stock)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Method, tuple[Any, ...]]:
        # An override is copied only as part of someone else's wrapper. The copy must not run on the
        # original's weights, so it becomes the stock method.
        return partial, (self.stock,)


class TowerPatch:
    """The overrides of one tower. A wrapper added later keeps this alive, and still calls it."""

    _existing: ClassVar[WeakValueDictionary[int, TowerPatch]] = WeakValueDictionary()
    _lock: Any = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_lock._at_fork_reinit)

    @classmethod
    def of(cls, visual: Any) -> TowerPatch:
        with cls._lock:
            return cls._existing.setdefault(id(visual), cls(visual))

    def __init__(self, visual: Any) -> None:
        self._visual = visual
        self._listener: Listener | None = None
        calls: dict[str, Method] = {
            "forward": self._forward,
            "_apply": self._move,  # what `.to`, `.cpu` and `.half` call on every module
            "__getstate__": self._state,  # what `copy` and `pickle` call
            "_replicate_for_data_parallel": self._replicate,
        }
        self._overrides = {name: _Override(visual, name, call) for name, call in calls.items()}
        self._installed: set[str] = set()  # overrides that we installed and have not removed

    def stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._overrides["forward"].call_stock(*args, **kwargs)

    @property
    def shadows_wrapper(self) -> bool:
        """Whether our `forward` covers someone else's wrapper, or will once it is installed."""
        slot = self._slot_to_take("forward")
        inner = vars(self._visual).get(slot) if slot else self._overrides["forward"].hidden
        return is_patched(self._visual, "forward", inner)

    def attach(self, listener: Listener) -> None:
        """Install the overrides and send calls to `listener`. An earlier listener is closed."""
        if earlier := self._listener:
            earlier.close()  # without the lock, which a callback of its last requests may need
        with self._lock:
            if self._listener is not None:
                self._listener.close()
            attributes = vars(self._visual)
            for name, override in self._overrides.items():
                if slot := self._slot_to_take(name):
                    override.hidden, attributes[slot] = attributes.get(slot), override
            self._listener, self._installed = listener, set(self._overrides)

    def detach(self, listener: Listener) -> None:
        with self._lock:
            if self._listener is listener:
                self._listener = None
                self._installed -= self._remove_from(vars(self._visual))

    def _slot_to_take(self, name: str) -> str | None:
        """The attribute to put an override in, or None if it is installed, maybe in a wrapper."""
        attributes, override = vars(self._visual), self._overrides[name]
        # A dispatch hook of the accelerate library calls `_old_forward`, and must still run.
        slot = "_old_forward" if name == "forward" and "_old_forward" in attributes else name
        present = attributes.get(slot)
        is_wrapped = (
            name in self._installed
            and present is not override.hidden
            and is_patched(self._visual, name, present)
        )
        return None if present is override or is_wrapped else slot

    def _remove_from(self, attributes: dict[str, Any]) -> set[str]:
        """Remove our overrides from `attributes`, and return the names of those found."""
        found = set()
        for name, override in self._overrides.items():
            for slot in [slot for slot, value in attributes.items() if value is override]:
                found.add(name)
                if slot == name and override.hidden is None:
                    del attributes[slot]
                else:
                    attributes[slot] = override.stock
        return found

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        listener = self._listener
        # Given a precomputed layout, the stock tower can be exported or compiled whole, and calling
        # the listener would cause a graph break.
        is_traced_whole = torch.compiler.is_compiling() and kwargs.get("cu_seqlens") is not None
        if listener is not None and not is_traced_whole:
            output = listener.replay(args, kwargs)
            if output is not None:
                return output
        return self.stock_forward(*args, **kwargs)

    def _move(self, *args: Any, **kwargs: Any) -> Any:
        moved = self._overrides["_apply"].stock(*args, **kwargs)
        if (listener := self._listener) is not None:
            listener.after_move()
        return moved

    def _state(self) -> dict[str, Any]:
        state = dict(self._overrides["__getstate__"].stock())
        self._remove_from(state)
        return state

    def _replicate(self) -> Any:
        if (listener := self._listener) is not None:
            listener.count_stock_call("DataParallel runs copies of the tower (use DDP)")
        replica = self._overrides["_replicate_for_data_parallel"].stock()
        self._remove_from(replica.__dict__)
        return replica
