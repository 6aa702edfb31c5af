"""What vLLM carries from one process or start to another. Ray itself is never started."""

import vllm
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.ray import ray_env
from vllm.v1.executor.ray_env_utils import get_driver_env_vars

from mm_encoder_graphs.engine.config import ENV_VAR
from mm_encoder_graphs.integrations.vllm import register
from mm_encoder_graphs.tuning_tables import TUNING_ENV_VAR


def test_our_variables_reach_ray_actors(monkeypatch):
    prefixes = ray_env.DEFAULT_ENV_VAR_PREFIXES - {ENV_VAR}
    monkeypatch.setattr(ray_env, "DEFAULT_ENV_VAR_PREFIXES", prefixes)
    monkeypatch.setattr(vllm.ModelRegistry, "models", dict(vllm.ModelRegistry.models))
    monkeypatch.setattr(BaseModelLoader, "create_model", BaseModelLoader.create_model)
    ours = {ENV_VAR: "latency", TUNING_ENV_VAR: "/tables/h100.json"}
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    assert not ours.keys() & ray_env.get_env_vars_to_copy()
    register()
    assert ours.keys() <= ray_env.get_env_vars_to_copy()  # for the engines of data parallelism
    assert ours.items() <= get_driver_env_vars(set()).items()  # for an engine's workers
