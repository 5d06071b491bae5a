"""The ranks of torch.distributed.

They agree over a group of their own, on the CPU. That never waits for a GPU, and fails at once
when a peer has gone, where NCCL would hang.
"""

import os
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._links import find_link
from giveway.checkpoint._ranks import ALONE, Ranks

T = TypeVar("T")

_SLOWEST_RANK = timedelta(hours=2)


class GlooRanks(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=_SLOWEST_RANK)
        places = self.gather(find_link().place())
        self.reports = places.index(places[self.rank]) == self.rank

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.group)
        return bool(flags.item())

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with torch.device("cpu"):
            dist.all_gather_object(values, value, self.group)
        return values


_known: tuple[object, GlooRanks] | None = None


def current_ranks() -> Ranks:
    global _known
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise CheckpointError(
                "this is one of several ranks, and they cannot agree yet. "
                "Call torch.distributed.init_process_group() first."
            )
        return ALONE
    if dist.get_world_size() == 1:
        return ALONE
    if _known is None or _known[0] is not dist.group.WORLD:
        _known = (dist.group.WORLD, GlooRanks())
    return _known[1]
