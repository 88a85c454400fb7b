"""A defect detector, as in AnomalyDINO (Damm and others, arXiv 2405.14529).

Each patch of an image is compared with its nearest neighbour in a memory bank of good images'
patches. The image's anomaly score is the mean distance of its worst patches.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .dinov2 import Dinov2

_BLOCKS = (4, 12)
"""Counted from 1. An early block sees shapes and textures, and the last one what they mean.

Each has a bank of its own, or the last one's larger distances would decide alone.
"""
_WORST_SHARE = 0.01
_MIN_SCORE = 1e-4
"""An image that is in the bank has a score of zero, which has no logarithm."""
_MIN_SPREAD = 0.05
_COMPARED_ROWS = 2048
"""Of the bank, at a time. All similarities of a batch at once would take gigabytes."""


def nearest_distances(patches: Tensor, bank: Tensor, excluded: Tensor | None = None) -> Tensor:
    """From N x blocks x patches x width to N x blocks x patches cosine distances.

    `excluded` marks, for each image, the bank's rows that it may not use.
    """
    distances = [_nearest(patches[:, block], rows, excluded) for block, rows in enumerate(bank)]
    return torch.stack(distances, 1)


def _nearest(patches: Tensor, bank: Tensor, excluded: Tensor | None) -> Tensor:
    as_image = patches.transpose(1, 2).unsqueeze(3)  # `TokenLinear` says why this is a convolution.
    nearest = None
    for start in range(0, len(bank), _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        similarities = functional.conv2d(as_image, bank[rows, :, None, None])
        if excluded is not None:
            similarities.masked_fill_(excluded[:, rows, None, None], -1)
        best = similarities.amax(1)
        nearest = best if nearest is None else torch.maximum(nearest, best)
    assert nearest is not None
    return 1 - nearest.flatten(1)


def log_scores(distances: Tensor) -> Tensor:
    """The logarithm of each image's anomaly score, averaged over the blocks, as a column."""
    worst = distances.topk(math.ceil(_WORST_SHARE * distances.shape[2]), dim=2).values
    return worst.mean(2).clamp(min=_MIN_SCORE).log().mean(1, keepdim=True)


class MemoryBank(nn.Linear):
    """The detector's head: the bank, and the layer from `log_scores` to the two logits."""

    bank: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__(1, 2)
        self.register_buffer("bank", torch.zeros(len(_BLOCKS), size, width))

    @torch.no_grad()
    def set_threshold(self, threshold: float, typical: float) -> None:
        """From two `log_scores`. The log-odds of an anomaly are 0 at one, and -1 at the other."""
        slope = 1 / max(threshold - typical, _MIN_SPREAD)
        self.weight.copy_(torch.tensor([[0], [slope]]))
        self.bias.copy_(torch.tensor([0, -slope * threshold]))

    def score_at(self, log_odds: float) -> Tensor:
        return ((log_odds - self.bias[1]) / self.weight[1, 0]).exp()


class Detector(Dinov2):
    """The first class is the normal one."""

    head: MemoryBank

    def __init__(self, name: str, image_size: int, bank_size: int) -> None:
        super().__init__(name, 2, image_size)
        self.head = MemoryBank(bank_size, self.cls_token.shape[2])

    def patches(self, images: Tensor) -> Tensor:
        """N x blocks x patches x width, each with a length of 1."""
        tokens = self.tokens(images)
        kept = []
        for number, block in enumerate(self.blocks, start=1):
            tokens = block(tokens)
            if number in _BLOCKS:
                kept.append(self.norm(tokens)[:, 1:])
        return functional.normalize(torch.stack(kept, 1).float(), dim=3)

    def logits_and_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.patches(images)
        with torch.autocast(patches.device.type, enabled=False):  # Distances may be small.
            logits = self.head(log_scores(nearest_distances(patches, self.head.bank)))
        return logits, patches[:, -1].mean(1)

    @torch.no_grad()
    def heat(self, images: Tensor) -> Tensor:
        """One image's distances on a grid, from 0 to 1. Only an anomaly comes near 1."""
        by_block = nearest_distances(self.patches(images), self.head.bank)[0]
        distances = by_block.clamp(min=_MIN_SCORE).log().mean(0).exp()
        coldest = distances.median().minimum(self.head.score_at(-1))
        hottest = distances.max().maximum(self.head.score_at(1))
        heat = ((distances - coldest) / (hottest - coldest)).clamp(min=0).square()
        return heat.reshape(math.isqrt(len(heat)), -1)
