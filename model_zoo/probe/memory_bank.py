"""Fitting a defect detector: a sample of the good images' patches, and the alarm's threshold.

An anomaly changes no weight. It is only scored, for calibration.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..card import FALSE_ALARM_RATE, ModelCard
from ..networks.detector import Detector, MemoryBank, log_scores, nearest_distances
from .features import Extractor
from .fitting import FittedProbe, ProbeData


class PatchExtractor(Extractor):
    """An image's features are all of its patches, in one row."""

    def __init__(
        self, network: nn.Module, card: ModelCard, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(network, card, device, dtype)
        assert isinstance(network, Detector)
        self._detector = network
        blocks, _, self.embedding_width = network.head.bank.shape
        self.width = blocks * network.pos_embed[0, 1:].numel()

    def features(self, images: Tensor) -> Tensor:
        return self._detector.patches(images).flatten(1)


def fit_detector(
    data: ProbeData, bank_size: int, seed: int, on_image: Callable[[], None]
) -> FittedProbe:
    """Each image is scored without the patches of its own group, as a new image would be."""
    device = data.labels.device
    groups = torch.from_numpy(data.rows["group"].copy())
    labels = data.labels.cpu()
    images = torch.from_numpy(np.setdiff1d(np.arange(len(labels)), data.copies))
    is_good = labels[images] == 0

    head = MemoryBank(bank_size, data.embedding_width)

    def patches_of(image: int) -> Tensor:
        on_image()
        row = data.features.take(slice(image, image + 1))
        return row.float().view(1, len(head.bank), -1, data.embedding_width)

    # The bank's rows are dealt out to the images in turn. Each gives its patches in random order.
    good = images[is_good]
    owners = good[torch.arange(bank_size) % len(good)]
    rng = np.random.default_rng(seed)
    for image in good.tolist():
        patches, is_own = patches_of(image)[0], owners == image
        chosen = np.resize(rng.permutation(patches.shape[1]), int(is_own.sum()))
        head.bank[:, is_own] = patches[:, chosen]

    bank, bank_groups = head.bank.to(device), groups[owners].to(device)

    def held_out_score(image: int) -> Tensor:
        excluded = (bank_groups == int(groups[image]))[None]
        return log_scores(nearest_distances(patches_of(image).to(device), bank, excluded))

    scores = torch.cat([held_out_score(image) for image in images.tolist()]).cpu()
    of_good = scores[is_good, 0]
    head.set_threshold(_alarm_threshold(of_good, groups[good]), float(of_good.median()))
    return FittedProbe(
        head=head.state_dict(),
        penalty=0,
        scores=None,
        held_out={
            "logits": head(scores).detach(),
            "labels": labels[images],
            "images": images,
            "embeddings": torch.zeros(0, 0),
            "groups": torch.zeros(0),
        },
        train_head=None,
        val_scores=None,
        steps=len(data.features.new),
    )


def _alarm_threshold(scores: Tensor, groups: Tensor) -> float:
    """A new image passes the k-th highest of N with a probability of k / (N + 1).

    The images of one group share a weight of one.
    """
    scores, order = scores.sort(descending=True)
    _, numbers, sizes = groups[order].unique(return_inverse=True, return_counts=True)
    rank = max(1, int(FALSE_ALARM_RATE * (len(sizes) + 1)))
    reached = (1 / sizes[numbers].double()).cumsum(0) > rank - 1e-6
    return float(scores[reached][0])
