"""The steps that decide whether a version becomes the champion."""

import shlex
from dataclasses import replace

from pixkiln.model_zoo.card import read_card, read_seen
from pixkiln.tasks.config.parameters import PromoteParameters
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation import gate
from pixkiln.tasks.evaluation.comparison import paired_outcomes
from pixkiln.tasks.evaluation.evaluation import (
    TEST_SPLIT,
    Predictions,
    predict_unseen,
    predictions_behind,
)
from pixkiln.tasks.evaluation.gate import Answer, Relabelling, Verdict
from pixkiln.tasks.evaluation.label_sets import classes_in
from pixkiln.tasks.evaluation.scores import Scores, compute_scores, refute_promise
from pixkiln.tasks.orchestration.locks import promotion_lock
from pixkiln.tasks.orchestration.manual_promotion import MANUAL_REASON, Submission, set_champion
from pixkiln.tasks.orchestration.runs import (
    EventKind,
    OutcomeTag,
    current_run,
    emit_model_event,
    publish_page,
    tag_run,
)
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning.history import labels_at_training
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.registry.version import (
    EXPERIMENT_TAG,
    TARGET_TAG,
    VERDICT_TAG,
    WEIGHTS_TAG,
    ModelVersion,
)
from pixkiln.tasks.reports.pages import escape_markdown
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.steps.registration import REFUTED_TAG


@step
def promote_model(
    request: Request, data: Dataset, version: ModelVersion, scores: Scores
) -> Verdict:
    """Make the version `champion` if it earns it, and otherwise `challenger`."""
    from pixkiln.tasks.registry import registry  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    no_promote = request.params.no_promote
    # A retry must not undo a later rollback. But an experiment may be repeated for real.
    if VERDICT_TAG in version.tags and (no_promote or not version.is_experiment):
        champion = registry.find(version.name, "champion", timeout_seconds)
        if not no_promote and _returns_to_target(version, champion):
            verdict = _judge_and_apply(request, data, version, scores)
        else:
            verdict = _verdict_now(version, champion)
    elif no_promote:
        verdict = _judge_experiment(request, data, version, scores)
    else:
        verdict = _judge_and_apply(request, data, version, scores)
    tag_run(_outcome_tag(version, verdict, no_promote), scores.accuracy)
    return verdict


def _judge_and_apply(
    request: Request, data: Dataset, version: ModelVersion, scores: Scores
) -> Verdict:
    from pixkiln.tasks.registry import registry  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    # Scoring can take minutes, so it happens outside the lock. If another run changes the
    # champion meanwhile, the comparison is made again.
    while True:
        champion = registry.find(version.name, "champion", timeout_seconds)
        verdict = _judge(request, data, version, champion, scores)
        if _apply_verdict(verdict, version, champion, timeout_seconds):
            break

    log.info(f"{'Promoted' if verdict.promoted else 'Not promoted'}. {verdict.reason}")
    event: EventKind = "promoted" if verdict.promoted else "rejected"
    emit_model_event(event, version.name, version.number, verdict.reason)
    return verdict


def _judge_experiment(
    request: Request, data: Dataset, version: ModelVersion, scores: Scores
) -> Verdict:
    """Record what the gate would decide, and move no alias."""
    from pixkiln.tasks.registry import registry  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    champion = registry.find(version.name, "champion", timeout_seconds)
    judged = _judge(request, data, version, champion, scores)
    decision = "promoted" if judged.promoted else "rejected"
    reason = (
        f"This is an experiment, so no alias was moved. It would have been {decision}. "
        f"{judged.reason}"
    )
    verdict = replace(judged, promoted=False, reason=reason)
    registry.set_tag(version, EXPERIMENT_TAG, "true", timeout_seconds)
    registry.set_tag(version, VERDICT_TAG, verdict.to_json(), timeout_seconds)
    log.info(reason)
    return verdict


def _outcome_tag(version: ModelVersion, verdict: Verdict, no_promote: bool) -> OutcomeTag:
    if verdict.promoted:
        return "promoted"
    if version.was_promoted:
        return "former champion"
    return "not promoted" if no_promote else "rejected"


