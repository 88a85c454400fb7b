"""A network for details of a few pixels: local features, and the strongest of each in the image.

The first three stages of a ResNet-18 give a feature map with a stride of 16. Small heads look for
patterns at each of its positions, so a defect counts wherever it is, however large the image.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

NAME = "resnet18_local"
"""Stored models name this network, so it must never change."""
CHANNELS = 128 + 256
MEMBERS = 5
"""The head is an ensemble. Cross-validation fits each member without one fold."""
_MEMBER_WIDTH = 32
_STRIDE = 16


class LocalHead(nn.Linear):
    """The members side by side: two convolutions, a maximum over positions, and this layer."""

    def __init__(self, num_classes: int) -> None:
        width = MEMBERS * _MEMBER_WIDTH
        super().__init__(width, num_classes)
        self.reduce = nn.Conv2d(CHANNELS, width, 1)
        self.mix = nn.Conv2d(width, width, 3, padding=1, groups=MEMBERS)

    def pool(self, maps: Tensor) -> Tensor:
        patterns: Tensor = self.mix(self.reduce(maps).relu())
        return patterns.amax((2, 3)).relu()


class LocalNet(nn.Module):
    """The backbone's parameters have torchvision's names."""

    def __init__(self, num_classes: int, image_size: int) -> None:
        from torchvision.models import resnet18  # Slow to import.

        super().__init__()
        resnet = resnet18()
        self.conv1, self.bn1 = resnet.conv1, resnet.bn1
        self.layer1, self.layer2, self.layer3 = resnet.layer1, resnet.layer2, resnet.layer3
        self.head = LocalHead(num_classes)
        self.map_side = -(-image_size // _STRIDE)

    def train(self, mode: bool = True) -> "LocalNet":
        """Batch norm keeps the statistics with which the head was fitted."""
        return super().train(False)

    def maps(self, images: Tensor) -> Tensor:
        """N x `CHANNELS` x `map_side` x `map_side`. The earlier stage keeps the finer detail."""
        stem = functional.max_pool2d(self.bn1(self.conv1(images)), 3, 2, padding=1).relu()
        fine = self.layer2(self.layer1(stem))
        return torch.cat([functional.max_pool2d(fine, 2, ceil_mode=True), self.layer3(fine)], 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_embedding(images)[0]

    def logits_and_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.maps(images)
        return self.head(self.head.pool(maps)), embedding(maps)


def embedding(maps: Tensor) -> Tensor:
    """What the whole image looks like, whatever its class."""
    return maps.mean((2, 3))
