"""What a graph cannot follow: changes to the tower, and calls that need the real modules to run."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...adapters.base import Adapter
from ...engine.options import DTYPES
from ...kernels.target import has_bfloat16
from .patching import replaces_forward

# With these the caller brings its own layout, changes attention, or logs every module.
_STOCK_ARGUMENTS = (
    "attention_mask",
    "position_ids",
    "cu_seqlens",
    "window_index",
    "interp_indices",
    "sliding_window",
    "softcap",
    "s_aux",
    "position_bias",
    "debug_io",
)
# transformers' own hooks that change no value: one collects hidden states, one sets requires_grad.
_GRAD_HOOK = "make_inputs_require_grads"
_HARMLESS_HOOKS = ("output_capturing_hook", _GRAD_HOOK)
_HARMLESS_SETTINGS = ("training", "gradient_checkpointing", "name_or_path")
_DROPOUTS = ("dropout", "attention_dropout")
TRACED = "the call is traced or transformed, as by jit.trace, vmap or jvp"


class NeedsStockPath(RuntimeError):
    """Only transformers' own tower can give the right result. The message is the cause."""


def check_call(
    pixels: Any,
    options: Mapping[str, Any],
    device: torch.device,
    dtype: torch.dtype,
    parameters: Iterable[Tensor],
) -> None:
    """`options` are the call's keyword arguments, and the rest describe the tower."""
    if torch.is_grad_enabled() and (
        getattr(pixels, "requires_grad", False) or any(p.requires_grad for p in parameters)
    ):
        raise NeedsStockPath("the call needs gradients (use torch.no_grad() if it does not)")
    if isinstance(pixels, Tensor) and _is_transformed(pixels):
        raise NeedsStockPath(TRACED)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NeedsStockPath("the caller is capturing a CUDA graph of its own")
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        raise NeedsStockPath(
            f"autocast asks for {torch.get_autocast_dtype(device.type)}, but the tower's weights "
            f"are {dtype} (load the tower in the dtype of autocast)"
        )
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise NeedsStockPath("a hook is registered for all modules, which a graph would not call")
    for name in _STOCK_ARGUMENTS:
        if options.get(name) is not None:
            raise NeedsStockPath(f"the call brings its own {name}")


def has_grad_hook(visual: nn.Module) -> bool:
    """Whether the outputs must require gradients where those are on, even from a frozen tower.

    `enable_input_require_grads` asks for that, for reentrant gradient checkpointing.
    """
    inner = islice(visual.modules(), 1, None)
    hooks = (hook for module in inner for hook in module._forward_hooks.values())
    return any(hook.__name__ == _GRAD_HOOK for hook in hooks)


def _is_transformed(pixels: Tensor) -> bool:
    return bool(
        type(pixels) not in (Tensor, nn.Parameter)
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        or forward_ad.unpack_dual(pixels).tangent is not None
    )


