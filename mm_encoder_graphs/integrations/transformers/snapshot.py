"""A quick test of whether anything that a tower's code reads has changed. It runs at every call."""

from __future__ import annotations

import sys
from contextlib import suppress
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from .discovery import tower_class_of
from .replaced_code import is_library

_SIGNATURE = (type, Tensor.data_ptr, attrgetter("dtype"), attrgetter("shape"), Tensor.stride)


class Snapshot:
    """`modules` starts with the tower. No parameter is held, so one that is replaced is freed.

    `holder` is the module that has the head as a child; only its list of children is watched.
    """

    def __init__(self, modules: list[Any], holder: Any) -> None:
        classes = {tower_class_of(modules[0]), *map(type, modules)}
        files = {sys.modules[cls.__module__] for cls in classes if is_library(cls.__module__)}
        configs = {id(m.config): m.config for m in modules if "config" in vars(m)}
        self.configs, self._modules = list(configs.values()), modules
        # Live views, so that reading them all again runs no Python for each module.
        self._views = [
            *(vars(owner).values() for owner in (*modules, *self.configs, *classes, *files)),
            # `vars` is copied, since another thread may add an attribute or close the encoder.
            *(value for m in modules for value in list(vars(m).values()) if type(value) is list),
            *(m._modules.values() for m in (*modules, holder)),
            *(m._forward_hooks.values() for m in modules[1:]),
            *(m._forward_pre_hooks.values() for m in modules[1:]),
        ]
        self._tensor_views = [d.values() for m in modules for d in (m._parameters, m._buffers)]
        self._objects, self._signatures = self._read()

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in chain.from_iterable(self._tensor_views) if tensor is not None]

    def is_current(self) -> bool:
        objects, signatures = self._read()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and signatures == self._signatures
        )

    def _read(self) -> tuple[list[object], list[object]]:
        objects = [*map(type, self._modules), *chain.from_iterable(self._views)]
        return objects, storage_signatures(self.tensors())


def storage_signatures(tensors: list[Tensor]) -> list[object]:
    """Each tensor's type, address, dtype, shape and strides.

    A sharded, sparse or traced tensor has no memory of its own, and gets None.
    """
    if set(map(type, tensors)) <= {nn.Parameter, Tensor}:
        with suppress(RuntimeError):
            return list(zip(*(map(read, tensors) for read in _SIGNATURE), strict=True))
    return [None] if len(tensors) == 1 else [storage_signatures([tensor])[0] for tensor in tensors]
