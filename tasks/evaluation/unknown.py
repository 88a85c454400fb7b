"""The reference and the threshold that decide which images are `unknown`.

One threshold for all images can fall on a few classes alone, and a class with few images has no
three near neighbours. So such a class adds its centre, the mean direction of its embeddings, to the
reference. The centre is scaled so that an image within the class's own reach passes the threshold,
and repeated so that it can be all of that image's neighbours. A model therefore needs no further
field or step for it, and no image becomes `unknown` that was not.

The constants were chosen on training images: see `benchmarks/rare_classes.py`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixkiln.model_zoo.model.reference import NEIGHBOURS
from pixkiln.tasks.evaluation.held_out import Embeddings
from pixkiln.tasks.evaluation.thresholds import fit_unknown_threshold, similarities_to_others

_MAX_UNKNOWN_SHARE = 0.03
"""Any class gets a centre if more of its own images than this are unknown."""
_RARE_SIZE = 0.5
"""A class is rare if it is at most this fraction of the median image's class."""
_RISK_Z = 2.0
"""A rare class also gets one if the threshold is within so many standard deviations of it."""
_REACH_Z = 3.0
"""A centre reaches so many standard deviations, since a few images understate their class."""
_MAX_REACH = 0.72
"""But at most this part of the way to the images that are least like it, to keep out strangers."""
_LEAST_ALIKE = 0.05
_MAX_OTHERS = 0.25
"""Nor over more of the other classes' images: a small network puts strangers among those."""
_USUAL_DEVIATION = 0.3
"""Of the logarithm of a class's cosine distances. It counts as `_PRIOR_IMAGES` images."""
_PRIOR_IMAGES = 4


def fit_unknown(
    training: Embeddings, validation: Embeddings | None, size: int
) -> tuple[Tensor, float | None]:
    """A reference of at most `size` embeddings and the centres, and its threshold if it has one."""
    groups = torch.from_numpy(training.groups[:size])
    reference = (
        functional.normalize(torch.from_numpy(training.vectors[:size]), dim=1).half().float()
    )
    if not reference.numel():
        return reference, None

    # A network draws the images that it was trained on close together. New images are further
    # away, so the validation images can lower the threshold.
    samples = [training, validation] if validation else [training]
    found = [
        fit_unknown_threshold(torch.from_numpy(vectors), torch.from_numpy(own), reference, groups)
        for vectors, own, _ in samples
    ]
    threshold = min((each for each in found if each is not None), default=None)
    if threshold is not None:
        reference = torch.cat([reference, _class_centres(samples, reference, groups, threshold)])
    return reference.half(), threshold


def _class_centres(
    samples: Sequence[Embeddings], reference: Tensor, reference_groups: Tensor, threshold: float
) -> Tensor:
    """The rows to add to `reference`, for the classes that `threshold` would fail."""
    rows = [reference[:0]]
    labels = [each.classes for each in samples if each.classes is not None]
    if len(labels) < len(samples) or threshold <= 0:
        return rows[0]
    classes = torch.from_numpy(np.concatenate(labels))
    vectors = torch.from_numpy(np.concatenate([each.vectors for each in samples]))
    vectors = functional.normalize(vectors.float(), dim=1)
    groups = torch.from_numpy(np.concatenate([each.groups for each in samples]))
    similarities = similarities_to_others(vectors, groups, reference, reference_groups)
    is_validation = torch.arange(len(vectors)) >= len(samples[0].vectors)

    names, numbers = classes.unique(return_inverse=True)
    sizes = torch.stack([numbers, groups]).unique(dim=1)[0].bincount()  # A group counts as one.
    is_rare = sizes <= _RARE_SIZE * sizes[numbers].median()
    for number, size in enumerate(sizes.tolist() if len(names) > 1 else ()):
        is_own = numbers == number
        own = similarities[is_own]
        is_failed = (own < threshold).float().mean() > _MAX_UNKNOWN_SHARE
        if not (is_failed or (is_rare[number] and _lowest_likely(own, size, _RISK_Z) < threshold)):
            continue
        centre = functional.normalize(vectors[is_own].sum(0), dim=0)
        others = (vectors @ centre)[~is_own]
        unlike = max(0.0, float(others.quantile(_LEAST_ALIKE)))
        lowest = max(1 - _MAX_REACH * (1 - unlike), float(others.quantile(1 - _MAX_OTHERS)))
        if size > 1:
            to_centre = _to_centre_of_others(vectors[is_own], groups[is_own])
            bound = _lowest_likely(to_centre, size, _REACH_Z)
            if len(new := to_centre[is_validation[is_own]]):
                bound = min(bound, _lowest_likely(new, min(size, len(new)), _REACH_Z))
            lowest = max(lowest, bound)
        rows.append((centre * threshold / lowest).expand(NEIGHBOURS, -1))
    return torch.cat(rows)


def _to_centre_of_others(vectors: Tensor, groups: Tensor) -> Tensor:
    """Each image's cosine similarity to the centre of the other groups."""
    _, numbers = groups.unique(return_inverse=True)
    by_group = torch.zeros_like(vectors).index_add(0, numbers, vectors)
    return functional.cosine_similarity(vectors, vectors.sum(0) - by_group[numbers])


def _lowest_likely(similarities: Tensor, size: int, z: float) -> float:
    """A prediction bound for a new image, from `size` groups. Distances are about log-normal."""
    logs = (1 - similarities).clamp(1e-4, 2).log()
    squares = size * float(logs.var(correction=0)) + _PRIOR_IMAGES * _USUAL_DEVIATION**2
    deviation = math.sqrt(squares / (size - 1 + _PRIOR_IMAGES) * (1 + 1 / size))
    return 1 - math.exp(float(logs.mean()) + z * deviation)
