"""Scoring a probe from cached features, so that a retraining runs its backbone on new images only.

The candidate and the champion have the same frozen backbone, and so share these features.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from torch import Tensor

    from pixkiln.model_zoo.probe.features import Features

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
    return has_space_for(images) and images <= _MAX_IMAGES


def has_space_for(images: int) -> bool:
    return images * _SPACE_PER_IMAGE < shutil.disk_usage(cache()).free


def cached_features(
    scorer: Scorer,
    images: PackedImages,
    digests: Sequence[bytes],
    indices: Indices,
    scratch: Path,
    *,
    first_size: int | None = None,
) -> "Features":
    """Those of the images at `indices`. With `first_size`, those of a cascade's first stage."""
    from pixkiln.model_zoo.model.engine import Engine  # Imports torch.

    engine = scorer.cpu_engine
    backbone = digest_without_head(engine.network, scorer.card)
    compute: Callable[[Engine, NDArray[np.uint8]], Tensor] = Engine.features
    store = EmbeddingStore.for_scoring(scorer.card, backbone)
    if first_size:
        compute = partial(Engine.small_features, size=first_size)
        store = EmbeddingStore.for_first_stage(scorer.card, backbone, first_size, may_have_gpu())
    return store.ensure(
        [digests[index] for index in indices],
        engine.split.width,
        lambda missing: scorer.map(compute, images, indices[missing]),
        scratch,
    )


def score_from_cache(
    scorer: Scorer, images: PackedImages, digests: Sequence[bytes], indices: Indices, top_k: int
) -> list[tuple[Indices, list[TopK]]]:
    """Score the images at `indices`, and give the results batch by batch, in no fixed order."""
    import torch  # torch is slow to import.

    from pixkiln.model_zoo.model.cascade import Scored  # Imports torch.

    engine, cascade = scorer.cpu_engine, scorer.card.cascade

    def batches(wanted: Indices, size: int | None) -> Iterator[tuple[Indices, "Tensor"]]:
        with tempfile.TemporaryDirectory(".partial", ".", cache()) as scratch:
            found = cached_features(scorer, images, digests, wanted, Path(scratch), first_size=size)
            for start in range(0, len(wanted), _BATCH_SIZE):
                part = slice(start, start + _BATCH_SIZE)
                yield wanted[part], found.take(part)

    results = []
    with torch.no_grad():
        if cascade and engine.first_stage:
            for batch, features in batches(indices, cascade.size):
                scored = engine.first_stage.classify(features)
                is_early = np.asarray(scored.is_early)[:, 0]
                answers = compress(engine.top_k_of(scored, top_k), is_early)
                results.append((batch[is_early], list(answers)))
            indices = np.setdiff1d(indices, np.concatenate([batch for batch, _ in results]))
        for batch, features in batches(indices, None) if len(indices) else ():
            scored = Scored(*engine.split.classify(features))
            results.append((batch, engine.top_k_of(scored, top_k)))
    return results
