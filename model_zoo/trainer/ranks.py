"""The process group: NCCL on GPUs, gloo on CPUs, and none for a single process."""

import os
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..errors import PixkilnError
from ..events import emit

T = TypeVar("T")


class Ranks:
    """This process's rank and device, and collective operations that also work with one rank."""

    def __init__(self, use_gpu: bool, *, needs_group: bool = False) -> None:
        """With `needs_group`, even a single process starts a process group."""
        self.rank = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.is_first = self.rank == 0
        self.device = torch.device("cpu")
        if use_gpu:
            if not torch.cuda.is_available():
                raise PixkilnError("The job asks for a GPU, but torch finds none on this node.")
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
            # cudnn.benchmark stays off: docs/performance.md says what it would cost.
        if self.world_size > 1 or needs_group:
            dist.init_process_group("nccl" if use_gpu else "gloo")

    def shard(self, total: int) -> range:
        """This rank's part of `total` items. The parts never overlap, and may be empty."""
        start = total * self.rank // self.world_size
        stop = total * (self.rank + 1) // self.world_size
        return range(start, stop)

    def sum(self, values: Tensor) -> Tensor:
        """The sum over all ranks. `values` is not changed."""
        if self.world_size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        return bool(self.sum(torch.tensor(int(flag))))

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self.any(False)

    def broadcast(self, value: T) -> T:
        """Return the first rank's `value` on every rank."""
        if self.world_size == 1:
            return value
        group: Any = None
        if self.device.type == "cuda":  # NCCL would copy the whole value to every GPU.
            group = dist.new_group(backend="gloo")
        values = [value]
        dist.broadcast_object_list(values, group=group)
        return values[0]

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Overwrite each rank's buffers, such as batch norm statistics, with the first rank's."""
        if self.world_size > 1:
            for buffer in network.buffers():
                dist.broadcast(buffer, src=0)

    def emit_from_first(self, kind: str, **fields: object) -> None:
        """Emit an event once for the whole job."""
        if self.is_first:
            emit(kind, **fields)
