"""Calibrating a finished job's model, and storing the result in its folder."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import CARD_FILE, EVEN_ODDS, Calibration, ModelCard, read_card
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.job import HELD_OUT_FILE, MODEL_FOLDER, START_FOLDER
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.model_zoo.model.reference import write_reference
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.manifest import MANIFEST_FILE, read_manifest
from pixkiln.tasks.data.normal_class import MIN_ANOMALIES
from pixkiln.tasks.data.prepared import Dataset, split_digests, stored_digests
from pixkiln.tasks.evaluation import thresholds
from pixkiln.tasks.evaluation.accept_bound import (
    PromiseCheck,
    min_images_to_accept,
    promise_check,
    refutes,
    with_promise_check,
)
from pixkiln.tasks.evaluation.cascade import fit_cascade
from pixkiln.tasks.evaluation.evaluation import TEST_SPLIT, keep_for_scoring, predict_unseen
from pixkiln.tasks.evaluation.held_out import (
    HeldOut,
    embed_training,
    read_held_out,
    reference_size,
    sample,
    score_cases,
    score_validation,
    write_logits,
)
from pixkiln.tasks.evaluation.recall import fit_recall_targets
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.evaluation.scores import compute_scores, effective_size, refute_promise
from pixkiln.tasks.evaluation.unknown import fit_unknown
from pixkiln.tasks.jobs import lineage

_LOGITS_FILE = "calibration.npz"
"""In the job's folder: the held-out logits, from which a new target gets its threshold."""
_MAX_LOGITS = 20_000_000
_SAMPLED_FILES = 10_000


def calibrate(
    job_folder: Path,
    data: Dataset,
    target_accuracy: float,
    target_recall: Mapping[str, float] | None = None,
    *,
    tries_cascade: bool = False,
) -> Calibration | None:
    """Returns None if the model has no held-out images. It is safe to interrupt and to repeat."""
    model = job_folder / MODEL_FOLDER
    card = read_card(model)
    target_recall = dict(target_recall or {})
    if target_recall and card.cascade:
        raise InputError(
            "This job's model has a cascade, which could miss what target_recall must find. To "
            "train one without it, set fresh."
        )
    if card.calibration is None:
        card = _calibrated(job_folder, card, data, target_accuracy, tries_cascade)
        # The card is written last and in one step, so it never describes a file that is not there.
        write_json(model / CARD_FILE, card.to_json())
    earlier = card.calibration
    if target_recall and not earlier:
        raise InputError(
            "No image was held out from the model's training, so there is none to set a threshold "
            "for target_recall. Add images, or train without warm_start and weights."
        )
    if earlier and (earlier.target_accuracy, card.target_recall) != (
        target_accuracy,
        target_recall,
    ):
        held_out = read_held_out(job_folder / _LOGITS_FILE, card)
        cases = None
        if target_recall and lineage.fitted_part(card) == "nothing":
            cases = score_cases(model, data, target_recall)
        calibration = replace(
            fit_calibration(held_out, card, target_accuracy, target_recall, cases),
            unknown_threshold=earlier.unknown_threshold,
            reference_sha256=earlier.reference_sha256,
            cascade=earlier.cascade,
        )
        card = with_promise_check(replace(card, calibration=calibration), None)
        write_json(model / CARD_FILE, card.to_json())
    return card.calibration


def check_promise(model: Path, data: Dataset, limits: Limits) -> None:
    """Take the model's threshold away if the test images refute its target. They never set one."""
    card = read_card(model)
    calibration = card.calibration
    if not calibration or calibration.accept_threshold is None or promise_check(card):
        return
    predictions = predict_unseen(model, data, TEST_SPLIT, limits)
    if not predictions:
        return
    scores = compute_scores(list(predictions.values()), data.classes)
    is_refuted = refute_promise(scores, card)
    check = PromiseCheck(
        accepted=sum(image.decision == "accept" for image in predictions.values()),
        accuracy=scores.accepted_accuracy,
        is_refuted=is_refuted,
        has_given_split=data.has_test_split,
    )
    write_json(model / CARD_FILE, with_promise_check(card, check).to_json())
    for digest, image in predictions.items():
        if is_refuted and image.decision == "accept":
            predictions[digest] = replace(image, decision="review")
    keep_for_scoring(model, data, predictions)


