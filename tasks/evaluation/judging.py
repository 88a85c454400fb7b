"""Judging a registered version: gathering the evidence for the gate, and giving the verdict."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pixkiln.model_zoo.card import ModelCard, read_card, read_seen
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.tasks.config.settings import Limits, load_settings
from pixkiln.tasks.data.manifest import used
from pixkiln.tasks.data.prepared import Dataset, stored_digests
from pixkiln.tasks.data.restoring import Copies, apply_corrections, find_images, restored_dataset
from pixkiln.tasks.evaluation import detector_gate, gate, recall_gate
from pixkiln.tasks.evaluation.comparison import paired_outcomes
from pixkiln.tasks.evaluation.detection import NO_ANOMALIES
from pixkiln.tasks.evaluation.evaluation import (
    TEST_SPLIT,
    Predictions,
    evaluate_model,
    predict_unseen,
    predictions_behind,
)
from pixkiln.tasks.evaluation.gate import Answer, Relabelling, Verdict
from pixkiln.tasks.evaluation.scores import Scores, compute_scores, recall_scores, refute_promise
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.training_record import read_training_record
from pixkiln.tasks.registry.version import (
    RECALL_TAG,
    TARGET_TAG,
    TERMS_TAG,
    VERDICT_TAG,
    WEIGHTS_TAG,
    ModelVersion,
    number_of,
)
from pixkiln.tasks.runtime.text import format_list


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A version with its scores on the test split of `data`, and what its run demands of it."""

    version: ModelVersion
    data: Dataset
    scores: Scores
    limits: Limits
    min_gain: float
    min_recall: float


class Terms(NamedTuple):
    """What a version that waits for approval was judged by."""

    champion: int | None = None
    min_gain: float = 0.0
    min_recall: float = 0.0

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def of(cls, version: ModelVersion) -> Self:
        return cls(**json.loads(version.tags.get(TERMS_TAG, "{}")))


def judge(registry: Registry, candidate: Candidate, champion: ModelVersion | None) -> Verdict:
    """Whether the candidate earns the champion's place, and why."""
    version, data, scores = candidate.version, candidate.data, candidate.scores
    if champion and champion.number == version.number:
        return Verdict(promoted=True, reason="It was promoted before the run was retried.")

    recalls = {name: row["recall"] for name, row in scores.per_class.items() if row["count"]}
    low_recall = gate.check_min_recall(
        {name: recalls.get(name) for name in data.classes}, candidate.min_recall
    )
    folder = registry.model_folder(version)
    card = read_card(folder)
    if champion and not low_recall and _differs_only_in_promise(version, champion):
        old_card = registry.card(champion)
        terms = [(c.classes, c.target_recall, c.cascade is None) for c in (old_card, card)]
        if terms[0] == terms[1]:
            return Verdict(promoted=True, reason=_describe_new_promise(version, champion))

    new = predictions_behind(scores, folder, data, candidate.limits)
    if card.normal_class:
        guessing = detector_gate.check_detects(list(new.values()))
    else:
        answers = [Answer(image.label, image.most_probable, image.group) for image in new.values()]
        metric = card.provenance["recipe"]["metric"]
        guessing = gate.check_beats_guessing(answers, metric, label_kind(data))
    objection = low_recall or (guessing and f"{guessing} {_override(version)}")
    if champion is None:
        if card.target_recall and not objection:
            tested = compute_scores(list(new.values()), data.classes)
            misses = recall_gate.check_reaches(recall_scores(tested, card))
            objection = misses and f"{misses} {_override(version)}"
        reason = objection or "There was no champion yet."
        if not objection and scores.is_of_detector and scores.miss_rate is None:
            reason += f" {NO_ANOMALIES}"
        return Verdict(promoted=not objection, reason=reason)
    if other_labels := detector_gate.check_same_labels(registry.card(champion), card):
        return Verdict(promoted=False, reason=f"{other_labels} {_override(version)}")
    return _judge_against_champion(registry, candidate, champion, new, objection)


