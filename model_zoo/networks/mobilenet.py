"""MobileNetV3-Large (Howard and others, arXiv 1905.02244), with a head on three of its stages."""

from functools import partial

import torch
from torch import Tensor, nn

from .dinov2 import statistics

NAME = "mobilenet_v3_pooled"
"""Stored models name this network, so it must never change."""
_POOLED_LAYERS = {6: 40, 12: 112}
"""The ends of the stages with strides of 8 and 16, and their widths. They keep texture."""
_STATISTICS = 4


class PooledMobileNet(nn.Module):
    """The backbone's parameters have torchvision's names."""

    embedding_width = 1280
    """The features start with the embedding."""

    def __init__(self, num_classes: int) -> None:
        from torchvision.models import mobilenet_v3_large  # Slow to import.

        super().__init__()
        whole = mobilenet_v3_large(norm_layer=partial(nn.BatchNorm2d, eps=1e-5))  # As in timm.
        self.features = whole.features
        self.hidden = whole.classifier[:2]
        width = self.embedding_width + _STATISTICS * sum(_POOLED_LAYERS.values())
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_embedding(images)[0]

    def logits_and_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps, pooled = images, []
        for number, layer in enumerate(self.features):
            maps = layer(maps)
            if number in _POOLED_LAYERS:
                pooled += statistics(maps.flatten(2).transpose(1, 2))
        embedding = self.hidden(maps.mean((2, 3)))
        # The head's weights include the features' standardization, so half precision is too coarse.
        with torch.autocast(images.device.type, enabled=False):
            features = torch.cat([embedding, *pooled], 1)
            return self.head(features.to(self.head.weight.dtype)), embedding
