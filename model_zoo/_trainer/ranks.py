"""This process among the others: NCCL on GPUs, gloo on CPUs, and nothing when it is alone."""

import os
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from .._errors import PixkilnError

T = TypeVar("T")


class Ranks:
    def __init__(self, use_gpu: bool, *, needs_group: bool = False) -> None:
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
        if self.count > 1 or needs_group:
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
            # Not through NCCL, which would stage all of it on every GPU.
            group: Any = dist.new_group(backend="gloo") if self.device.type == "cuda" else None
            dist.broadcast_object_list(box, group=group)
        return box[0]

    def copy_buffers_from_first(self, network: nn.Module) -> None:
        if self.count > 1:
            for buffer in network.buffers():
                dist.broadcast(buffer, 0)
