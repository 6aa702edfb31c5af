"""Install hooks in every SGLang process that builds a model."""

from __future__ import annotations

import multiprocessing
import pkgutil
import sys
from functools import partial
from typing import Any

from ...engine.config import CaptureConfig
from ...errors import first_line
from ..serving.switch import ENV_VAR
from . import register
from .log import version_mismatch, warn_of_stock_tower

BUILD_MODEL = "sglang.srt.model_loader.loader._initialize_model"
PUBLISH_SETTINGS = "sglang.srt.runtime_context.publish"
_ENCODER = "sglang.srt.disaggregation.encoder"
# The (module, attribute) pairs from which --encoder-only takes its workers' entry points.
_WORKER_TARGETS = (
    (f"{_ENCODER}.runtime", "launch_encoder"),
    (f"{_ENCODER}.runtime", "launch_dp_worker"),
    (f"{_ENCODER}.grpc_server", "launch_encoder"),
)


def register_hooks(profile: CaptureConfig | None) -> None:
    try:
        from sglang.srt.environ import envs
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
            raise ValueError(
                f"{ENV_VAR} and SGLANG_VIT_ENABLE_CUDA_GRAPH both capture the vision encoder; "
                "unset one of them"
            )
        hooks = {BUILD_MODEL: partial(_after_build, profile), PUBLISH_SETTINGS: _after_publish}
        for target in hooks:
            pkgutil.resolve_name(target)
        for target, hook in hooks.items():
            HookRegistry.register(target, hook, HookType.AFTER)
    except (AttributeError, ImportError) as error:
        warn_of_stock_tower(version_mismatch(first_line(error)))


def _after_build(
    profile: CaptureConfig | None,
    model: Any,
    model_config: Any,
    load_config: Any,
    *_: Any,
    **__: Any,
) -> None:
    from .models import replace_tower

    replace_tower(model, profile, model_config, load_config)


def _after_publish(*_: Any, role: str, **__: Any) -> None:
    """Start the workers of --encoder-only through `_run_worker`, since they load no plug-ins.

    A rank left with the stock tower would wait for ever for the other ranks' shards of its layers.
    """
    if role != "encoder":
        return
    for module_name, name in _WORKER_TARGETS:
        module = sys.modules.get(module_name)
        if module and not isinstance(target := getattr(module, name), partial):
            setattr(module, name, partial(_run_worker, f"{target.__module__}:{name}"))


def _run_worker(target: str, server_args: Any, *arguments: Any) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry
    from sglang.srt.utils import configure_logger

    # Some workers set up no logging, which would hide the `ready` line.
    configure_logger(server_args, prefix=f" {multiprocessing.current_process().name}")
    register()
    HookRegistry.apply_hooks()
    pkgutil.resolve_name(target)(server_args, *arguments)
