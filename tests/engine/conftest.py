import pytest

from mm_encoder_graphs import CaptureConfig, VisionEncoder


@pytest.fixture
def cpu_encoder(checkpoint):
    """For tests that fork, which CUDA does not survive."""
    config = CaptureConfig([8, 32], recorder="tape")
    with VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cpu", capture=config) as encoder:
        yield encoder


@pytest.fixture
def encoder(make_encoder):
    return make_encoder("qwen2_vl", token_budgets=[8, 32])
