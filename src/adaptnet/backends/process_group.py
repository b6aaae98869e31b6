"""The processes that train one run data-parallel, each on its shard of every batch."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A rank waits while another reads data, saves, or trains the rest of its packs.
COLLECTIVE_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    gpu_group: Any = None  # for tensors on a GPU; None is the default group, which is gloo

    def bind_device(self, device: torch.device) -> "ProcessGroup":
        """Return the group for training on `device`. Every rank must call this."""
        if self.world_size == 1 or device.type != "cuda":
            return self
        return replace(self, gpu_group=create_nccl_group(device))

    def get_batch_shard(self, batch_size: int) -> slice:
        rank, count = self.rank, self.world_size
        return slice(batch_size * rank // count, batch_size * (rank + 1) // count)

    def all_reduce_sum(self, tensor: Tensor) -> None:
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self._get_group(tensor))

    def broadcast_from_rank_zero(self, tensor: Tensor) -> None:
        """Copy rank 0's values, so that ranks that round differently reach the same decisions."""
        if self.world_size > 1:
            dist.broadcast(tensor, src=0, group=self._get_group(tensor))

    def _get_group(self, tensor: Tensor) -> Any:
        return self.gpu_group if tensor.is_cuda else None

    def all_reduce_any(self, flag: bool) -> bool:
        if self.world_size == 1:
            return flag
        votes = torch.tensor(int(flag))
        self.all_reduce_sum(votes)
        return bool(votes)


SINGLE_PROCESS = ProcessGroup()


def create_nccl_group(device: torch.device) -> Any:
    """Return an NCCL group of all ranks, or None where two share a GPU, which NCCL refuses."""
    gpu_ids = [""] * dist.get_world_size()
    dist.all_gather_object(gpu_ids, str(torch.cuda.get_device_properties(device).uuid))
    if len(set(gpu_ids)) < len(gpu_ids) or not dist.is_nccl_available():
        return None
    return dist.new_group(timeout=COLLECTIVE_TIMEOUT, backend="nccl")
