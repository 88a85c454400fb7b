"""Outliers: images that are far less like their nearest neighbours than the others are."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from pixkiln.model_zoo._embeddings import NEIGHBOURS, cosine_similarities, mean_of_nearest
from pixkiln.model_zoo._trainer.probe.features import Features
from pixkiln.tasks._review.features import FeatureSample

_MAX_REFERENCE_IMAGES = 4096
"""Each image is compared with a sample of this size, so the cost per image does not grow."""
_MIN_GROUPS = 5 * NEIGHBOURS
_FENCE = 3.0
"""Tukey's outer fence: this many interquartile ranges beyond the quartile."""
_MIN_SPREAD = 0.005
_CHUNK_IMAGES = 2048


def find_outliers(
    features: Features, embedding_width: int, groups: NDArray[np.int64]
) -> dict[int, float]:
    """Each outlier's index and similarity, the lowest first. A group's own images do not count."""
    _, one_of_each_group = np.unique(groups, return_index=True)
    if len(one_of_each_group) < _MIN_GROUPS:
        return {}
    sample = np.sort(
        np.random.default_rng(0).permutation(one_of_each_group)[:_MAX_REFERENCE_IMAGES]
    )
    reference = FeatureSample(features, sample).take(slice(None))[:, :embedding_width]
    reference = functional.normalize(reference.float(), dim=1)

    parts = []
    for start in range(0, len(features), _CHUNK_IMAGES):
        chunk = slice(start, start + _CHUNK_IMAGES)
        pairs = cosine_similarities(features.take(chunk)[:, :embedding_width], reference)
        pairs[torch.from_numpy(groups[chunk, None] == groups[sample])] = -1
        parts.append(mean_of_nearest(pairs).numpy())
    similarities = np.concatenate(parts)

    low, high = np.quantile(similarities[one_of_each_group], [0.25, 0.75])
    outliers = np.flatnonzero(similarities < low - _FENCE * max(high - low, _MIN_SPREAD))
    lowest_first = outliers[np.argsort(similarities[outliers], kind="stable")]
    return dict(zip(lowest_first.tolist(), similarities[lowest_first].tolist(), strict=True))