def _judge_against_champion(
    registry: Registry,
    candidate: Candidate,
    champion: ModelVersion,
    new: Predictions,
    objection: str | None,
) -> Verdict:
    version, data = candidate.version, candidate.data
    champion_folder = registry.model_folder(champion)
    candidate_folder = registry.model_folder(version)
    old = predict_unseen(champion_folder, data, TEST_SPLIT, candidate.limits)
    seen = read_seen(champion_folder) | read_seen(candidate_folder)
    # False alarms lower the accuracy on purpose, so the usual rules get the most probable classes.
    outcomes = paired_outcomes(_most_probable(old), _most_probable(new), seen, data, TEST_SPLIT)
    override = _override(version)
    if not outcomes:
        reason = f"No test image is new to both models, so they cannot be compared. {override}"
        return Verdict(promoted=False, reason=reason)

    old_card = read_card(champion_folder)
    old_classes = old_card.classes
    new_card = read_card(candidate_folder)
    added = [name for name in new_card.classes if name not in old_classes]
    removed = [name for name in old_classes if name not in new_card.classes]
    old_labels = registry.labels(champion)
    corrected = stored_digests(data, "relabelled") | stored_digests(data, "added")
    known = set(old_classes)
    tested_before = [
        Relabelling(old_labels[digest], *outcome, is_corrected=digest in corrected)
        for digest, outcome in outcomes.items()
        if digest in old_labels and known.issuperset(label_kind(data).classes_in(outcome.label))
    ]
    label_drift = gate.check_label_drift(
        tested_before,
        champion.number,
        same_classes=not added,
        is_detector=bool(new_card.normal_class),
    )
    if removed:
        objection = f"It would lose the champion's class(es) {format_list(removed)}. {override}"
    elif label_drift:
        objection = f"{label_drift} {override}"
    elif lost := recall_gate.check_keeps_targets(old_card.target_recall, new_card.target_recall):
        objection = f"{lost} {override}"

    if new_card.normal_class:
        verdict = detector_gate.judge(
            [old[digest] for digest in outcomes],
            [new[digest] for digest in outcomes],
            champion.number,
            min_gain=candidate.min_gain,
            objection=objection,
            override=override,
            is_recalibrated=detector_gate.is_recalibrated(old_card, new_card),
        )
    else:
        metric = new_card.provenance["recipe"]["metric"]
        comparison = gate.compare(
            list(outcomes.values()), metric, champion.number, label_kind(data)
        )
        accepts = any(image.decision == "accept" for image in new.values())
        breaks_promise = refute_promise(compute_scores(list(old.values()), data.classes), old_card)
        verdict = gate.judge(
            comparison,
            min_gain=candidate.min_gain,
            added=added,
            objection=objection,
            mends_promise=breaks_promise or (champion.is_refuted and accepts),
        )
        verdict = _allow_other_cascade(verdict, old_card, new_card, objection)
    if new_card.target_recall:
        contest = recall_gate.Contest(
            list(paired_outcomes(old, new, seen, data, TEST_SPLIT).values()),
            old_card.target_recall,
            new_card.target_recall,
            champion.number,
            label_kind(data),
        )
        misses = contest.check_misses()
        objection = objection or (misses and f"{misses} {override}")
        verdict = contest.judge(
            verdict,
            min_gain=candidate.min_gain,
            objection=objection,
            has_same_weights=old_card.weights_sha256 == new_card.weights_sha256,
        )
    if added and not (verdict.promoted or objection):  # The user may need the new class at once.
        return replace(verdict, reason=f"{verdict.reason} {override}")
    return verdict


def judge_again(
    registry: Registry,
    version: ModelVersion,
    champion: ModelVersion | None,
    copies: Copies,
    stored_labels: Mapping[bytes, tuple[str, ...]],
) -> Verdict:
    """Judge a version that has waited for approval, on its own test images as labelled today."""
    settings = load_settings()
    settings.trust_networks()
    try:
        origin = read_training_record(registry, version).origin
        folder = registry.model_folder(version)
        card = read_card(folder)
        listed = [entry for entry in used(registry.manifest(version)) if entry.split == "test"]
        tests, origin = apply_corrections(listed, origin, card, stored_labels)
        if not tests:
            raise InputError("None of its test images still has one of its classes as a label.")
        found = find_images(tests, origin, card, settings, copies)
        lost = {entry.digest for entry in found.lost}
        kept = [entry for entry in tests if entry.digest not in lost]
        if not kept:
            raise InputError(
                f"Its {len(tests):,} test images are no longer in {origin.sources[0]}."
            )
        data = restored_dataset(kept, origin, card, found.pixels)
        terms = Terms.of(version)
        candidate = Candidate(
            version=version,
            data=data,
            scores=evaluate_model(folder, data, TEST_SPLIT, settings.limits),
            limits=settings.limits,
            min_gain=terms.min_gain,
            min_recall=terms.min_recall,
        )
        verdict = judge(registry, candidate, champion)
    except InputError as error:
        raise PixkilnError(
            f"Version {version.number} still waits, because it cannot be compared with the new "
            f"champion. {error} {_override(version)}"
        ) from None
    if (
        champion and verdict.comparison is None and not verdict.promoted
    ):  # Nothing speaks against it.
        raise PixkilnError(f"Version {version.number} still waits. {verdict.reason}")
    gone = f" {len(lost):,} of its test images are gone, and were left out." if lost else ""
    if left_out := len(listed) - len(tests):
        gone += f" {left_out:,} test image(s) with a withdrawn label or a new class were left out."
    return replace(verdict, reason=verdict.reason + gone)


