"""Scoring a probe from cached features, so that a retraining runs its backbone on new images only.

The candidate and the champion have the same frozen backbone, and so share these features.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.top_k import TopK
from pixkiln.model_zoo.recipes import DINOV2_WIDTHS
from pixkiln.tasks.embeddings.store import FeatureCache
from pixkiln.tasks.evaluation.network_check import digest_without_head
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.runtime.home import cache
from pixkiln.tasks.runtime.machine import may_have_gpu

if TYPE_CHECKING:
    from pixkiln.model_zoo.model.engine import Engine

Indices = NDArray[np.int64]
_BATCH_SIZE = 256
_MAX_IMAGES = 50_000
_SPACE_PER_IMAGE = 2**18
"""In bytes, with room to spare: a full disk kills a process that writes to a mapped file."""


def can_score_from_cache(card: ModelCard, images: int) -> bool:
    """On a GPU, the backbone is too fast for a cache to pay."""
    is_frozen = card.provenance.get("backbone_was_trained") is False
    is_plain_dinov2 = card.network in DINOV2_WIDTHS and card.preprocessing.views == "plain"
    if not is_frozen or not is_plain_dinov2 or card.code or may_have_gpu():
        return False
    has_space = images * _SPACE_PER_IMAGE < shutil.disk_usage(cache()).free
    return has_space and images <= _MAX_IMAGES


def score_from_cache(
    scorer: Scorer, images: PackedImages, digests: Sequence[bytes], indices: Indices, top_k: int
) -> Iterator[tuple[Indices, list[TopK]]]:
    """Score the images at `indices`, those with cached features first."""
    engine = scorer.cpu_engine
    backbone_digest = digest_without_head(engine.network, scorer.card)
    feature_cache = FeatureCache.for_scoring(scorer.card, backbone_digest)
    with tempfile.TemporaryDirectory(".partial", ".", cache()) as scratch:
        cached_file = Path(scratch) / "cached.npy"
        is_cached = feature_cache.export([digests[index] for index in indices], cached_file)
        if is_cached.any():
            features = np.load(cached_file, mmap_mode="r")
            cached = indices[is_cached]
            for start in range(0, len(cached), _BATCH_SIZE):
                batch = slice(start, start + _BATCH_SIZE)
                yield cached[batch], engine.top_k_of_features(np.array(features[batch]), top_k)

        new = indices[~is_cached]
        new_file = Path(scratch) / "new.npy"
        for batch_indices, rows in _compute_features(scorer, images.take, new, new_file):
            yield batch_indices, engine.top_k_of_features(rows, top_k)
        feature_cache.add([digests[index] for index in new], new_file)


def _compute_features(
    scorer: Scorer, take: Callable[[Indices], NDArray[np.uint8]], indices: Indices, path: Path
) -> Iterator[tuple[Indices, NDArray[np.float32]]]:
    """Yield the features batch by batch, and write all of them to `path`."""

    def compute(engine: "Engine", pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        return engine.features(pixels)

    batches, threads = scorer.split(indices)
    stored = None
    done = 0
    for batch, rows in scorer.run(batches, lambda batch: (batch, take(batch)), compute, threads):
        if stored is None:
            shape = (len(indices), rows.shape[1])
            stored = np.lib.format.open_memmap(path, "w+", np.float32, shape)
        stored[done : done + len(rows)] = rows
        done += len(rows)
        yield batch, rows
