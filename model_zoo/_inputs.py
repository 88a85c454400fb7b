"""Running a network on decoded pixels: normalization, test-time augmentation and batch size."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._card import Preprocessing
from ._recipes import Views


class Normalize(nn.Module):
    """Turns N x H x W x 3 values from 0 to 255 into N x 3 x H x W floats, stored channels-last."""

    scale: Tensor
    offset: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean = torch.tensor(preprocessing.mean)
        std = torch.tensor(preprocessing.std)
        # These are repeated for a whole row of pixels, since a CPU broadcasts three values slowly.
        self.register_buffer("scale", (1 / (255 * std)).repeat(preprocessing.size, 1))
        self.register_buffer("offset", (-mean / std).repeat(preprocessing.size, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.offset, pixels.float(), self.scale).permute(0, 3, 1, 2)


def tta_logits(network: Callable[[Tensor], Tensor], images: Tensor, views: Views) -> Tensor:
    """The network's logits with test-time augmentation, as `Recipe.views` describes it."""

    def with_flip(batch: Tensor) -> Tensor:
        return (network(batch) + network(batch.flip(3))) / 2

    if views == "plain":
        return network(images)
    if views == "mirror":
        return with_flip(images)
    padded = functional.pad(images, (1, 1, 1, 1), mode="reflect")
    shifted_down_right = padded[..., :-2, :-2]
    shifted_up_left = padded[..., 2:, 2:]
    shifted_logits = with_flip(shifted_down_right) + with_flip(shifted_up_left)
    return with_flip(images) / 2 + shifted_logits / 4


def scoring_batch_size(image_size: int, device: torch.device) -> int:
    """A batch size that is large enough to keep a GPU busy, or that fits in a CPU's cache."""
    image_pixels = image_size**2
    if device.type == "cpu":
        fits_in_cache = 2**16 // image_pixels
        # Networks for photos have large weights. Reading them once should serve about eight images.
        amortizes_weights = min(8, 2**19 // image_pixels)
        batch_size = max(fits_in_cache, amortizes_weights)
    else:
        batch_size = 2**23 // image_pixels
    return max(4, min(2048, batch_size))
