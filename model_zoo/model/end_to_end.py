"""From pixels to probabilities and decisions. Prediction, serving and export all use this."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..card import DECISIONS, NO_DECISION, Preprocessing
from ..networks.build import build_network
from ..networks.dinov2 import Dinov2
from ..recipes import Views
from .cascade import FirstStage, Scored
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
        cascade = self.card.cascade
        self.first_stage = FirstStage(folder, self.card, cascade, self.network) if cascade else None
        self.eval()

    def forward(self, pixels: Tensor) -> Outputs:
        return self.outputs(self.score(self.normalize(pixels)))

    def score(self, images: Tensor, *, skips: bool = True) -> Scored:
        """Without `skips`, both stages of a cascade see every image, so all shapes are fixed."""
        stage = self.first_stage
        if stage is None:
            return Scored(*self.logits_and_embedding(images))
        network = cast(Dinov2, self.network)
        first_scored = stage.classify(network.small_features(images, stage.positions))
        early, is_early = list(first_scored[:2]), cast(Tensor, first_scored.is_early)
        if not skips:
            pairs = zip(early, self.logits_and_embedding(images), strict=True)
            logits, embedding = (torch.where(is_early, first, whole) for first, whole in pairs)
            return Scored(logits, embedding, is_early)
        rest = (~is_early).nonzero()[:, 0]
        if torch.compiler.is_compiling() or len(rest):
            pairs = zip(early, self.logits_and_embedding(images[rest]), strict=True)
            early = [first.index_put((rest,), whole.float()) for first, whole in pairs]
        return Scored(early[0], early[1], is_early)

    def logits_and_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Of the whole network. The logits use test-time augmentation, and the embedding not."""
        logits, embedding = self._embedder(images)

        def logits_of(view: Tensor) -> Tensor:
            return logits if view is images else self.network(view)

        return tta_logits(logits_of, images, self.card.preprocessing.views).float(), embedding

    def outputs(self, scored: Scored) -> Outputs:
        temperature = self.card.calibration.temperature if self.card.calibration else 1.0
        kind = label_kind(self.card)
        probabilities = kind.probabilities(scored.logits / temperature)
        label, applies, certainty = kind.decide(probabilities, self.class_thresholds)
        return Outputs(probabilities, applies, certainty, self._decide(certainty, scored), label)

    def outputs_and_embedding(self, scored: Scored) -> list[Tensor]:
        """A network that has no embedding to give still has logits that tell images apart."""
        vectors = scored.embedding if scored.embedding.shape[1] else scored.logits
        return [*self.outputs(scored), vectors.float()]

    def _decide(self, certainty: Tensor, scored: Scored) -> Tensor:
        calibration = self.card.calibration
        if calibration is None:
            return torch.full_like(certainty, NO_DECISION, dtype=torch.int64)
        # In columns, because OpenCV 4 compares only the first value of a vector with a number.
        certainty = certainty[:, None]
        decision = torch.full_like(certainty, REVIEW, dtype=torch.int64)
        if calibration.accept_threshold is not None:
            decision = torch.where(certainty >= calibration.accept_threshold, ACCEPT, decision)
        if self.reference is not None and calibration.unknown_threshold is not None:
            similarity = mean_of_nearest(cosine_similarities(scored.embedding, self.reference))
            checked = torch.where(
                similarity[:, None] < calibration.unknown_threshold, UNKNOWN, decision
            )
            is_early = scored.is_early
            decision = checked if is_early is None else torch.where(is_early, decision, checked)
        return decision.flatten()
