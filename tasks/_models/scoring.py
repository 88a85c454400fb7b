"""A model's answers on held-out images, and the scores that follow from them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pixkiln.model_zoo._card import pack_seen, read_card, read_seen
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._metrics import count_outcomes, per_class, summarise
from pixkiln.tasks._code import code_version
from pixkiln.tasks._datasets.prepared import Dataset, images_of
from pixkiln.tasks._home import cached_folder, fingerprint
from pixkiln.tasks._progress import progress
from pixkiln.tasks._settings import Limits

_CHUNK_BYTES, _ANSWERS_FILE = 2**24, "answers.json"


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A model's figures, as fractions, on images that it was not trained on."""

    accuracy: float
    top5_accuracy: float
    macro_f1: float
    balanced_accuracy: float
    mean_confidence: float
    count: int
    left_out: int
    """Images that were not scored because the model, or an ancestor, was trained on them."""
    per_class: dict[str, dict[str, float]]
    """`precision`, `recall`, `f1`, `count` and `predicted`, for classes with images or guesses."""


@dataclass(frozen=True, slots=True)
class Answer:
    label: str
    guess: str
    in_top5: bool
    confidence: float


def answer(
    model: Path, data: Dataset, splits: tuple[str, ...], limits: Limits
) -> dict[bytes, Answer]:
    """By image digest, with the model's own preprocessing, for images that it has not seen.

    They are cached, since the scores, the gate and the report all ask.
    """

    def fill(folder: Path) -> None:
        found = _answer(model, data, splits, limits).items()
        rows = [(digest.hex(), a.label, a.guess, a.in_top5, a.confidence) for digest, a in found]
        (folder / _ANSWERS_FILE).write_text(json.dumps(rows))

    seen = hashlib.sha256(pack_seen(read_seen(model))).hexdigest()
    card = replace(read_card(model), provenance={}).to_json()
    key = fingerprint(card, seen, data.folder.name, splits, code_version())
    stored = json.loads((cached_folder("answers", key, fill) / _ANSWERS_FILE).read_bytes())
    return {bytes.fromhex(digest): Answer(*rest) for digest, *rest in stored}


def _answer(
    model: Path, data: Dataset, splits: tuple[str, ...], limits: Limits
) -> dict[bytes, Answer]:
    from pixkiln.model_zoo import Classifier

    size, seen = read_card(model).preprocessing.size, read_seen(model)
    images, digests = images_of(data, splits, size, limits)
    unseen = np.flatnonzero([digest not in seen for digest in digests])
    classifier, chunk = Classifier.load(model), max(1, _CHUNK_BYTES // (3 * size**2))
    answers = {}
    with progress("Scoring", len(unseen), "images") as report:
        for start in range(0, len(unseen), chunk):
            part = unseen[start : start + chunk]
            predictions = classifier._predict_pixels(images.take(part), top_k=5)
            for index, prediction in zip(part, predictions, strict=True):
                label = data.classes[images.labels[index]]
                in_top5 = any(name == label for name, _ in prediction.top_k)
                answers[digests[index]] = Answer(
                    label, prediction.label, in_top5, prediction.confidence
                )
            report(start)
    return answers


def score(answers: Sequence[Answer], classes: Sequence[str], listed: int) -> Scores:
    if not answers:
        raise InputError(f"The model was trained on all {listed} images that could test it.")
    names = list(dict.fromkeys([*classes, *sorted({a.guess for a in answers})]))
    numbers = {name: number for number, name in enumerate(names)}
    labels, guesses = np.array([(numbers[a.label], numbers[a.guess]) for a in answers]).T
    counts = count_outcomes(labels, guesses, len(names))
    figures = per_class(counts)
    return Scores(
        **summarise(counts),
        top5_accuracy=sum(a.in_top5 for a in answers) / len(answers),
        mean_confidence=sum(a.confidence for a in answers) / len(answers),
        count=len(answers),
        left_out=listed - len(answers),
        per_class={
            name: {key: float(values[i]) for key, values in figures.items()}
            | {"count": int(counts[0, i]), "predicted": int(counts[1, i])}
            for i, name in enumerate(names)
            if counts[:, i].any()
        },
    )
