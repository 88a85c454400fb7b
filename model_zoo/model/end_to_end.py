"""From pixels to probabilities and decisions. Prediction, serving and export all use this."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..card import DECISIONS, NO_DECISION, Preprocessing
from ..networks.build import build_network
from ..recipes import Views
from .labels import label_kind
from .reference import Embedder, cosine_similarities, mean_of_nearest, read_reference
from .weights import read_model

ACCEPT, REVIEW, UNKNOWN = map(DECISIONS.index, ("accept", "review", "unknown"))


class Normalize(nn.Module):
    """Turns N x H x W x 3 values from 0 to 255 into N x 3 x H x W floats, stored channels-last."""

    scale: Tensor
    offset: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean = torch.tensor(preprocessing.mean)
        std = torch.tensor(preprocessing.std)
        # These are repeated for a whole row of pixels, since a CPU broadcasts three values slowly.
        self.register_buffer("scale", (1 / (255 * std)).repeat(preprocessing.size, 1))
        self.register_buffer("offset", (-mean / std).repeat(preprocessing.size, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.offset, pixels.float(), self.scale).permute(0, 3, 1, 2)


def tta_logits(network: Callable[[Tensor], Tensor], images: Tensor, views: Views) -> Tensor:
    """The network's logits with test-time augmentation, as `Recipe.views` describes it."""

    def with_flip(batch: Tensor) -> Tensor:
        return (network(batch) + network(batch.flip(3))) / 2

    if views == "plain":
        return network(images)
    if views == "mirror":
        return with_flip(images)
    if views == "turns":
        turned = images.flip(2).flip(3)
        others = (turned, images.transpose(2, 3), turned.transpose(2, 3))
        return sum(map(network, others), network(images)) / 4
    padded = functional.pad(images, (1, 1, 1, 1), mode="reflect")
    shifted_down_right = padded[..., :-2, :-2]
    shifted_up_left = padded[..., 2:, 2:]
    shifted_logits = with_flip(shifted_down_right) + with_flip(shifted_up_left)
    return with_flip(images) / 2 + shifted_logits / 4


def scoring_batch_size(image_size: int, device: torch.device) -> int:
    """A batch size that is large enough to keep a GPU busy, or that fits in a CPU's cache."""
    image_pixels = image_size**2
    if device.type == "cpu":
        fits_in_cache = 2**16 // image_pixels
        # Networks for photos have large weights. Reading them once should serve about eight images.
        amortizes_weights = min(8, 2**19 // image_pixels)
        batch_size = max(fits_in_cache, amortizes_weights)
    else:
        batch_size = 2**23 // image_pixels
    return max(4, min(2048, batch_size))


class Outputs(NamedTuple):
    """Each field has one row per image."""

    probabilities: Tensor
    applies: Tensor
    """Whether each class applies. It has no columns unless the model is multi-label."""
    certainty: Tensor
    """The probability that the whole prediction is right, which `accept` depends on."""
    decision: Tensor
    """An index into `DECISIONS`, or `NO_DECISION`."""
    label: Tensor
    """The index of the most probable class, unless a target recall gives the image another."""


class EndToEndModel(nn.Module):
    """A model folder as one module, which takes N x size x size x 3 bytes."""

    class_thresholds: Tensor
    reference: Tensor | None

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.card, weights = read_model(folder)
        self.network = build_network(self.card)
        self.network.load_state_dict(weights)
        self.normalize = Normalize(self.card.preprocessing)
        self._embedder = Embedder(self.network)

        calibration = self.card.calibration
        self.register_buffer("class_thresholds", torch.tensor(self.card.class_thresholds))
        reference = None
        if calibration and calibration.reference_sha256:
            reference = read_reference(folder, calibration.reference_sha256)
        self.register_buffer("reference", reference)
        self.eval()

    def forward(self, pixels: Tensor) -> Outputs:
        return self.outputs(*self.logits_and_embedding(self.normalize(pixels)))

    def logits_and_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits use test-time augmentation. The embedding is that of the unchanged image."""
        logits, embedding = self._embedder(images)

        def logits_of(view: Tensor) -> Tensor:
            return logits if view is images else self.network(view)

        return tta_logits(logits_of, images, self.card.preprocessing.views).float(), embedding

    def outputs(self, logits: Tensor, embedding: Tensor) -> Outputs:
        temperature = self.card.calibration.temperature if self.card.calibration else 1.0
        kind = label_kind(self.card)
        probabilities = kind.probabilities(logits / temperature)
        label, applies, certainty = kind.decide(probabilities, self.class_thresholds)
        return Outputs(probabilities, applies, certainty, self._decide(certainty, embedding), label)

    def outputs_and_embedding(self, logits: Tensor, embedding: Tensor) -> list[Tensor]:
        """A network that has no embedding to give still has logits that tell images apart."""
        vectors = embedding if embedding.shape[1] else logits
        return [*self.outputs(logits, embedding), vectors.float()]

    def _decide(self, certainty: Tensor, embedding: Tensor) -> Tensor:
        calibration = self.card.calibration
        if calibration is None:
            return torch.full_like(certainty, NO_DECISION, dtype=torch.int64)
        # In columns, because OpenCV 4 compares only the first value of a vector with a number.
        certainty = certainty[:, None]
        decision = torch.full_like(certainty, REVIEW, dtype=torch.int64)
        if calibration.accept_threshold is not None:
            decision = torch.where(certainty >= calibration.accept_threshold, ACCEPT, decision)
        if self.reference is not None and calibration.unknown_threshold is not None:
            similarity = mean_of_nearest(cosine_similarities(embedding, self.reference))[:, None]
            decision = torch.where(similarity < calibration.unknown_threshold, UNKNOWN, decision)
        return decision.flatten()