def _calibrated(
    job_folder: Path, card: ModelCard, data: Dataset, target: float, tries_cascade: bool
) -> ModelCard:
    recipe = lineage.recipe_of(card)
    start = job_folder / START_FOLDER
    if start.exists():  # An earlier release may have begun the job.
        start = lineage.with_spared_images(start, data)
    is_probe = (job_folder / HELD_OUT_FILE).exists()
    inherited = lineage.inherited_images(start, is_probe=is_probe or bool(recipe.get("probe")))
    is_spent = lineage.spent_validation(inherited, data)
    part: lineage.Part
    if is_probe:
        part, held_out = "head", _out_of_fold(job_folder, card, data, is_spent)
        card = _as_probe(card, start)
    elif recipe.get("keep") == "last":
        part, held_out = "network", None
    else:
        part, held_out = "nothing", score_validation(job_folder / MODEL_FOLDER, data, ~is_spent)
    lineage.write_spared(job_folder / MODEL_FOLDER, inherited, data, part)
    facts = {lineage.FITTED_ON_VALIDATION: part, "file_suffix": _usual_suffix(data)}
    card = replace(card, provenance=card.provenance | facts)
    if held_out is None or not len(held_out.logits):
        return card
    # A detector has no reference, and calls no image unknown: that is what its anomalies are.
    if is_probe and not held_out.training.vectors.size and not card.normal_class:
        scorer = Scorer(job_folder / MODEL_FOLDER)
        held_out = replace(held_out, training=embed_training(scorer, data))
    cascade = None
    if tries_cascade and is_probe:
        cascade, held_out = fit_cascade(job_folder / MODEL_FOLDER, card, data, held_out)
    write_logits(job_folder / _LOGITS_FILE, held_out)
    calibration = replace(fit_calibration(held_out, card, target, {}), cascade=cascade)
    reference, threshold = fit_unknown(held_out.training, held_out.validation, reference_size(card))
    if threshold is not None:
        sha256 = write_reference(job_folder / MODEL_FOLDER, reference.numpy())
        calibration = replace(calibration, unknown_threshold=threshold, reference_sha256=sha256)
    return replace(card, calibration=calibration)


def _usual_suffix(data: Dataset) -> str:
    """An export resizes as the decoder does for such files."""
    entries = islice(read_manifest(data.folder / MANIFEST_FILE), _SAMPLED_FILES)
    suffixes = Counter(Path(each.file.name).suffix.lower() for each in entries if each.digest)
    return max(suffixes, key=suffixes.__getitem__, default="")


def _as_probe(card: ModelCard, start: Path) -> ModelCard:
    """If fine-tuning was tried and lost, the backbone is still that of the starting model."""
    was_trained = start.exists() and lineage.has_trained_backbone(read_card(start))
    return replace(card, provenance=card.provenance | {"backbone_was_trained": was_trained})


def _out_of_fold(
    job_folder: Path, card: ModelCard, data: Dataset, is_spent: NDArray[np.bool_]
) -> HeldOut | None:
    """A probe's held-out outputs, without those on the validation images that are spent.

    The images that a prediction selected for labelling are left out too, as they are harder.
    `images` becomes their place among the dataset's training and then validation images.
    """
    path = job_folder / HELD_OUT_FILE
    held_out = read_held_out(path, card)
    if held_out.images is None:
        return None if is_spent.any() else held_out
    order = lineage.staged_order(job_folder, data)
    if ((held_out.images < 0) | (held_out.images >= len(order))).any():
        raise PixkilnError(f"{path} is damaged (an image is unknown). Train again, with fresh set.")
    images = order[held_out.images]
    train = data.counts["train"]
    is_given = (images >= train) & data.has_val_split
    held_out = replace(held_out, images=images, is_given_validation=is_given)
    selected = stored_digests(data, "selected")
    is_selected = [digest in selected for digest in split_digests(data, "train")]
    return held_out.take(~np.concatenate([is_selected, is_spent]).astype(bool)[images])


