"""A probe's first stage: its backbone on a small copy of the image, with a head of its own.

The stage answers for an image that it is confident about, and that resembles the training images.
Every other image gets the answer of the whole network, and so only that network says `unknown`.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..card import CASCADE_FILE, EVEN_ODDS, Cascade, ModelCard
from ..errors import InputError
from ..networks.dinov2 import Dinov2
from .labels import LabelKind, label_kind
from .reference import cosine_similarities, mean_of_nearest, read_arrays


class Scored(NamedTuple):
    """Each field has one row per image."""

    logits: Tensor
    embedding: Tensor
    is_early: Tensor | None = None
    """A column: whether the first stage has answered. None if the model has no cascade."""


def confidence(kind: LabelKind, logits: Tensor) -> Tensor:
    """Of the whole prediction, whatever thresholds the model gives its classes."""
    thresholds = logits.new_full((logits.shape[1] * kind.has_class_thresholds,), EVEN_ODDS)
    return kind.decide(kind.probabilities(logits), thresholds).certainty


class FirstStage(nn.Module):
    """It shares the network's weights, so it holds only what is its own."""

    positions: Tensor
    weight: Tensor
    bias: Tensor
    reference: Tensor

    def __init__(self, folder: Path, card: ModelCard, cascade: Cascade, network: nn.Module) -> None:
        super().__init__()
        if not isinstance(network, Dinov2):
            raise InputError(f"{folder} is damaged: {card.network} cannot have a cascade.")
        self._cascade = cascade
        self._kind = label_kind(card)
        self.register_buffer("positions", network.positions(cascade.size))
        for name, array in read_arrays(folder / CASCADE_FILE, cascade.sha256).items():
            self.register_buffer(name, torch.from_numpy(array).float())

    def classify(self, features: Tensor) -> Scored:
        """The logits have the scale of the network's own, so one temperature serves both."""
        with torch.autocast(features.device.type, enabled=False):
            logits = functional.linear(features.float(), self.weight, self.bias)
            embedding = features[:, : self.reference.shape[1]].float()
            similarity = mean_of_nearest(cosine_similarities(embedding, self.reference))
            # OpenCV 4 has no `and`, and compares only a vector's first value with a number.
            is_confident = confidence(self._kind, logits)[:, None] >= self._cascade.min_confidence
            is_early = similarity[:, None].where(is_confident, -2) >= self._cascade.min_similarity
        return Scored(logits * self._cascade.logit_scale, embedding, is_early)
