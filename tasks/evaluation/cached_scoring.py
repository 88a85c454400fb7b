"""Scoring a probe from cached features, so that a retraining runs its backbone on new images only.

The candidate and the champion have the same frozen backbone, and so share these features.
"""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.top_k import TopK
from pixkiln.model_zoo.networks.backbones import is_probe_backbone
from pixkiln.tasks.embeddings.store import EmbeddingStore
from pixkiln.tasks.evaluation.network_check import digest_without_head
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.runtime.home import cache
from pixkiln.tasks.runtime.machine import may_have_gpu

Indices = NDArray[np.int64]
_BATCH_SIZE = 256
_MAX_IMAGES = 50_000
_SPACE_PER_IMAGE = 2**18
"""In bytes, with room to spare: a full disk kills a process that writes to a mapped file."""


def can_score_from_cache(card: ModelCard, images: int) -> bool:
    """On a GPU, the backbone is too fast for a cache to pay."""
    is_frozen = card.provenance.get("backbone_was_trained") is False
    is_plain_probe = is_probe_backbone(card.network) and card.preprocessing.views == "plain"
    if not is_frozen or not is_plain_probe or card.code or card.bank_size or may_have_gpu():
        return False
    has_space = images * _SPACE_PER_IMAGE < shutil.disk_usage(cache()).free
    return has_space and images <= _MAX_IMAGES


def score_from_cache(
    scorer: Scorer, images: PackedImages, digests: Sequence[bytes], indices: Indices, top_k: int
) -> list[tuple[Indices, list[TopK]]]:
    """Score the images at `indices`, and give the results batch by batch."""
    from pixkiln.model_zoo.model.engine import Engine  # Imports torch.

    engine = scorer.cpu_engine
    store = EmbeddingStore.for_scoring(
        scorer.card, digest_without_head(engine.network, scorer.card)
    )
    with tempfile.TemporaryDirectory(".partial", ".", cache()) as scratch:
        features = store.ensure(
            [digests[index] for index in indices],
            engine.split.width,
            lambda missing: scorer.map(Engine.features, images, indices[missing]),
            Path(scratch),
        )
        parts = [slice(start, start + _BATCH_SIZE) for start in range(0, len(indices), _BATCH_SIZE)]
        return [
            (indices[part], engine.top_k_of_features(features.take(part), top_k)) for part in parts
        ]
