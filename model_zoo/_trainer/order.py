"""Which images make each step, and their random numbers.

Both follow from the seed and the epoch alone. So they are the same on any number of ranks and
after a resume, and a checkpoint needs no generator's state.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._recipes import Recipe

MIRROR, DOWN, RIGHT, AREA, ASPECT, BRIGHTNESS, CONTRAST = range(7)
"""The columns of `Epoch.draws`."""


@dataclass(frozen=True)
class Epoch:
    number: int
    indices: Tensor
    """On the CPU."""
    device_indices: Tensor
    draws: Tensor
    """A row of uniform numbers for each entry of `indices`."""


class Order:
    def __init__(self, labels: NDArray[np.int64], recipe: Recipe, device: torch.device) -> None:
        self._labels, self._recipe, self._device = labels, recipe, device
        self.batch_size = min(recipe.batch_size, len(labels))
        self.steps_per_epoch = math.ceil(len(labels) / self.batch_size)
        self.steps = max(1, round(recipe.epochs * self.steps_per_epoch))
        self._current: Epoch | None = None

    def locate(self, step: int) -> tuple[Epoch, int]:
        """The epoch of a step (counted from 0), and where its batch starts in that epoch."""
        number, position = divmod(step, self.steps_per_epoch)
        if self._current is None or self._current.number != number:
            self._current = self._draw(number)
        return self._current, position * self.batch_size

    def _draw(self, number: int) -> Epoch:
        seed, count = self._recipe.seed, len(self._labels)
        random = np.random.default_rng([seed, 1, number])
        # The last batch is topped up from the first, so that every step has one shape.
        length = self.steps_per_epoch * self.batch_size
        order = self._balanced(random) if self._recipe.balance else random.permutation(count)
        indices = np.resize(order, length)
        draws = random.random((length, 7), dtype=np.float32)
        if self._recipe.mirror == "alternate":
            first_way = np.random.default_rng([seed, 2]).integers(2, size=count)
            draws[:, MIRROR] = (first_way[indices] + number) % 2
        chosen = torch.from_numpy(indices)
        on_device = chosen.to(self._device), torch.from_numpy(draws).to(self._device)
        return Epoch(number, chosen, *on_device)

    def _balanced(self, random: np.random.Generator) -> NDArray[np.int64]:
        """An equal share for each class; an image repeats only when its class has run out."""
        by_class = np.argsort(self._labels, kind="stable")
        groups = np.split(by_class, np.flatnonzero(np.diff(self._labels[by_class])) + 1)
        each = math.ceil(len(self._labels) / len(groups))
        drawn = np.concatenate([np.resize(random.permutation(group), each) for group in groups])
        return random.permutation(drawn)