def _verdict_now(version: ModelVersion, champion: ModelVersion | None) -> Verdict:
    """The version's stored verdict, corrected if the champion has changed since."""
    verdict = Verdict.from_json(version.tags[VERDICT_TAG])
    is_champion = _number(champion) == version.number
    if verdict.promoted == is_champion:
        return verdict
    if is_champion:
        change = "It was not promoted at first, and has been made the champion since."
    elif champion:
        change = f"It was promoted at first, but version {champion.number} is the champion now."
    else:
        change = "It was promoted at first, but the model has no champion now."
    return replace(verdict, promoted=is_champion, reason=f"{change} At that time: {verdict.reason}")


def _apply_verdict(
    verdict: Verdict, version: ModelVersion, champion: ModelVersion | None, timeout_seconds: float
) -> bool:
    """Move the aliases, unless `champion` is no longer the champion. Returns whether it did."""
    from pixkiln.tasks.registry import registry  # Imports mlflow.

    with promotion_lock(version.name, timeout_seconds):
        current = registry.find(version.name, "champion", timeout_seconds)
        if _number(current) != _number(champion):
            return False
        if verdict.promoted:
            registry.make_champion(version, timeout_seconds)
        else:
            registry.set_alias(version, "challenger", timeout_seconds)
        if version.is_experiment:
            registry.set_tag(version, EXPERIMENT_TAG, "false", timeout_seconds)
        registry.set_tag(version, VERDICT_TAG, verdict.to_json(), timeout_seconds)
    return True


def _number(version: ModelVersion | None) -> int | None:
    return version.number if version else None


def _judge(
    request: Request,
    data: Dataset,
    version: ModelVersion,
    champion: ModelVersion | None,
    scores: Scores,
) -> Verdict:
    from pixkiln.tasks.registry import registry  # Imports mlflow.

    if _number(champion) == version.number:
        return Verdict(promoted=True, reason="It was promoted before the run was retried.")

    timeout_seconds = request.settings.jobs.outage_seconds
    recalls = {name: row["recall"] for name, row in scores.per_class.items() if row["count"]}
    low_recall = gate.check_min_recall(
        {name: recalls.get(name) for name in data.classes}, request.params.min_recall
    )
    folder = registry.model_folder(version, timeout_seconds)
    card = read_card(folder)
    if champion and not low_recall and _differs_only_in_promise(version, champion):
        old_card = read_card(registry.model_folder(champion, timeout_seconds))
        if old_card.classes == card.classes:
            return Verdict(promoted=True, reason=_describe_new_promise(version, champion))

    new = predictions_behind(scores, folder, data, request.settings.limits)
    answers = [Answer(image.label, image.predicted, image.group) for image in new.values()]
    metric = card.provenance["recipe"]["metric"]
    guessing = gate.check_beats_guessing(answers, metric, multi_label=data.multi_label)
    objection = low_recall or (guessing and f"{guessing} {_override(version)}")
    if champion is None:
        return Verdict(promoted=not objection, reason=objection or "There was no champion yet.")
    return _judge_against_champion(request, data, version, champion, new, objection)


def _override(version: ModelVersion) -> str:
    command = f"pixkiln promote {shlex.quote(version.name)} {version.number}"
    return f"To promote it anyway, run `{command}`."


def _is_refuted(version: ModelVersion) -> bool:
    return version.tags.get(REFUTED_TAG) == "true"


def _differs_only_in_promise(version: ModelVersion, champion: ModelVersion) -> bool:
    """Such a version would tie with the champion, and its thresholds would never take effect."""
    new_target = version.tags.get(TARGET_TAG)
    old_target = champion.tags.get(TARGET_TAG)
    has_same_weights = version.tags.get(WEIGHTS_TAG) == champion.tags.get(WEIGHTS_TAG)
    is_new = new_target != old_target or _is_refuted(version) != _is_refuted(champion)
    return has_same_weights and None not in (new_target, old_target) and is_new


