"""These tests need the real SGLang, and are collected only under scripts/test_sglang.sh."""

import json
import os

import pytest

if os.environ.get("MM_ENCODER_GRAPHS_TEST_SGLANG") != "1":
    collect_ignore_glob = ["*"]
else:
    import psutil

    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "SGLang may only start in a network with nothing but loopback"
    os.environ |= {
        "SGLANG_HOST_IP": "127.0.0.1",  # otherwise it finds its address through a public host
        "GLOO_SOCKET_IFNAME": "lo",
        "DO_NOT_TRACK": "1",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_NCCL_SO_PATH": "/nonexistent",  # otherwise several ranks use NCCL on a CPU
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHDYNAMO_DISABLE": "1",
    }
    os.environ.pop("TRITON_INTERPRET", None)


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    os.environ["HOME"] = str(tmp_path_factory.mktemp("home"))  # for SGLang's caches


@pytest.fixture(scope="session")
def profile(tmp_path_factory):
    """Pictures here have up to 100 tokens, so the largest run eagerly."""
    path = tmp_path_factory.mktemp("profile") / "tape.toml"
    path.write_text('recorder = "tape"\ntoken_budgets = [16, 64]\n')
    return path


@pytest.fixture(scope="session")
def served(whole_checkpoint):
    def checkpoint(model_type, **options):
        made = whole_checkpoint(model_type, **options)
        config = json.loads((path := made.folder / "config.json").read_text())
        # Keys of the published configs, which SGLang reads and transformers does not write.
        if model_type == "qwen2_vl":
            config["vision_config"]["in_chans"] = 3
        if model_type.startswith("qwen3_5"):
            config["text_config"] |= {"full_attention_interval": 1, "partial_rotary_factor": 1.0}
            config["vision_config"]["deepstack_visual_indexes"] = []
        path.write_text(json.dumps(config))
        return made

    return checkpoint
