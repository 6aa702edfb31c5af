import pytest


@pytest.fixture
def encoder(make_encoder):
    return make_encoder("qwen2_vl", token_budgets=[8, 32])