def fit_calibration(
    held_out: HeldOut,
    card: ModelCard,
    target_accuracy: float,
    target_recall: Mapping[str, float],
    cases: HeldOut | None = None,
) -> Calibration:
    """The temperature, and the thresholds for the classes and then for `accept`.

    `cases` has the images of the classes with a target recall, if `held_out` has only some.
    """
    kind = label_kind(card)
    cases = cases or held_out
    images, classes = held_out.logits.shape
    held_out = held_out.take(sample(np.arange(images), _MAX_LOGITS // classes))
    logits = torch.from_numpy(held_out.logits)
    labels = torch.from_numpy(held_out.labels)
    # Good images alone would make every "good" look certain, however many defects it misses.
    anomalies = np.unique(held_out.groups[held_out.labels == 1]) if card.normal_class else None
    is_one_sided = anomalies is not None and len(anomalies) < MIN_ANOMALIES
    temperature = 1.0 if is_one_sided else thresholds.fit_temperature(logits, labels, kind)

    class_thresholds: tuple[float, ...] = ()
    if kind.has_class_thresholds:
        class_thresholds = thresholds.fit_class_thresholds(logits / temperature, labels)
    calibration = Calibration(
        temperature=temperature,
        target_accuracy=target_accuracy,
        accept_threshold=None,
        held_out_count=len(labels),
        class_thresholds=class_thresholds,
    )
    if target_recall:
        calibration = fit_recall_targets(cases, card, calibration, target_recall)
    if is_one_sided:
        return calibration

    fitted = torch.tensor(replace(card, calibration=calibration).class_thresholds)
    answers = kind.decide(kind.probabilities(logits / temperature), fitted)
    certainty, is_correct = answers.certainty, kind.is_correct(answers, labels)
    groups = torch.from_numpy(held_out.groups)
    # A label that only a target recall gives is probably wrong, so it is never accepted.
    lowest = EVEN_ODDS if target_recall else 0.0
    threshold = thresholds.fit_accept_threshold(
        certainty, is_correct, target_accuracy, groups, lowest
    )
    count = len(labels)
    if threshold is not None and _is_other_source(
        held_out, is_correct.numpy(), (certainty >= threshold).numpy(), target_accuracy
    ):
        given = torch.from_numpy(held_out.is_given_validation)
        threshold = thresholds.fit_accept_threshold(
            certainty[given], is_correct[given], target_accuracy, groups[given], lowest
        )
        count = int(given.sum())
    return replace(calibration, accept_threshold=threshold, held_out_count=count)


def _is_other_source(
    held_out: HeldOut, is_correct: NDArray[np.bool_], is_accepted: NDArray[np.bool_], target: float
) -> bool:
    """Whether the user's validation images fare so badly that they alone must set the threshold.

    Otherwise the far more numerous training images would outvote them.
    """
    given = held_out.is_given_validation
    if given.all() or not given.any():
        return False

    def outcome(chosen: NDArray[np.bool_]) -> tuple[float, float]:
        sizes = np.unique(held_out.groups[chosen], return_counts=True)[1]
        return float(is_correct[chosen].mean()), effective_size(sizes.tolist())

    if refutes(*outcome(given), claim=float(is_correct[~given].mean())):
        return True
    if not (given & is_accepted).any():
        return False
    accuracy, count = outcome(given & is_accepted)
    if count >= min_images_to_accept(target):
        return accuracy < target
    return refutes(accuracy, count, target)  # So few can only take the threshold away.