def _allow_other_cascade(
    verdict: Verdict, old: ModelCard, new: ModelCard, objection: str | None
) -> Verdict:
    """The same weights with and without a cascade tie, so neither could replace the other."""
    is_switched = old.weights_sha256 == new.weights_sha256 and bool(old.cascade) != bool(
        new.cascade
    )
    if objection or not (is_switched and verdict.comparison and verdict.comparison.is_as_good):
        return verdict
    change = "with a cascade" if new.cascade else "without its cascade"
    reason = f"It has the champion's weights, {change}, and is as good."
    return replace(verdict, promoted=True, reason=reason)


def _most_probable(predictions: Predictions) -> Predictions:
    return {
        digest: replace(image, predicted=image.most_probable) if image.recall else image
        for digest, image in predictions.items()
    }


def verdict_now(
    version: ModelVersion, champion: ModelVersion | None, pending: ModelVersion | None
) -> Verdict:
    """The version's stored verdict, corrected if the aliases have moved since."""
    verdict = Verdict.from_json(version.tags[VERDICT_TAG])
    is_champion = number_of(champion) == version.number
    is_pending = number_of(pending) == version.number and not is_champion
    if (verdict.promoted, verdict.pending) == (is_champion, is_pending):
        return verdict
    if is_champion:
        change = "It was not promoted at first, and has been made the champion since."
    elif is_pending:
        change = "It has been given the alias pending since."
    elif verdict.pending:
        change = "It waited for approval, until another version took its place."
    elif champion:
        change = f"It was promoted at first, but version {champion.number} is the champion now."
    else:
        change = "It was promoted at first, but the model has no champion now."
    reason = f"{change} At that time: {verdict.reason}"
    return replace(verdict, promoted=is_champion, pending=is_pending, reason=reason)


def has_other_target(version: ModelVersion, champion: ModelVersion) -> bool:
    """Whether the version has the champion's weights, calibrated for other targets."""
    return _targets(version) != _targets(champion) and _differs_only_in_promise(version, champion)


def _targets(version: ModelVersion) -> tuple[str | None, str | None]:
    return version.tags.get(TARGET_TAG), version.tags.get(RECALL_TAG)


def _override(version: ModelVersion) -> str:
    command = f"pixkiln promote {shlex.quote(version.name)} {version.number}"
    return f"To promote it anyway, run `{command}`, or use the form of promote/version."


def _differs_only_in_promise(version: ModelVersion, champion: ModelVersion) -> bool:
    """Such a version would tie with the champion, and its thresholds would never take effect."""
    has_same_weights = version.tags.get(WEIGHTS_TAG) == champion.tags.get(WEIGHTS_TAG)
    is_new = _targets(version) != _targets(champion) or version.is_refuted != champion.is_refuted
    are_calibrated = TARGET_TAG in version.tags and TARGET_TAG in champion.tags
    return has_same_weights and are_calibrated and is_new


def _describe_new_promise(version: ModelVersion, champion: ModelVersion) -> str:
    if version.is_refuted:
        change = "and accepts nothing, because the test images refute its target accuracy"
    elif version.tags[TARGET_TAG] != champion.tags[TARGET_TAG]:
        change = "with a new target accuracy"
    else:
        change = "with a threshold that the test images do not refute"
    return f"It has the weights of version {champion.number}, {change}."
