"""This process's rank among those that torchrun started. Ranks share no work and no state."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

_BARRIER_TIMEOUT = timedelta(days=20)


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1
    local: int | None = None  # its number on this machine

    @classmethod
    def from_environment(cls) -> Rank:
        names = [name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if name in os.environ]
        if names[:2] != ["RANK", "WORLD_SIZE"]:
            return cls()
        texts = [os.environ[name] for name in names]
        if not all(map(str.isdecimal, texts)) or int(texts[0]) >= int(texts[1]):
            given = ", ".join(f"{name}={text}" for name, text in zip(names, texts, strict=True))
            raise ValueError(f"the environment does not describe a rank: {given}")
        return cls(*map(int, texts))

    def owns(self, key: int) -> bool:
        return key % self.world_size == self.number

    def device(self, asked: str | None) -> str | None:
        import torch

        if self.local is None or asked not in (None, "cuda") or not torch.cuda.is_available():
            return asked
        # A scheduler may show each rank only its own GPU.
        device = f"cuda:{self.local % torch.cuda.device_count()}"
        torch.cuda.set_device(device)  # keeps the ranks from all allocating on the first GPU
        return device

    @contextmanager
    def exit_barrier(self) -> Iterator[None]:
        """Wait for the other ranks at the end of the block.

        torchrun kills all ranks when one exits with a failure, as a rank does after a bad file. A
        gloo barrier also notices a rank that has died.
        """
        if self.world_size == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
            yield
            return
        import torch.distributed as dist

        try:
            store, _, _ = next(dist.rendezvous("env://"))
            # torchrun's store outlives a restart, with the addresses of the dead ranks in it.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
            dist.init_process_group(
                "gloo", store=store, rank=self.number, world_size=self.world_size
            )
        except RuntimeError as error:
            raise OSError(f"the ranks cannot connect; set GLOO_SOCKET_IFNAME ({error})") from None
        try:
            barrier_group: Any = dist.new_group(timeout=_BARRIER_TIMEOUT)
            yield
            try:
                dist.barrier(barrier_group)
            except RuntimeError:
                raise OSError("another rank stopped early; run the command again") from None
        finally:
            dist.destroy_process_group()
