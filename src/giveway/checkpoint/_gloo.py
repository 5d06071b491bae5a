"""This module implements Ranks on torch.distributed.

The ranks agree over a group of their own, on the CPU. That never waits for a GPU, and fails at once
when a peer has gone, where NCCL would hang.
"""

import os
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._ranks import SINGLE_PROCESS, Ranks

T = TypeVar("T")

_TIMEOUT = timedelta(hours=2)


class GlooRanks(Ranks):
    """These are the ranks of the default process group, joined in a new Gloo group."""

    def __init__(self) -> None:
        self.world = dist.group.WORLD
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        identities = self.gather(find_client().identity())
        self.is_reporter = identities.index(identities[self.rank]) == self.rank

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.group)
        return bool(flags.item())

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with torch.device("cpu"):
            dist.all_gather_object(values, value, self.group)
        return values


_cached: GlooRanks | None = None


def current_ranks() -> Ranks:
    """Return the ranks of this job. The first call for a process group is a collective one."""
    global _cached
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise CheckpointError(
                "this is one of several ranks, and they cannot agree yet. "
                "Call torch.distributed.init_process_group() first."
            )
        return SINGLE_PROCESS
    if dist.get_world_size() == 1:
        return SINGLE_PROCESS
    if _cached is None or _cached.world is not dist.group.WORLD:
        _cached = GlooRanks()
    return _cached
