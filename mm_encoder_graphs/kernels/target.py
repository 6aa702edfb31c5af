"""The GPU, dtype and model properties that decide which kernel candidates apply."""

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
        if torch.version.hip:  # AMD's capabilities do not match NVIDIA's: an MI200 reports 9.0
            return cls(80, 64 << 10)
        shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(10 * properties.major + properties.minor, shared_memory)


def has_bfloat16(device: torch.device) -> bool:
    gpu = Gpu.of(device)
    return gpu is None or gpu.architecture >= 80


@dataclass(frozen=True)
class Target:
    """What the kernels run on. With no `gpu`, Triton's interpreter has no hardware limits."""

    gpu: Gpu | None
    dtype: torch.dtype
    uses_triton: bool
    width: int
    head_dim: int
    window_rows: int  # 0 in a tower without windows
    unpadded_mlp: bool = False  # the rows of the down matrix are not multiples of 16 bytes
    aligned_weights: bool = True  # every matrix's address is aligned to 16 bytes

    def is_at_least(self, architecture: int) -> bool:
        return self.gpu is None or self.gpu.architecture >= architecture

    def fits(self, shared_elements: int) -> bool:
        """Whether these fit in shared memory. Triton finds out only at launch, after compiling."""
        return self.gpu is None or shared_elements * self.dtype.itemsize <= self.gpu.shared_memory

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton uses tensor cores, which it does not before Ampere or for exact fp32."""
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