def _describe_new_promise(version: ModelVersion, champion: ModelVersion) -> str:
    if _is_refuted(version):
        change = "and accepts nothing, because the test images refute its target accuracy"
    elif version.tags[TARGET_TAG] != champion.tags[TARGET_TAG]:
        change = "with a new target accuracy"
    else:
        change = "with a threshold that the test images do not refute"
    return f"It has the weights of version {champion.number}, {change}."


def _returns_to_target(version: ModelVersion, champion: ModelVersion | None) -> bool:
    """Whether a new run asks for the champion's weights with a target that they had before."""
    run = current_run()
    is_retry = run is not None and run.run_count > 1
    return (
        champion is not None
        and not is_retry
        and version.tags.get(TARGET_TAG) != champion.tags.get(TARGET_TAG)
        and _differs_only_in_promise(version, champion)
    )


def _judge_against_champion(
    request: Request,
    data: Dataset,
    version: ModelVersion,
    champion: ModelVersion,
    new: Predictions,
    objection: str | None,
) -> Verdict:
    from pixkiln.tasks.registry import registry  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    champion_folder = registry.model_folder(champion, timeout_seconds)
    candidate_folder = registry.model_folder(version, timeout_seconds)
    old = predict_unseen(champion_folder, data, TEST_SPLIT, request.settings.limits)
    seen = read_seen(champion_folder) | read_seen(candidate_folder)
    outcomes = paired_outcomes(old, new, seen, data, TEST_SPLIT)
    override = _override(version)
    if not outcomes:
        reason = f"No test image is new to both models, so they cannot be compared. {override}"
        return Verdict(promoted=False, reason=reason)

    old_card = read_card(champion_folder)
    old_classes = old_card.classes
    new_card = read_card(candidate_folder)
    added = [name for name in new_card.classes if name not in old_classes]
    removed = [name for name in old_classes if name not in new_card.classes]
    old_labels = labels_at_training(champion, timeout_seconds)
    known = set(old_classes)
    tested_before = [
        Relabelling(old_labels[digest], *outcome)
        for digest, outcome in outcomes.items()
        if digest in old_labels
        and known.issuperset(classes_in(outcome.label, multi_label=data.multi_label))
    ]
    label_drift = gate.check_label_drift(tested_before, champion.number, same_classes=not added)
    if removed:
        objection = f"It would lose the champion's class(es) {format_list(removed)}. {override}"
    elif label_drift:
        objection = f"{label_drift} {override}"

    metric = new_card.provenance["recipe"]["metric"]
    comparison = gate.compare(
        list(outcomes.values()), metric, champion.number, multi_label=data.multi_label
    )
    accepts = any(image.decision == "accept" for image in new.values())
    breaks_promise = refute_promise(compute_scores(list(old.values()), data.classes), old_card)
    verdict = gate.judge(
        comparison,
        min_gain=request.params.min_gain,
        added=added,
        objection=objection,
        mends_promise=breaks_promise or (_is_refuted(champion) and accepts),
    )
    if added and not (verdict.promoted or objection):  # The user may need the new class at once.
        return replace(verdict, reason=f"{verdict.reason} {override}")
    return verdict


@step
def promote_version(params: PromoteParameters) -> int:
    """Make the version the champion, whatever its scores. Returns the champion's number."""
    promotion = set_champion(params.name, params.version, has_prefect=True, run=_submission())
    champion = promotion.champion
    if promotion.is_changed:
        emit_model_event("promoted", champion.name, champion.number, MANUAL_REASON)
    log.info(promotion.summary)
    page = escape_markdown(promotion.summary)
    publish_page("promotion", page, description=page)
    return champion.number


def _submission() -> Submission | None:
    run = current_run()
    if run is None or run.created is None:
        return None
    # A run that was scheduled for later means the aliases of that time.
    start = run.expected_start_time if run.deployment_id else None
    return Submission(time=max(run.created, start or run.created), is_retry=run.run_count > 1)
