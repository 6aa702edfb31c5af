"""For tests only: a platform plug-in under which the official vLLM wheel runs on a CPU.

That wheel is built for CUDA and lacks vLLM's compiled CPU operators. This supplies the language
model's in plain PyTorch. It decodes greedily, without speculation or sliding windows, and touches
nothing of the vision tower, the weight loaders or the server.
"""

import os


def platform():
    if os.environ.get("MM_ENCODER_GRAPHS_TEST_VLLM") == "1":
        return "vllm_test_platform.platform_class.PlainCpuPlatform"
    return None
