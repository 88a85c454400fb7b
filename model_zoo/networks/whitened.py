"""Fast networks for small images, based on Keller Jordan's airbench (arXiv 2404.00498)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_PATCH_VALUES = 2 * 2 * 3
"""A patch is 2 x 2 pixels of three colours."""
_WHITENING_CHANNELS = 2 * _PATCH_VALUES
"""One filter for each eigenvector of the patches, and one for its negative."""


class WhitenedNet(nn.Module):
    """A frozen patch-whitening layer, blocks of two convolutions, global max pooling and a head."""

    def __init__(
        self, num_classes: int, *, widths: tuple[int, ...], stride: int, epsilon: float
    ) -> None:
        """`epsilon` is added to each variance, which limits how much fine detail is amplified."""
        super().__init__()
        self._epsilon = epsilon
        # If this layer has no bias to train, the backward pass can stop at the first block.
        self.whiten = nn.Conv2d(3, _WHITENING_CHANNELS, 2, stride=stride, bias=stride == 1)
        self.whiten.weight.requires_grad_(False)
        channels = (_WHITENING_CHANNELS, *widths)
        blocks = [_block(inputs, outputs) for inputs, outputs in pairwise(channels)]
        self.groups = nn.Sequential(*blocks)
        self.head = nn.Linear(widths[-1], num_classes, bias=False)
        nn.init.normal_(self.head.weight)

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Compute the first layer's filters from normalized training images."""
        patches = functional.unfold(images.contiguous(), 2, stride=2)
        patches = patches.transpose(1, 2).flatten(0, 1)  # One row per patch.
        covariance = patches.T @ patches / len(patches)
        variances, eigenvectors = torch.linalg.eigh(covariance)
        scaled = eigenvectors / (variances.clamp(min=0) + self._epsilon).sqrt()
        filters = scaled.T.reshape(-1, 3, 2, 2)
        self.whiten.weight.copy_(torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        features = self.groups(functional.gelu(self.whiten(images)))
        features = functional.max_pool2d(features, features.shape[2:]).flatten(1)
        logits: Tensor = self.head(features)
        return logits / self.head.in_features


def sprint_net(num_classes: int) -> WhitenedNet:
    return WhitenedNet(num_classes, widths=(32, 96), stride=2, epsilon=1e-2)


def speedrun_net(num_classes: int) -> WhitenedNet:
    return WhitenedNet(num_classes, widths=(64, 256, 256), stride=1, epsilon=5e-4)


def _block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(in_channels, out_channels),
        nn.MaxPool2d(2),
        _batch_norm(out_channels),
        nn.GELU(),
        _convolution(out_channels, out_channels),
        _batch_norm(out_channels),
        nn.GELU(),
    )


def _convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Its first filters are initialized to the identity."""
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[: min(in_channels, out_channels)])
    return layer


def _batch_norm(channels: int) -> nn.BatchNorm2d:
    """Only its bias is trained."""
    layer = nn.BatchNorm2d(channels, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer
