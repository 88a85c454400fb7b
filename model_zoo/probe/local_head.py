"""Fitting the head of a `LocalNet` to frozen feature maps, with cross-validation.

All members learn in the same steps. Each leaves out one fold, and so gives its held-out logits.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..card import ModelCard
from ..model.objective import Objective, score
from ..networks.local import CHANNELS, MEMBERS, LocalHead, LocalNet, embedding
from ..recipes import Recipe
from .features import Extractor, FeatureSample, resident_on
from .fitting import FittedProbe, ProbeData, class_balance, held_out_arrays

_BATCH_SIZE = 20
_EPOCHS = 12
_MIN_STEPS = 200
_LR = 3e-3
_WEIGHT_DECAY = 0.1
_WARMUP = 0.15
_SAMPLE_IMAGES = 64
_STD_FLOOR = 0.1
"""Of the channels' mean deviation. A channel that hardly ever responds is not scaled up further."""


class MapExtractor(Extractor):
    """An image's features are its embedding and then its whole feature map, in one row."""

    def __init__(
        self, network: nn.Module, card: ModelCard, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(network, card, device, dtype)
        assert isinstance(network, LocalNet)
        self._local = network
        self.embedding_width = CHANNELS
        self.width = CHANNELS * (1 + network.map_side**2)

    def features(self, images: Tensor) -> Tensor:
        maps = self._local.maps(images)
        return torch.cat([embedding(maps), maps.permute(0, 2, 3, 1).flatten(1)], 1)


class _Ensemble:
    """A head in training. It takes standardized maps, and gives each member's logits."""

    def __init__(
        self, data: ProbeData, objective: Objective, on_progress: Callable[[int, int], None]
    ) -> None:
        self._data = data
        self._objective = objective
        self._on_progress = on_progress
        self._steps = max(_MIN_STEPS, _EPOCHS * len(data.labels) // _BATCH_SIZE)
        self._done = 0
        self._device = data.labels.device
        self._head = LocalHead(objective.num_classes)
        self._head.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Images are in the order of their digests, so the first ones are a random sample.
        sample = self._maps(np.arange(min(len(data.labels), _SAMPLE_IMAGES)))
        std, self._mean = torch.std_mean(sample, (0, 2, 3), keepdim=True)
        self._scale = 1 / (std + _STD_FLOOR * std.mean()).clamp(min=1e-6)

    def fit(self, weights: Tensor, seed: int) -> None:
        """`weights` is images x members. An image of weight 0 is left out of that member."""
        steps = self._steps
        rng = np.random.default_rng(seed)
        epochs = math.ceil(steps * _BATCH_SIZE / len(weights))
        order = np.concatenate([rng.permutation(len(weights)) for _ in range(epochs)])
        optimizer = torch.optim.AdamW(self._head.parameters(), weight_decay=_WEIGHT_DECAY)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _LR, steps, pct_start=_WARMUP, cycle_momentum=False
        )
        for images in order[: steps * _BATCH_SIZE].reshape(steps, -1):
            losses = self._objective.losses(self._logits(images), self._data.labels[images])
            optimizer.zero_grad()
            (losses * weights[images]).mean().backward()
            optimizer.step()
            schedule.step()
            self._done += 1

    @torch.no_grad()
    def logits(self, is_wanted: Tensor) -> Tensor:
        """Images x classes x members."""
        batches = is_wanted.nonzero()[:, 0].cpu().split(_BATCH_SIZE)
        return torch.cat([self._logits(images.numpy()) for images in batches])

    @torch.no_grad()
    def state(self) -> dict[str, Tensor]:
        """The weights of a head that averages the members, and takes the maps as they are."""
        state = {name: tensor.clone() for name, tensor in self._head.state_dict().items()}
        state["reduce.weight"] *= self._scale
        state["reduce.bias"] -= (state["reduce.weight"] * self._mean).sum((1, 2, 3))
        state["weight"] /= MEMBERS
        return {name: tensor.cpu() for name, tensor in state.items()}

    def _logits(self, images: NDArray[np.int64]) -> Tensor:
        self._on_progress(self._done, self._steps)
        head = self._head
        pooled = head.pool(self._maps(images).sub_(self._mean).mul_(self._scale))
        by_member = [each.unflatten(1, (MEMBERS, -1)) for each in (pooled, head.weight)]
        return torch.einsum("nmw,cmw->ncm", *by_member) + head.bias[:, None]

    def _maps(self, images: NDArray[np.int64]) -> Tensor:
        rows = self._data.features.take(images)[:, CHANNELS:].to(self._device).float()
        side = math.isqrt(rows.shape[1] // CHANNELS)
        return rows.reshape(len(rows), side, side, CHANNELS).permute(0, 3, 1, 2)


def fit_local_head(
    data: ProbeData,
    embeddings: FeatureSample,
    objective: Objective,
    recipe: Recipe,
    on_progress: Callable[[int, int], None],
) -> FittedProbe:
    """`embeddings` has the first columns of the features. `on_progress` may raise to stop."""
    labels = data.labels
    resident = replace(data, features=resident_on(labels.device, data.features))
    folds = torch.from_numpy(data.rows["fold"].astype(np.int64)).to(labels.device)
    balance = class_balance(labels) if recipe.balance else torch.ones_like(labels).float()

    def fitted(is_trained_on: Tensor) -> _Ensemble:
        torch.manual_seed(recipe.seed)
        ensemble = _Ensemble(resident, objective, on_progress)
        ensemble.fit(is_trained_on * balance[:, None], recipe.seed)
        return ensemble

    ensemble = fitted(folds[:, None] != torch.arange(MEMBERS, device=labels.device))
    is_held_out = folds >= 0
    logits = torch.empty(0, objective.num_classes, device=labels.device)
    if is_held_out.any():
        of_members = ensemble.logits(is_held_out)
        logits = of_members[torch.arange(len(of_members)), :, folds[is_held_out]]

    train_head = val_scores = None
    is_val = torch.arange(len(labels), device=labels.device) >= data.num_train
    if not recipe.head_only and is_val.any():
        without_val = fitted(~is_val[:, None])
        train_head = without_val.state()
        val_scores = score(objective, without_val.logits(is_val).mean(2), labels[is_val])

    narrow = replace(data, features=embeddings)
    return FittedProbe(
        head=ensemble.state(),
        penalty=0,
        scores=score(objective, logits, labels[is_held_out]) if len(logits) else None,
        held_out=held_out_arrays(narrow, objective, logits, labels[is_held_out]),
        train_head=train_head,
        val_scores=val_scores,
        steps=len(data.features.new),
    )
