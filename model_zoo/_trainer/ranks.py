"""This process among the others: NCCL on GPUs, gloo on CPUs, and nothing when it is alone."""

import os
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._errors import PixkilnError

T = TypeVar("T")


class Ranks:
    def __init__(self, use_gpu: bool) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.first = self.rank == 0
        self.device = torch.device("cpu")
        if use_gpu:
            if not torch.cuda.is_available():
                raise PixkilnError("The job asks for a GPU, but torch finds none on this node.")
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
        if self.count > 1:
            dist.init_process_group("nccl" if use_gpu else "gloo")

    def share(self, total: int) -> range:
        """This rank's part of `total` items. Parts never overlap, and may be empty."""
        return range(total * self.rank // self.count, total * (self.rank + 1) // self.count)

    def sum(self, values: Tensor) -> Tensor:
        if self.count > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def from_first(self, value: T) -> T:
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def copy_buffers_from_first(self, network: nn.Module) -> None:
        if self.count > 1:
            for buffer in network.buffers():
                dist.broadcast(buffer, 0)

    def parallel(self, network: nn.Module) -> nn.Module:
        if self.count == 1:
            return network
        return DistributedDataParallel(
            network,
            broadcast_buffers=False,
            # This stops DDP from laying out its buckets anew after a first step. A new layout
            # changes the order of the sums, and a resumed job would differ in its last bits.
            find_unused_parameters=self.device.type == "cpu",
        )
