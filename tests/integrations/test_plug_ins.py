"""The entry points of the two plug-ins, and the variable that switches them on."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.integrations import sglang, vllm


@pytest.fixture
def fake_sglang(monkeypatch):
    """A mock whose attributes are the modules of `sglang.srt` that the hooks use."""
    root = Mock()
    root.srt.environ.envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get.return_value = False
    monkeypatch.setitem(sys.modules, "sglang", root)
    for name in ("environ", "plugins.hook_registry", "utils", "disaggregation.encoder.runtime"):
        module = root.srt
        for part in name.split("."):
            module = getattr(module, part)
        monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", module)
    monkeypatch.setenv("MM_ENCODER_GRAPHS", "1")
    return root.srt


@pytest.mark.parametrize("value", [None, "", "0"])
def test_switched_off_the_plug_ins_import_nothing_heavy(value):
    environment = {k: v for k, v in os.environ.items() if k != "MM_ENCODER_GRAPHS"}
    if value is not None:
        environment["MM_ENCODER_GRAPHS"] = value
    code = (
        "import sys; from mm_encoder_graphs.integrations import sglang, vllm; "
        "sglang.register(); vllm.register(); "
        "print(sys.modules.keys() & {'numpy', 'torch', 'transformers', 'triton', 'sglang', 'vllm'})"
    )
    command = [sys.executable, "-c", code]
    assert subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT) == b"set()\n"


def test_the_switch_is_one_or_a_profile(monkeypatch, tmp_path):
    profiles = []
    models = SimpleNamespace(register_models=profiles.append)
    monkeypatch.setitem(sys.modules, f"{vllm.__name__}.models", models)
    (tmp_path / "a.toml").write_text("max_tokens = 64")
    for value in ("1", str(tmp_path / "a.toml"), "latency"):
        monkeypatch.setenv("MM_ENCODER_GRAPHS", value)
        vllm.register()
    assert profiles == [None, CaptureConfig(max_tokens=64), CaptureConfig(max_patches=8192)]


@pytest.mark.parametrize(("plug_in", "error"), [(vllm, ValueError), (sglang, SystemExit)])
@pytest.mark.parametrize(
    ("value", "cause"),
    [("true", "true"), ("typo.toml", "'max_tokens'"), ("huge.toml", "limit of 4,194,304")],
)
def test_any_other_value_stops_start_up(monkeypatch, tmp_path, plug_in, error, value, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("max_token = 64")
    (tmp_path / "huge.toml").write_text("max_tokens = 1_000_000_000")
    monkeypatch.setenv("MM_ENCODER_GRAPHS", value)
    with pytest.raises(error, match=f"MM_ENCODER_GRAPHS must be 0, 1 or .*{cause}"):
        plug_in.register()


def test_sglangs_own_encoder_graphs_stop_start_up(fake_sglang):
    fake_sglang.environ.envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get.return_value = True
    with pytest.raises(SystemExit, match="unset one of them"):
        sglang.register()


def test_the_workers_of_an_encoder_server_install_the_hooks_first(fake_sglang):
    registry = fake_sglang.plugins.hook_registry.HookRegistry
    runtime = fake_sglang.disaggregation.encoder.runtime
    worker = runtime.launch_encoder = fake_sglang.utils.launch_encoder
    worker.__module__ = "sglang.srt.utils"  # SGLang too defines it in another module
    sglang.register()
    hooks = {call.args[0]: call.args[1] for call in registry.register.mock_calls}
    for _ in range(2):
        hooks[sglang.PUBLISH_SETTINGS](role="encoder")

    fake_sglang.reset_mock()
    runtime.launch_encoder("settings", 3)
    calls = [name.rpartition(".")[2] for name, _, _ in fake_sglang.mock_calls]
    assert calls[-4:] == ["register", "register", "apply_hooks", "launch_encoder"]
    worker.assert_called_once_with("settings", 3)


def test_sglang_on_ray_says_that_it_keeps_its_tower(fake_sglang, monkeypatch, caplog):
    sglang.register()
    calls = fake_sglang.plugins.hook_registry.HookRegistry.register.mock_calls
    after_publish = {call.args[0]: call.args[1] for call in calls}[sglang.PUBLISH_SETTINGS]
    after_publish(role="tokenizer")
    assert caplog.messages == []
    monkeypatch.setitem(sys.modules, "sglang.srt.ray", fake_sglang.ray)
    for role in ("tokenizer", "detokenizer"):
        after_publish(role=role)
    (line,) = caplog.messages
    assert "keeps SGLang's own vision tower: SGLang's Ray actors" in line
