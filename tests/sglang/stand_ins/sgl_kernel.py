"""Stubs for SGLang's compiled kernels, so that it can be imported. All but two fail when called."""

import torch


def fused_qk_gemma_rmsnorm_with_gate_cpu(q_gate, k, q_weight, k_weight, eps, head_dim, heads):
    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, (head_dim,), 1 + weight, eps)

    q, gate = q_gate.unflatten(1, (heads, 2, head_dim)).unbind(2)
    return norm(q, q_weight), norm(k.unflatten(1, (-1, head_dim)), k_weight), gate.contiguous()


def fused_sigmoid_mul_cpu(x, gate):
    x.mul_(gate.sigmoid())


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return kernel


class Operators(type(torch.ops.sgl_kernel)):
    """Model files look up CPU operators as they are imported."""

    def __getattr__(self, name):
        # SGLang has a fallback for the fused norms, which it takes only if they are absent.
        if name.endswith("_cpu") and not name.startswith("fused_qk_norm"):
            return globals().get(name) or __getattr__(name)
        return super().__getattr__(name)


torch.ops.sgl_kernel.__class__ = Operators
