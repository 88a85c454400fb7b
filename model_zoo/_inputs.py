"""From stored pixels to what a network takes, and the average over test-time views."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._card import Preprocessing
from ._recipes import Views


class Normalize(nn.Module):
    """N x H x W x 3 values from 0 to 255, to channels-last floats."""

    scale: Tensor
    offset: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        # Repeated along a row of pixels: broadcasting over three values is slow on a CPU.
        self.register_buffer("scale", (1 / (255 * std)).repeat(preprocessing.size, 1))
        self.register_buffer("offset", (-mean / std).repeat(preprocessing.size, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.offset, pixels.float(), self.scale).permute(0, 3, 1, 2)


def averaged_logits(network: Callable[[Tensor], Tensor], images: Tensor, views: Views) -> Tensor:
    def both_ways(batch: Tensor) -> Tensor:
        return (network(batch) + network(batch.flip(3))) / 2

    if views == "plain":
        return network(images)
    if views == "mirror":
        return both_ways(images)
    padded = functional.pad(images, (1, 1, 1, 1), mode="reflect")
    shifted = both_ways(padded[..., :-2, :-2]) + both_ways(padded[..., 2:, 2:])
    return both_ways(images) / 2 + shifted / 4


def scoring_batch_size(image_size: int, device: torch.device) -> int:
    """Large enough to fill a GPU, or small enough to stay in a CPU's cache."""
    area = image_size**2
    if device.type == "cpu":
        # Networks for photos have large weights, which take about eight images to repay reading.
        images = max(2**16 // area, min(8, 2**19 // area))
    else:
        images = 2**22 // area
    return max(4, min(2048, images))
