"""What calibration needs: a model's outputs on images that did not train it, and embeddings."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.card import ModelCard, read_spared
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.model_zoo.probe.sampling import covering_sample, rarest_classes
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.scorer import Scorer

_MAX_VALIDATION_IMAGES = 3000
_MAX_CASES = 30_000
"""Of one class. That is enough for a target recall of 0.9999."""
_MIN_REFERENCE_SIZE = 1000
_MAX_REFERENCE_SIZE = 5000
_REFERENCE_IMAGES_PER_CLASS = 5


class Embeddings(NamedTuple):
    vectors: NDArray[Any]
    groups: NDArray[np.int64]
    """Near-duplicates, and photos of one object, have the same number."""
    classes: NDArray[np.int64] | None = None
    """Each image's class, or its rarest one. Older jobs did not store it."""


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    logits: NDArray[np.float32]
    labels: NDArray[Any]
    """A class's index for each image. For a multi-label model, a row of 0 and 1."""
    groups: NDArray[np.int64]
    """Images that tend to be right or wrong together have the same number."""
    is_given_validation: NDArray[np.bool_]
    """Whether an image is in a validation split that the user gave."""
    images: NDArray[np.int64] | None = None
    """Of a probe: each image's place among the job's images. Older jobs did not store it."""
    folds: NDArray[np.int64] | None = None
    """Of a probe: the fold that held each image out. Older jobs did not store it."""
    training: Embeddings
    """Of a `covering_sample` of the training images."""
    validation: Embeddings | None = None

    def take(self, chosen: NDArray[Any]) -> "HeldOut":
        return replace(
            self,
            logits=self.logits[chosen],
            labels=self.labels[chosen],
            groups=self.groups[chosen],
            is_given_validation=self.is_given_validation[chosen],
            images=None if self.images is None else self.images[chosen],
            folds=None if self.folds is None else self.folds[chosen],
        )


def reference_size(card: ModelCard) -> int:
    """The most training images whose embeddings a model stores."""
    wanted = _REFERENCE_IMAGES_PER_CLASS * len(card.classes)
    return min(_MAX_REFERENCE_SIZE, max(_MIN_REFERENCE_SIZE, wanted))


def sample(indices: NDArray[np.int64], limit: int) -> NDArray[np.int64]:
    """At most `limit` of the indices, chosen at random, and the same ones every time."""
    return np.sort(np.random.default_rng(0).permutation(indices)[:limit])


def read_held_out(path: Path, card: ModelCard) -> HeldOut:
    """The file may come from an untrusted node, so all of it is checked."""
    try:
        with np.load(path) as stored:
            count = len(stored["logits"])
            classes = stored.get("embedded_classes")
            held_out = HeldOut(
                logits=stored["logits"].astype(np.float32),
                labels=stored["labels"].astype(np.int64),
                groups=stored.get("logit_groups", np.arange(count)).astype(np.int64),
                is_given_validation=stored.get("is_given_validation", np.zeros(count)).astype(bool),
                images=stored["images"].astype(np.int64) if "images" in stored else None,
                folds=stored["folds"].astype(np.int64) if "folds" in stored else None,
                training=Embeddings(
                    stored["embeddings"].astype(np.float32),
                    stored["groups"].astype(np.int64),
                    None if classes is None else classes.astype(np.int64),
                ),
            )
        _check(held_out, card)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise PixkilnError(f"{path} is damaged ({error}). Train again, with fresh set.") from None
    return held_out


def write_logits(path: Path, held_out: HeldOut) -> None:
    """Write a file for `read_held_out`, without the embeddings."""
    with atomic_file(path) as draft, draft.open("wb") as file:
        np.savez(
            file,
            logits=held_out.logits,
            labels=held_out.labels,
            logit_groups=held_out.groups,
            is_given_validation=held_out.is_given_validation,
            embeddings=np.zeros((0, 0)),
            groups=np.zeros(0),
        )


