"""What the loop learns from: augmented pixels, or features that were computed once."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .._card import Preprocessing
from .._inputs import Normalise, scoring_batch_size
from .._packs import PackedImages
from .._recipes import Recipe
from .augment import augment
from .order import MIRROR, Epoch
from .ranks import Ranks


class Batches(Protocol):
    labels: Tensor
    scoring_size: int

    def plain(self, part: range) -> Tensor:
        """These inputs, in stored order and unaugmented."""

    def drawn(self, epoch: Epoch, part: slice) -> Tensor:
        """This part of an epoch's inputs, augmented."""


class PixelBatches:
    def __init__(
        self, images: PackedImages, steps: Preprocessing, recipe: Recipe, device: torch.device
    ) -> None:
        self.labels = torch.from_numpy(images.labels).to(device)
        self.scoring_size = scoring_batch_size(images.size, device)
        self._images, self._recipe, self._device = images, recipe, device
        self._normalise = Normalise(steps).to(device)
        self._resident: Tensor | None = None
        needed = len(images) * images.size**2 * 3
        if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 4:
            self._resident = self._fetch(torch.arange(len(images)))

    def plain(self, part: range) -> Tensor:
        if self._resident is None:
            pixels = self._fetch(torch.arange(part.start, part.stop, part.step))
        else:
            pixels = self._resident[part.start : part.stop : part.step]
        images: Tensor = self._normalise(pixels)
        return images

    def drawn(self, epoch: Epoch, part: slice) -> Tensor:
        if self._resident is None:
            pixels = self._fetch(epoch.indices[part])
        else:
            pixels = self._resident[epoch.device_indices[part]]
        images: Tensor = self._normalise(augment(pixels, epoch.draws[part], self._recipe))
        return images

    def _fetch(self, indices: Tensor) -> Tensor:
        pixels = torch.from_numpy(self._images.take(indices.numpy().astype(np.int64)))
        if self._device.type == "cuda":
            pixels = pixels.pin_memory()
        return pixels.to(self._device, non_blocking=True)


class FeatureBatches:
    """What the head receives for each image and, if the recipe mirrors, for its mirror image."""

    scoring_size = 4096

    def __init__(self, labels: Tensor, features: Tensor) -> None:
        self.labels, self._features = labels, features

    @classmethod
    @torch.no_grad()
    def compute(
        cls,
        pixels: PixelBatches,
        network: nn.Module,
        head: nn.Linear,
        *,
        mirror: bool,
        ranks: Ranks,
        keep_going: Callable[[], bool],
    ) -> "FeatureBatches":
        """Each rank computes its share. The result is partial once `keep_going` says no."""
        count = len(pixels.labels)
        features = torch.zeros(count, 1 + mirror, head.in_features, device=ranks.device)
        caught: list[Tensor] = []
        hook = head.register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0]))
        network.eval()
        for part in chunks(ranks.share(count), pixels.scoring_size):
            if not keep_going():
                break
            images = pixels.plain(part)
            for view in range(1 + mirror):
                network(images.flip(3) if view else images)
                features[part.start : part.stop, view] = caught.pop()
        hook.remove()
        return cls(pixels.labels, ranks.sum(features))

    def plain(self, part: range) -> Tensor:
        return self._features[part.start : part.stop : part.step, 0]

    def drawn(self, epoch: Epoch, part: slice) -> Tensor:
        view = (epoch.draws[part, MIRROR] >= 0.5).long() * (self._features.shape[1] - 1)
        return self._features[epoch.device_indices[part], view]


def chunks(whole: range, size: int) -> list[range]:
    return [whole[at : at + size] for at in range(0, len(whole), size)]
