"""Which images are in each batch, and the random numbers that augment them.

Both depend only on the seed and the epoch. So they are the same on any number of ranks and after
a resume, and a checkpoint needs no random generator's state.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..recipes import Recipe

# Each use of random numbers adds one of these to the seed, so that they are independent.
_SHUFFLE_STREAM = 1
_FLIP_STREAM = 2
MIX_STREAM = 3


class Draw(IntEnum):
    """The columns of `Epoch.draws`."""

    FLIP = 0
    TOP = 1
    LEFT = 2
    AREA = 3
    ASPECT = 4
    BRIGHTNESS = 5
    CONTRAST = 6
    ANGLE = 7


@dataclass(frozen=True, kw_only=True)
class Epoch:
    number: int
    indices: Tensor
    """The training images in this epoch's order, on the CPU."""
    device_indices: Tensor
    """The same indices, on the training device."""
    draws: Tensor
    """For each entry of `indices`, a row of uniform random numbers from 0 to 1."""


class Sampler:
    def __init__(self, labels: NDArray[np.int64], recipe: Recipe, device: torch.device) -> None:
        self._labels = labels
        self._recipe = recipe
        self._device = device
        self._epoch: Epoch | None = None
        self.batch_size = min(recipe.batch_size, len(labels))
        self.steps_per_epoch = math.ceil(len(labels) / self.batch_size)
        self.total_steps = max(1, round(recipe.epochs * self.steps_per_epoch))

    def locate(self, step: int) -> tuple[Epoch, int]:
        """The epoch of a step (counted from 0), and the position in it where the batch starts."""
        epoch_number, step_in_epoch = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch.number != epoch_number:
            self._epoch = self._sample_epoch(epoch_number)
        return self._epoch, step_in_epoch * self.batch_size

    def _sample_epoch(self, number: int) -> Epoch:
        seed = self._recipe.seed
        num_images = len(self._labels)
        rng = np.random.default_rng([seed, _SHUFFLE_STREAM, number])
        order = self._balanced_order(rng) if self._recipe.balance else rng.permutation(num_images)
        # The last batch is filled up with images of the first, so that all batches have one shape.
        length = self.steps_per_epoch * self.batch_size
        indices = np.resize(order, length)
        # The angles are drawn last, so that a stored job still gets the numbers that it began with.
        draws = np.hstack([rng.random((length, width), np.float32) for width in (Draw.ANGLE, 1)])
        if self._recipe.mirror == "alternate":
            flip_rng = np.random.default_rng([seed, _FLIP_STREAM])
            flipped_in_first_epoch = flip_rng.integers(2, size=num_images)
            draws[:, Draw.FLIP] = (flipped_in_first_epoch[indices] + number) % 2
        cpu_indices = torch.from_numpy(indices)
        return Epoch(
            number=number,
            indices=cpu_indices,
            device_indices=cpu_indices.to(self._device),
            draws=torch.from_numpy(draws).to(self._device),
        )

    def _balanced_order(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """Sample every class equally often. An image repeats only when its class has run out."""
        sorted_indices = np.argsort(self._labels, kind="stable")
        class_starts = np.flatnonzero(np.diff(self._labels[sorted_indices])) + 1
        indices_by_class = np.split(sorted_indices, class_starts)
        per_class = math.ceil(len(self._labels) / len(indices_by_class))
        samples = [np.resize(rng.permutation(indices), per_class) for indices in indices_by_class]
        return rng.permutation(np.concatenate(samples))
