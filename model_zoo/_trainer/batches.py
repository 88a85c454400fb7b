"""What the loop learns from: augmented pixels, or features that were computed once."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from .._card import Preprocessing
from .._inputs import Normalize, scoring_batch_size
from .._packs import PackedImages
from .._recipes import Recipe
from .augment import augment
from .order import MIRROR, Epoch
from .ranks import Ranks
from .supply import Supply


class Batches(Protocol):
    labels: Tensor
    scoring_size: int

    def plain(self, part: range) -> Tensor:
        """These inputs, in stored order and unaugmented."""

    def drawn(self, epoch: Epoch, part: slice, following: slice) -> Tensor:
        """This part of an epoch's inputs, augmented. `following` will be asked for next."""

    def waited(self) -> float:
        """Seconds that the steps have waited for pixels so far."""


class PixelBatches:
    def __init__(
        self, images: PackedImages, steps: Preprocessing, recipe: Recipe, device: torch.device
    ) -> None:
        self.labels = torch.from_numpy(images.labels).to(device)
        self.scoring_size = scoring_batch_size(images.size, device)
        self._supply, self._recipe = Supply(images, device), recipe
        self._normalise = Normalize(steps).to(device)

    def plain(self, part: range) -> Tensor:
        images: Tensor = self._normalise(self._supply.plain(part))
        return images

    def drawn(self, epoch: Epoch, part: slice, following: slice) -> Tensor:
        pixels = self._supply.drawn(epoch, part, following)
        images: Tensor = self._normalise(augment(pixels, epoch.draws[part], self._recipe))
        return images

    def waited(self) -> float:
        return self._supply.waited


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

    def waited(self) -> float:
        return 0.0

    def drawn(self, epoch: Epoch, part: slice, following: slice) -> Tensor:
        view = (epoch.draws[part, MIRROR] >= 0.5).long() * (self._features.shape[1] - 1)
        return self._features[epoch.device_indices[part], view]


def chunks(whole: range, size: int) -> list[range]:
    return [whole[at : at + size] for at in range(0, len(whole), size)]
