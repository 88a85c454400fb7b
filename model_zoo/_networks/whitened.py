"""The fast networks for small images, after Keller Jordan's airbench (arXiv 2404.00498)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_PATCH_VALUES = 12  # 2 x 2 pixels of three colours


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[: min(inputs, outputs)])
    return layer


def _norm(width: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(width, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer


def _group(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(inputs, width),
        nn.MaxPool2d(2),
        _norm(width),
        nn.GELU(),
        _convolution(width, width),
        _norm(width),
        nn.GELU(),
    )


class WhitenedNet(nn.Module):
    """A frozen patch-whitening layer, groups of two convolutions, a global maximum and a head."""

    def __init__(self, classes: int, *, widths: tuple[int, ...], stride: int, floor: float) -> None:
        """`floor` is added to each variance, and so bounds how far fine detail is amplified."""
        super().__init__()
        self._floor = floor
        # Without a bias to learn there, the backward pass can stop at the first group.
        self.whiten = nn.Conv2d(3, 2 * _PATCH_VALUES, 2, stride=stride, bias=stride == 1)
        self.whiten.weight.requires_grad_(False)
        inputs = (2 * _PATCH_VALUES, *widths[:-1])
        self.groups = nn.Sequential(*map(_group, inputs, widths))
        self.head = nn.Linear(widths[-1], classes, bias=False)
        nn.init.normal_(self.head.weight)

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Set the first layer from normalised training images."""
        patches = functional.unfold(images.contiguous(), 2, stride=2).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        scaled = directions / (variances.clamp(min=0) + self._floor).sqrt()
        filters = scaled.T.reshape(-1, 3, 2, 2)
        self.whiten.weight.copy_(torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        features = self.groups(functional.gelu(self.whiten(images)))
        features = functional.max_pool2d(features, features.shape[2:]).flatten(1)
        logits: Tensor = self.head(features)
        return logits / self.head.in_features
