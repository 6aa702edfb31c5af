"""Our side of FlashAttention-3. Where a GPU has it, test_attention.py runs the real one."""

import logging
import sys
from functools import partial

import pytest
import torch

from mm_encoder_graphs import FallbackWarning
from mm_encoder_graphs.kernels import flash_attention_3, registry
from mm_encoder_graphs.kernels.flash_attention_3 import (
    bind_flash_attention_3,
    find_flash_attention_3,
)
from tests.support.attention import attend, in_fp64
from tests.support.flash_attention_3 import PACKAGES, install
from tests.support.kernels import assert_rounds_to, interpreted, randn
from tests.support.models import errors, expected, random_pixels, stacked

pytestmark = [interpreted, pytest.mark.usefixtures("pretend_gpu")]
each_package = pytest.mark.parametrize("package", PACKAGES)
on_the_tape = pytest.mark.parametrize("target", [("cpu", "tape")], ids=["tape"])
LENGTHS = [500, 8, 12, 0]


@pytest.fixture
def as_on_an_h100(monkeypatch, pretend_gpu):
    """Chooses kernels as an H100 does, with thresholds lowered so that 32 rows are a long frame."""
    pretend_gpu(90)
    monkeypatch.setattr(registry, "LONGEST_SHORT_FRAME", 16)
    monkeypatch.setattr(registry, "SHORTEST_FA3_FRAME", 32)


def frame_kernels(encoder):
    return [graph["kernels"]["frame_attention"] for graph in encoder.info()["graphs"]]


@each_package
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("part", [slice(None), 2], ids=["row", "one value"])
def test_a_value_that_is_not_finite_stays_in_its_segment_and_its_head(
    monkeypatch, package, poison, part
):
    install(monkeypatch, package)
    small_programs = partial(flash_attention_3.contain_nan, elements=1 << 15)
    monkeypatch.setattr(flash_attention_3, "contain_nan", small_programs)
    qkv = randn("cpu", torch.float16, 530, 3, 2, 72)
    exact = in_fp64(qkv, LENGTHS)
    qkv[503, part, 1, 70] = qkv[520:] = poison
    out = attend(bind_flash_attention_3, qkv, LENGTHS)
    assert out[500:508, 1].isnan().all()
    out[500:508, 1] = exact[500:508, 1]
    assert_rounds_to(out[:520], exact[:520])
    assert (out[520:] == 0).all()


@on_the_tape
@each_package
@pytest.mark.usefixtures("as_on_an_h100")
def test_long_frames_use_it_by_default(make_encoder, monkeypatch, package):
    install(monkeypatch, package)
    encoder = make_encoder("qwen2_vl", "triton", torch.float16, token_budgets=[4, 16])
    assert frame_kernels(encoder) == ["last-tile-64x64", "flash-attention-3"]
    grids = [(1, 4, 6), (1, 2, 6)]
    pixels = random_pixels("qwen2_vl", grids)
    pixels[30] = torch.nan
    good, bad = encoder(pixels, grids).split()
    assert errors(stacked(good), expected("qwen2_vl", pixels[:24], grids[:1])).max() < 1e-2
    assert bad.embeddings.isnan().all()
    assert encoder.stats().replays == 1


@on_the_tape
@pytest.mark.usefixtures("as_on_an_h100")
def test_the_start_up_check_finds_a_nan_that_leaks_between_segments(make_encoder, monkeypatch):
    install(monkeypatch, "own")
    monkeypatch.setattr(flash_attention_3, "contain_nan", lambda qkv, is_real, out: out.zero_())
    with pytest.warns(FallbackWarning, match="flash-attention-3 failed .* not finite") as warned:
        encoder = make_encoder("qwen2_vl", "triton", torch.float16, token_budgets=[8])
    assert [w.category for w in warned].count(FallbackWarning) == 1
    assert frame_kernels(encoder) == ["last-tile-128x64"]


def test_a_vllm_that_was_built_without_it_does_not_count(monkeypatch):
    install(monkeypatch, "vllm").FA3_AVAILABLE = False
    assert find_flash_attention_3() is None


def test_a_broken_package_is_passed_over(monkeypatch, tmp_path, caplog):
    (tmp_path / "flash_attn_interface.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    module = install(monkeypatch, "vllm")
    with caplog.at_level(logging.INFO):
        assert find_flash_attention_3().args == (module,)
    assert "its own package: OSError: undefined symbol" in caplog.text


def test_vllms_is_loaded_without_the_rest_of_vllm(monkeypatch, tmp_path):
    (folder := tmp_path / "vllm" / "vllm_flash_attn").mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").write_text("raise SystemExit('vLLM was imported')")
    (folder / "extension.py").write_text("FA3_AVAILABLE = True")
    (folder / "flash_attn_interface.py").write_text("from .extension import FA3_AVAILABLE")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    try:
        assert find_flash_attention_3().args[0].__file__ == str(folder / "flash_attn_interface.py")
    finally:
        for name in [name for name in sys.modules if "_of_vllm" in name]:
            del sys.modules[name]


def test_sglangs_is_loaded_without_sglang_or_the_hubs_kernels(monkeypatch, tmp_path):
    for name in ("sglang", "kernels"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
        monkeypatch.delitem(sys.modules, name, raising=False)
    (tmp_path / "sgl_fa3.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert find_flash_attention_3().args[0].__file__ == str(tmp_path / "sgl_fa3.py")
    finally:
        sys.modules.pop("sgl_fa3", None)


def test_its_own_package_is_not_imported_under_a_second_name(monkeypatch, tmp_path):
    (tmp_path / "flash_attn_3.py").write_text("raise SystemExit('a second import')")
    monkeypatch.syspath_prepend(tmp_path)
    module = install(monkeypatch, "own")
    assert find_flash_attention_3().args == (module,)
