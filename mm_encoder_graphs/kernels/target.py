"""All that decides where a kernel candidate applies."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .triton_support import triton_release


@dataclass(frozen=True)
class Gpu:
    architecture: int  # the compute capability: 90 on an H100
    shared_memory: int  # the most that one program may have, in bytes

    @classmethod
    def of(cls, device: torch.device) -> Gpu | None:
        if device.type != "cuda":
            return None
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:  # its numbers are not NVIDIA's: an MI200 reports 9.0
            return cls(80, 64 << 10)
        shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(10 * properties.major + properties.minor, shared_memory)


def has_bfloat16(device: torch.device) -> bool:
    gpu = Gpu.of(device)
    return gpu is None or gpu.architecture >= 80


@dataclass(frozen=True)
class Target:
    """Without a card, Triton's interpreter runs the kernels, and it has no hardware limits."""

    gpu: Gpu | None
    dtype: torch.dtype
    uses_triton: bool
    width: int
    head_dim: int
    window_rows: int  # 0 in a tower without windows
    unpadded_mlp: bool = False  # the rows of the down matrix are not multiples of 16 bytes
    aligned_weights: bool = True  # every matrix starts on 16 bytes

    def is_at_least(self, architecture: int) -> bool:
        return self.gpu is None or self.gpu.architecture >= architecture

    def fits(self, shared_elements: int) -> bool:
        """Triton compiles a kernel that needs too much shared memory, and fails at its launch."""
        return self.gpu is None or shared_elements * self.dtype.itemsize <= self.gpu.shared_memory

    @property
    def has_tensor_cores(self) -> bool:
        """Triton uses none before Ampere, and none for exact fp32."""
        return self.gpu is None or (self.dtype != torch.float32 and self.is_at_least(80))

    def can_race(self, num_warps: int) -> bool:
        """Triton 3.6 and 3.7 leave out barriers around Blackwell's asynchronous `tl.dot`.

        Triton issues 9871 and 10590 show it with 4 and 8 warps. Two warps use the older
        synchronous instruction, as fp32 does.
        """
        return (
            self.gpu is not None
            and 100 <= self.gpu.architecture < 120
            and self.has_tensor_cores
            and num_warps >= 4
            and triton_release() < (3, 8)
        )