class StockTower:
    """The tower as transformers builds it from the config, which is what the graphs compute."""

    def __init__(self, adapter: Adapter, visual: nn.Module) -> None:
        built, ours = adapter.stock_skeleton("eager"), adapter.skeleton()
        _fuse_like(visual, built)
        self._merge = _configured_merge(adapter.record.tower_in(built))
        self._modules = {
            name: (type(module), _settings(module))
            for name, module in built.named_modules()
            if name or not adapter.record.holder
        }
        self.buffers = {
            name: buffer
            for name, buffer in built.named_buffers()
            if name.rpartition(".")[2] in ours.constants
        }
        self._expected = dict(built.named_parameters()) | self.buffers

    def check_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are the parameters, and the buffers that the graphs read."""
        for name in sorted(tensors.keys() | self._expected.keys()):
            tensor, expected = tensors.get(name), self._expected.get(name)
            if (
                tensor is None
                or expected is None
                or type(tensor) is not (Tensor if name in self.buffers else nn.Parameter)
                or tensor.layout != torch.strided
                or tensor.shape != expected.shape
                or tensor.dtype
                not in (DTYPES.values() if expected.is_floating_point() else [expected.dtype])
            ):
                raise NeedsStockPath(
                    f"{name} is not the config's plain {' or '.join(DTYPES)} parameter; "
                    "it may be quantised, pruned or sharded"
                )
            # A convolution's weight may be in any order.
            if tensor.ndim < 4 and not tensor.is_contiguous():
                raise NeedsStockPath(f"{name} is not contiguous, as the kernels need it to be")
        first = tensors[next(iter(self._expected))]
        device, dtype = first.device, first.dtype
        # The frequencies are fp32 beside weights of any dtype, until the model is cast.
        placements = {
            f"{dtype if name in self.buffers else tensor.dtype} on {tensor.device}"
            for name, tensor in tensors.items()
        }
        if len(placements) > 1 or device.type not in ("cpu", "cuda"):
            found = ", ".join(sorted(placements))
            raise NeedsStockPath(f"the tower is not in one dtype on one CPU or GPU: {found}")
        if not all(tensor.untyped_storage().nbytes() for tensor in tensors.values()):
            raise NeedsStockPath("a parameter's storage has been freed, as sharding does")
        if dtype == torch.bfloat16 and not has_bfloat16(device):
            raise NeedsStockPath(f"{device} has no bfloat16; load the model in float16")

    def check_modules(self, modules: Mapping[str, Any]) -> None:
        """`modules` are named as the weights are. The tower comes first."""
        tower = next(iter(modules.values()))
        for name, module in modules.items():
            stock_type, settings = self._modules.get(name, (None, {}))
            if module is not tower and type(module) is not stock_type:
                kind = f"{type(module).__module__}.{type(module).__name__}"
                raise NeedsStockPath(f"{name} is a {kind}, as in a LoRA or quantised tower")
            if module is not tower and _has_hook(module):
                raise NeedsStockPath(f"{name} has a hook, which a graph would not call")
            if getattr(getattr(module, "_hf_hook", None), "offload", False):
                raise NeedsStockPath(f"{name or 'the tower'} is offloaded")
            if not isinstance(module, nn.ModuleList) and _runs_other_code(module):
                raise NeedsStockPath(f"{name or 'the tower'} runs code that is not transformers'")
            if "config" in vars(module):
                function = ALL_ATTENTION_FUNCTIONS.get(kind := module.config._attn_implementation)
                if function is not None and not _is_library_code(function):
                    raise NeedsStockPath(f"the attention function {kind!r} is not transformers'")
            for key, value in settings.items():
                if (found := _comparable(getattr(module, key, None))) != value:
                    setting = f"{name}.{key}".lstrip(".")
                    raise NeedsStockPath(f"{setting} is {found!r}, but the config gives {value!r}")
            if module.training and any(getattr(module, key, 0) for key in _DROPOUTS):
                raise NeedsStockPath(f"{name} is in training mode, and has dropout")
        if missing := self._modules.keys() - modules.keys():
            raise NeedsStockPath(f"{min(missing)} has been removed")
        if _configured_merge(tower) != self._merge:
            raise NeedsStockPath("the config's spatial_merge_size has changed")


def _fuse_like(visual: nn.Module, built: Any) -> None:
    """Give `built` the patch embedding of transformers' `fusion_config`, if `visual` has it."""
    fused = type(getattr(visual, "patch_embed", None))
    if fused.__module__ != "transformers.fusion_mapping":
        return
    embed = built.patch_embed
    width, volume = embed.proj.weight.flatten(1).shape
    embed.linear_proj = nn.Linear(volume, width, embed.proj.bias is not None, device="meta")
    embed.__class__, embed.patch_volume = fused, volume
    del embed.proj


def _configured_merge(tower: Any) -> int | None:
    """The one size that some towers read from their config at every call."""
    return getattr(tower.config, "spatial_merge_size", None)


def _has_hook(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if _only_moves_inputs(module, forward):
        forward = module._old_forward
    return bool(
        module._forward_pre_hooks
        or replaces_forward(module, forward)
        or not all(
            getattr(hook, "__name__", "") in _HARMLESS_HOOKS and _is_library_code(hook)
            for hook in list(module._forward_hooks.values())
        )
    )


def _only_moves_inputs(module: nn.Module, forward: Any) -> bool:
    """Whether `forward` is the hook that `device_map` gives every module, even on one device."""
    hook_class = type(getattr(module, "_hf_hook", None))
    return (
        isinstance(forward, partial)
        and getattr(forward.func, "__module__", "") == hook_class.__module__ == "accelerate.hooks"
        and hook_class.__name__ == "AlignDevicesHook"
    )


def _settings(module: nn.Module) -> dict[str, object]:
    """Plain attributes, such as a norm's epsilon or the blocks that attend over whole frames."""
    return {
        key: _comparable(value)
        for key, value in vars(module).items()
        if not key.startswith("_")
        and key not in _HARMLESS_SETTINGS
        and (isinstance(value, int | float | str | tuple | list | None) or callable(value))
    }


def _comparable(value: object) -> object:
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__
    value = value.tolist() if isinstance(value, np.ndarray | Tensor) else value
    return tuple(value) if isinstance(value, list) else value


def is_library(module_name: str) -> bool:
    # Where Hugging Face's `kernels` is installed, it wraps some of transformers' attention classes.
    if module_name.startswith(("kernels.layer.layer", "kernels._internals.layer.")):
        return True
    return module_name.partition(".")[0] in ("torch", "transformers", "builtins", "functools")


def _is_library_code(function: Any) -> bool:
    """Whether a function, and all that it wraps, is library code.

    This goes by `__globals__`, since `functools.wraps` copies `__module__`.
    """
    if isinstance(function, partial):
        return _is_library_code(function.func)
    namespace = getattr(function, "__globals__", {"__name__": type(function).__module__})
    inner = getattr(function, "__wrapped__", None)
    return is_library(namespace.get("__name__", "")) and (inner is None or _is_library_code(inner))


def _runs_other_code(module: nn.Module) -> bool:
    """Whether `forward` is replaced, or anything in its file that it names, at any depth."""
    pending, seen = [type(module).forward], set[str]()
    if not (_is_library_code(pending[0]) and _is_library_code(type(module).__call__)):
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
            if not _is_library_code(found):
                return True
            if getattr(inspect.unwrap(found), "__globals__", None) is scope:
                pending.append(found)
    return False
