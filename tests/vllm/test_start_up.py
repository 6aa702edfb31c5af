"""What vLLM carries from one process or start to another. Ray itself is never started."""

from types import SimpleNamespace

import vllm
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.ray import ray_env
from vllm.v1.executor.ray_env_utils import get_driver_env_vars
from vllm.v1.worker import startup_plan

from mm_encoder_graphs.engine.config import ENV_VAR
from mm_encoder_graphs.integrations.vllm import register
from mm_encoder_graphs.tuning_tables import TUNING_ENV_VAR
from tests.support.vllm_engine import engine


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


def test_a_start_up_plan_is_reused_only_with_the_same_graphs(served, tmp_path, monkeypatch):
    compute = startup_plan.compute_plan_fingerprint
    monkeypatch.setattr(startup_plan, "compute_plan_fingerprint", compute)

    def planned_bytes(profile, measured):
        """Starts an engine, and does what only a GPU's worker does. Returns the plan it found."""
        (path := tmp_path / "profile.toml").write_text(f'recorder = "tape"\n{profile}')
        environment = {"VLLM_ENABLE_STARTUP_PLAN": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
        with engine(served("qwen2_vl"), path if profile else "0", environment) as llm:
            config = llm.llm.llm_engine.vllm_config
            worker = SimpleNamespace(
                vllm_config=config,
                parallel_config=config.parallel_config,
                cache_config=SimpleNamespace(kv_cache_memory_bytes=None),
                init_snapshot=SimpleNamespace(free_memory=1 << 30),
                rank=0,
                _pp_transport=None,
            )
            startup_plan.maybe_apply_startup_plan(worker)
            startup_plan.maybe_save_startup_plan(worker, measured)
        return worker.cache_config.kv_cache_memory_bytes

    starts = [None, "token_budgets = [16]", "token_budgets = [32]", "token_budgets = [16]  # again"]
    found = [planned_bytes(profile, 100 + index) for index, profile in enumerate(starts)]
    assert found == [None, None, None, 101]