def _check(held_out: HeldOut, card: ModelCard) -> None:
    logits, labels = held_out.logits, held_out.labels
    vectors, *of_each_vector = held_out.training
    classes = len(card.classes)
    target_shape, limit = label_kind(card).target_layout(classes)
    if logits.shape[1:] != (classes,) or labels.shape != (len(logits), *target_shape):
        raise ValueError("its logits and labels do not fit the model")
    if ((labels < 0) | (labels >= limit)).any():
        raise ValueError("a label is out of range")
    of_each_image = (held_out.groups, held_out.is_given_validation, held_out.images, held_out.folds)
    if any(array.shape != logits.shape[:1] for array in of_each_image if array is not None):
        raise ValueError("its logits and images do not match")
    shapes = {array.shape for array in of_each_vector if array is not None}
    if vectors.ndim != 2 or shapes != {vectors.shape[:1]}:
        raise ValueError("its embeddings and groups do not match")
    if not (np.isfinite(logits).all() and np.isfinite(vectors).all()):
        raise ValueError("a value is not finite")


def score_validation(model: Path, data: Dataset, is_usable: NDArray[np.bool_]) -> HeldOut | None:
    """Run the model on samples of the usable validation images and of the training images.

    None if no validation image is usable.
    """
    validation = sample(np.flatnonzero(is_usable), _MAX_VALIDATION_IMAGES)
    if not len(validation):
        return None
    scorer = Scorer(model)
    return replace(_score(scorer, data, validation), training=embed_training(scorer, data))


def score_cases(model: Path, data: Dataset, classes: Iterable[str]) -> HeldOut | None:
    """The validation images of these classes, of which `score_validation` may take too few.

    None if it takes them all.
    """
    spared = read_spared(model)
    usable = np.flatnonzero([digest in spared for digest in prepared.split_digests(data, "val")])
    if len(usable) <= _MAX_VALIDATION_IMAGES:
        return None
    has_class = prepared.label_matrix(data)[prepared.split_rows(data, "val")["label"][usable]]
    cases = [usable[has_class[:, data.classes.index(name)]] for name in classes]
    chosen = np.unique(np.concatenate([sample(each, _MAX_CASES) for each in cases]))
    return _score(Scorer(model), data, chosen) if len(chosen) else None


def _score(scorer: Scorer, data: Dataset, validation: NDArray[np.int64]) -> HeldOut:
    logits, embeddings = _run_model(scorer, data, "val", validation)
    labels = prepared.split_rows(data, "val")["label"][validation].astype(np.int64)
    targets = label_kind(data).targets(prepared.label_sets(data), len(data.classes))
    return HeldOut(
        logits=logits,
        labels=targets[labels],
        groups=embeddings.groups,
        is_given_validation=np.full(len(labels), data.has_val_split),
        training=Embeddings(np.zeros((0, 0)), np.zeros(0, np.int64)),
        validation=embeddings,
    )


def embed_training(scorer: Scorer, data: Dataset) -> Embeddings:
    chosen = covering_sample(_rarest_classes(data, "train"), reference_size(scorer.card))
    return _run_model(scorer, data, "train", chosen)[1]


def _rarest_classes(data: Dataset, split: str) -> NDArray[np.int64]:
    targets = label_kind(data).targets(prepared.label_sets(data), len(data.classes))
    by_label = rarest_classes(prepared.split_rows(data, "train")["label"], targets)
    classes: NDArray[np.int64] = by_label[prepared.split_rows(data, split)["label"]]
    return classes


def _run_model(
    scorer: Scorer, data: Dataset, split: str, chosen: NDArray[np.int64]
) -> tuple[NDArray[np.float32], Embeddings]:
    rows = prepared.split_rows(data, split)[chosen]
    images = PackedImages(prepared.pack_paths(data), rows, scorer.card.preprocessing)
    logits, vectors = scorer.logits_and_embeddings(images)
    groups, classes = prepared.split_groups(data, split), _rarest_classes(data, split)
    return logits, Embeddings(vectors, groups[chosen], classes[chosen])
