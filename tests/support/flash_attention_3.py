"""Stand-ins for FlashAttention-3, with the signatures of its three packages and with its quirks."""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import torch

KEY_TILE = 128


def _attend(q, k, v, offsets, longest, out):
    """Like the real one, it reads past a segment in its last tile and leaves padding unwritten."""
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert offsets.dtype == torch.int32
    for start, end in pairwise(offsets.tolist()):
        assert end - start <= longest
        reach = end + -(end - start) % KEY_TILE
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), k[start:reach].float())
        scores[..., end - start :] = -torch.inf
        weights = (scores / q.shape[-1] ** 0.5).softmax(-1)
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, v[start:reach].float())
    return out


def own_function(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, num_splits=1):
    assert (cu_seqlens_q is cu_seqlens_k, max_seqlen_q) == (True, max_seqlen_k)
    return _attend(q, k, v, cu_seqlens_q, max_seqlen_q, q.new_full(q.shape, torch.nan))


def vllm_function(
    q,
    k,
    v,
    max_seqlen_q,
    cu_seqlens_q,
    max_seqlen_k,
    cu_seqlens_k=None,
    out=None,
    num_splits=0,
    fa_version=2,
):
    assert (cu_seqlens_q is cu_seqlens_k, max_seqlen_q, fa_version) == (True, max_seqlen_k, 3)
    out = q.new_full(q.shape, torch.nan) if out is None else out
    return _attend(q, k, v, cu_seqlens_q, max_seqlen_q, out)


def sglang_function(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q=None,
    max_seqlen_k=None,
    num_splits=1,
    out=None,
):
    assert (cu_seqlens_q is cu_seqlens_k, max_seqlen_q) == (True, max_seqlen_k)
    out = q.new_full(q.shape, torch.nan) if out is None else out
    return _attend(q, k, v, cu_seqlens_q, max_seqlen_q, out)


PACKAGES = {
    "own": (["flash_attn_interface"], own_function),
    "vllm": (["vllm", "vllm.vllm_flash_attn"], vllm_function),
    "sglang": (["sgl_fa3"], sglang_function),
}


def install(monkeypatch, package):
    """Installs the stand-in for one of `PACKAGES`. Returns the module."""
    names, function = PACKAGES[package]
    for name in names:
        module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        monkeypatch.setitem(sys.modules, name, module)
    module.flash_attn_varlen_func = function
    return module
