"""What calibration needs: a model's outputs on images that did not train it, and embeddings."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._atomic import atomic_file
from pixkiln.model_zoo._card import ModelCard
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._packs import PackedImages
from pixkiln.model_zoo._sampling import covering_sample
from pixkiln.tasks._datasets import leakage, prepared
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.scorer import Scorer

_MAX_VALIDATION_IMAGES = 3000
_MIN_REFERENCE_SIZE = 1000
_MAX_REFERENCE_SIZE = 5000
_REFERENCE_IMAGES_PER_CLASS = 5


class Embeddings(NamedTuple):
    vectors: NDArray[Any]
    groups: NDArray[np.int64]
    """Near-duplicates, and photos of one object, have the same number."""


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    logits: NDArray[np.float32]
    labels: NDArray[Any]
    """A class's index for each image. For a multi-label model, a row of 0 and 1."""
    training: Embeddings
    """Of a `covering_sample` of the training images."""
    validation: Embeddings | None = None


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
            held_out = HeldOut(
                logits=stored["logits"].astype(np.float32),
                labels=stored["labels"].astype(np.int64),
                training=Embeddings(
                    stored["embeddings"].astype(np.float32), stored["groups"].astype(np.int64)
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
            embeddings=np.zeros((0, 0)),
            groups=np.zeros(0),
        )


def _check(held_out: HeldOut, card: ModelCard) -> None:
    logits, labels = held_out.logits, held_out.labels
    vectors, groups = held_out.training
    classes = len(card.classes)
    label_shape = logits.shape if card.multi_label else logits.shape[:1]
    if logits.shape[1:] != (classes,) or labels.shape != label_shape:
        raise ValueError("its logits and labels do not fit the model")
    if ((labels < 0) | (labels >= (2 if card.multi_label else classes))).any():
        raise ValueError("a label is out of range")
    if vectors.ndim != 2 or groups.shape != vectors.shape[:1]:
        raise ValueError("its embeddings and groups do not match")
    if not (np.isfinite(logits).all() and np.isfinite(vectors).all()):
        raise ValueError("a value is not finite")


def score_validation(model: Path, data: Dataset, left_out: set[bytes]) -> HeldOut | None:
    """Run the model on samples of the validation and training images.

    `left_out` has digests of images that cannot count as held out. None if no other is left.
    """
    is_usable = [digest not in left_out for digest in prepared.split_digests(data, "val")]
    validation = sample(np.flatnonzero(is_usable), _MAX_VALIDATION_IMAGES)
    if not len(validation):
        return None
    scorer = Scorer(model)
    logits, embeddings = _run_model(scorer, data, "val", validation)
    labels = prepared.split_rows(data, "val")["label"][validation].astype(np.int64)
    return HeldOut(
        logits=logits,
        labels=prepared.label_matrix(data)[labels] if data.multi_label else labels,
        training=embed_training(scorer, data),
        validation=embeddings,
    )


def embed_training(scorer: Scorer, data: Dataset) -> Embeddings:
    labels = prepared.split_rows(data, "train")["label"]
    chosen = covering_sample(labels, reference_size(scorer.card))
    return _run_model(scorer, data, "train", chosen)[1]


def _run_model(
    scorer: Scorer, data: Dataset, split: str, chosen: NDArray[np.int64]
) -> tuple[NDArray[np.float32], Embeddings]:
    rows = prepared.split_rows(data, split)[chosen]
    images = PackedImages(prepared.pack_paths(data), rows, scorer.card.preprocessing)
    logits, vectors = scorer.logits_and_embeddings(images)
    return logits, Embeddings(vectors, leakage.joined_groups(data, split)[chosen])
