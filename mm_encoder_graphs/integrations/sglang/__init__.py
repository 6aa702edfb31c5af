"""The SGLang plug-in's hooks. Every SGLang process imports this, so it imports nothing heavy."""

from __future__ import annotations

import logging
import multiprocessing
import pkgutil
import sys
from functools import partial
from typing import Any

from ...engine.config import ENV_VAR, CaptureConfig, environment_profile
from ...errors import first_line
from .. import plug_ins_are_on

TESTED_RELEASE = "1.0.1"
STATS_SECONDS = 10.0  # between log lines of statistics
BUILD_MODEL = "sglang.srt.model_loader.loader._initialize_model"
PUBLISH_SETTINGS = "sglang.srt.runtime_context.publish"
_ENCODER = "sglang.srt.disaggregation.encoder"
# The (module, attribute) pairs from which --encoder-only takes its workers' entry points.
_WORKER_TARGETS = (
    (f"{_ENCODER}.runtime", "launch_encoder"),
    (f"{_ENCODER}.runtime", "launch_dp_worker"),
    (f"{_ENCODER}.grpc_server", "launch_encoder"),
)

logger = logging.getLogger("sglang.mm_encoder_graphs")
# `sglang.Engine` logs only errors by default, which would hide which tower is in use.
logger.setLevel(logging.INFO)


def register() -> None:
    """SGLang's entry point. It does nothing unless MM_ENCODER_GRAPHS is `1` or a profile."""
    try:
        if plug_ins_are_on():
            _register_hooks(environment_profile())
    except ValueError as error:
        # SGLang would log an `Exception`, and then serve as if the variable were unset.
        raise SystemExit(str(error)) from None
    except (AttributeError, ImportError) as error:
        warn_of_stock_tower(version_mismatch(first_line(error)))


def _register_hooks(profile: CaptureConfig | None) -> None:
    from sglang.srt.environ import envs
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
        raise ValueError(
            f"{ENV_VAR} and SGLANG_VIT_ENABLE_CUDA_GRAPH both capture the vision encoder; "
            "unset one of them"
        )
    hooks = {BUILD_MODEL: partial(_after_build, profile), PUBLISH_SETTINGS: _after_publish}
    for target in hooks:  # so that an SGLang that lacks one gets neither
        pkgutil.resolve_name(target)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AFTER)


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
    """Deal with the workers that load no plug-ins.

    Those of --encoder-only start through `_run_worker`. A rank left with the stock tower would wait
    for ever for the other ranks' shards of its layers.
    """
    if role == "tokenizer" and "sglang.srt.ray" in sys.modules:  # --use-ray, or a RayEngine
        warn_of_stock_tower("SGLang's Ray actors load no plug-ins; start it without Ray")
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


def warn_of_stock_tower(reason: str) -> None:
    logger.warning("mm_encoder_graphs keeps SGLang's own vision tower: %s", reason)


def version_mismatch(difference: object) -> str:
    return f"this SGLang differs from the one supported ({difference}); use SGLang {TESTED_RELEASE}"
