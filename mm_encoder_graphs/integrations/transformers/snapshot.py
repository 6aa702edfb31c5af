"""A record of all that a tower's code reads, which tells whether any of it has changed.

A full tower has some 8,000 attributes and 400 tensors, and they are compared before every call. So
the comparison runs no Python for each module, and as few calls as possible for each tensor.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections import OrderedDict
from contextlib import suppress
from functools import reduce
from operator import attrgetter, iadd
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .discovery import tower_class_of
from .stock_causes import is_library

_SIGNATURE = (type, Tensor.data_ptr, attrgetter("dtype"), attrgetter("shape"), Tensor.stride)
_PLAIN = {nn.Parameter, Tensor}


class Snapshot:
    """It holds no parameter, so one that is replaced is freed.

    `modules` starts with the tower. `holder` is the module that has the head as a child; only its
    list of children is watched.
    """

    def __init__(self, modules: list[Any], holder: Any) -> None:
        classes = {tower_class_of(modules[0]), *map(type, modules)}
        files = {sys.modules[cls.__module__] for cls in classes if is_library(cls.__module__)}
        configs = {id(m.config): m.config for m in modules if "config" in vars(m)}
        self._modules = modules
        tensor_dicts = [d for m in modules for d in (m._parameters, m._buffers)]
        self._tensor_views = [d.values() for d in tensor_dicts if d]
        # Live containers. Whatever holds one of them is watched too.
        watched: list[Any] = [
            *map(vars, (*modules, *configs.values(), *classes, *files)),
            # `vars` is copied, since another thread may add an attribute or close the encoder.
            *(value for m in modules for value in list(vars(m).values()) if type(value) is list),
            *(m._modules for m in (*modules, holder)),
            *(m._forward_hooks for m in modules[1:]),
            *(m._forward_pre_hooks for m in modules[1:]),
            *(d for d in tensor_dicts if not d),
            ALL_ATTENTION_FUNCTIONS,
        ]
        self._traversed: list[Any] = []
        self._iterated: list[Any] = []
        for each in watched:
            if _is_traversable(each):
                self._traversed.append(each)
            else:
                self._iterated.append(each.values())
        self._objects = self._read_objects()  # kept alive, so that no other gets the same `id`
        self._ids = _ids(self._objects)
        self._signatures = storage_signatures(self.tensors())
        self._guard: Any = None
        self._places: object = None

    def tensors(self) -> list[Tensor]:
        """The parameters and buffers that the modules have now, in the order of the modules."""
        values: list[Tensor | None] = reduce(iadd, self._tensor_views, [])
        return [tensor for tensor in values if tensor is not None]

    def tensors_if_current(self) -> list[Tensor] | None:
        """`tensors()`, or None if anything has changed."""
        if _ids(self._read_objects()) != self._ids:
            return None
        tensors = self.tensors()
        return tensors if self._has_same_signatures(tensors) else None

    def _read_objects(self) -> tuple[object, ...]:
        values = gc.get_referents(*self._traversed)
        return tuple(reduce(iadd, (map(type, self._modules), *self._iterated), values))

    def _has_same_signatures(self, tensors: list[Tensor]) -> bool:
        """torch.compile's guard compares all dtypes, shapes and strides in one call.

        It also fails for what is no change here: tied weights, another `requires_grad`, inference
        mode or autocast. So a failure only means that the signatures themselves must be read.
        """
        # The places come first, so that the guard meets no new tensor: it aborts on a nested one.
        places = _places(tensors)
        if self._guard is not None and places == self._places and self._guard.check(*tensors):
            return True
        if storage_signatures(tensors) != self._signatures:
            return False
        if None not in self._signatures:
            with suppress(AttributeError, TypeError):  # it is private, and torch may drop it
                guard = torch._C._dynamo.guards.TensorGuards
                self._places = places
                self._guard = guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return True


def storage_signatures(tensors: list[Tensor]) -> list[object]:
    """Each tensor's storage, type, address, dtype, shape and strides.

    The address alone would not do: after a storage is freed in place, the parameter's next one may
    get the same. A borrowed storage's object stays alive, so its `id` is never reused. A sharded,
    sparse or traced tensor has no memory of its own, and gets None.
    """
    if set(map(type, tensors)) <= _PLAIN:
        with suppress(RuntimeError):
            storages = map(id, map(Tensor.untyped_storage, tensors))
            return list(zip(storages, *(map(read, tensors) for read in _SIGNATURE), strict=True))
    return [None] if len(tensors) == 1 else [storage_signatures([each])[0] for each in tensors]


def _places(tensors: list[Tensor]) -> object:
    """Each tensor's `id`, storage and address, or None unless all are plain."""
    if set(map(type, tensors)) <= _PLAIN:
        with suppress(RuntimeError):
            storages = map(Tensor.untyped_storage, tensors)
            return _ids((*tensors, *storages)), list(map(Tensor.data_ptr, tensors))
    return None


def _is_traversable(container: Any) -> bool:
    """Whether `gc.get_referents`, which is twice as quick as iteration, gives just its values.

    Python does not promise that: it may leave an object's attributes out of its `__dict__`.
    """
    return type(container) is list or (
        type(container) in (dict, OrderedDict)
        and _ids(tuple(gc.get_referents(container))) == _ids(tuple(container.values()))
    )


def _ids(objects: tuple[object, ...]) -> bytes:
    """Every item's `id`, copied in one piece from the tuple's own array of pointers.

    Comparing the tuples would not do: `==` passes an equal container, whose later changes nothing
    would watch, and it computes on tensors.
    """
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)
