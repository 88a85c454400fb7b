"""The steps that decide whether a version becomes the champion."""

from dataclasses import replace
from typing import Literal

from pixkiln.tasks.config.parameters import PromoteParameters
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.gate import Verdict
from pixkiln.tasks.evaluation.judging import Candidate, Terms, has_other_target, judge, verdict_now
from pixkiln.tasks.evaluation.scores import Scores
from pixkiln.tasks.orchestration.manual_promotion import Submission, decide
from pixkiln.tasks.orchestration.runs import (
    EventKind,
    OutcomeTag,
    current_run,
    emit_model_event,
    publish_page,
    show_headline,
    tag_run,
)
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import (
    EXPERIMENT_TAG,
    TERMS_TAG,
    VERDICT_TAG,
    ModelVersion,
    number_of,
)
from pixkiln.tasks.reports.pages import escape_markdown

_OUTCOMES: dict[EventKind, tuple[Literal["champion", "pending", "challenger"], str]] = {
    "promoted": ("champion", "Promoted"),
    "pending": ("pending", "Waiting for approval"),
    "rejected": ("challenger", "Not promoted"),
}
"""The alias that the version gets, and the words for the log."""


@step
def promote_model(
    request: Request, data: Dataset, version: ModelVersion, scores: Scores
) -> Verdict:
    """Make the version `champion` or `pending` if it earns it, and otherwise `challenger`."""
    registry = request.registry
    no_promote = request.params.no_promote
    needs_approval = request.params.require_approval
    candidate = Candidate(
        version=version,
        data=data,
        scores=scores,
        limits=request.settings.limits,
        min_gain=request.params.min_gain,
        min_recall=request.params.min_recall,
    )
    # A retry must not undo a later rollback. But an experiment may be repeated for real, and a new
    # run may ask for the champion's weights with a target that they had before.
    if VERDICT_TAG in version.tags and (no_promote or not version.is_experiment):
        champion = registry.find(version.name, "champion")
        if champion and has_other_target(version, champion) and not (no_promote or _is_retry()):
            verdict = _judge_and_promote(registry, candidate, needs_approval)
        else:
            verdict = verdict_now(version, champion, registry.find(version.name, "pending"))
            verdict = verdict if _is_retry() else _as_repeated(version, verdict)
    elif no_promote:
        verdict = _judge_experiment(registry, candidate)
    else:
        verdict = _judge_and_promote(registry, candidate, needs_approval)
    outcome = _outcome_tag(version, verdict, no_promote)
    tag_run(outcome, accuracy=scores.headline_accuracy, auroc=scores.auroc)
    return verdict


def _judge_and_promote(registry: Registry, candidate: Candidate, needs_approval: bool) -> Verdict:
    version = candidate.version
    tags = {EXPERIMENT_TAG: "false"} if version.is_experiment else {}
    # Scoring can take minutes, so it happens outside the lock. If another run changes the
    # champion meanwhile, the comparison is made again.
    while True:
        champion = registry.find(version.name, "champion")
        verdict = judge(registry, candidate, champion)
        outcome: EventKind = "promoted" if verdict.promoted else "rejected"
        if verdict.promoted and needs_approval and number_of(champion) != version.number:
            outcome, verdict = "pending", replace(verdict, promoted=False, pending=True)
            terms = Terms(number_of(champion), candidate.min_gain, candidate.min_recall)
            tags[TERMS_TAG] = terms.to_json()
        tags[VERDICT_TAG] = verdict.to_json()
        alias, words = _OUTCOMES[outcome]
        if registry.promote(version, champion, to=alias, tags=tags, reason=verdict.reason):
            break

    log.info(f"{words}. {verdict.reason}")
    emit_model_event(outcome, version.name, version.number, verdict.reason)
    return verdict


def _judge_experiment(registry: Registry, candidate: Candidate) -> Verdict:
    """Record what the gate would decide, and move no alias."""
    version = candidate.version
    judged = judge(registry, candidate, registry.find(version.name, "champion"))
    decision = "promoted" if judged.promoted else "rejected"
    reason = (
        f"This is an experiment, so no alias was moved. It would have been {decision}. "
        f"{judged.reason}"
    )
    verdict = replace(judged, promoted=False, reason=reason)
    registry.set_tags(version, {EXPERIMENT_TAG: "true", VERDICT_TAG: verdict.to_json()})
    log.info(reason)
    return verdict


def _as_repeated(version: ModelVersion, verdict: Verdict) -> Verdict:
    """The stored reason, such as that there was no champion, is not true of this run."""
    if verdict != Verdict.from_json(version.tags[VERDICT_TAG]):
        return verdict  # It says what has changed since.
    outcome = "It is still the champion." if verdict.promoted else f"At that time: {verdict.reason}"
    return replace(verdict, reason=f"An earlier run registered version {version.number}. {outcome}")


def _is_retry() -> bool:
    run = current_run()
    return run is not None and run.run_count > 1


def _outcome_tag(version: ModelVersion, verdict: Verdict, no_promote: bool) -> OutcomeTag:
    if verdict.promoted:
        return "promoted"
    if verdict.pending:
        return "pending"
    if version.was_promoted:
        return "former champion"
    return "not promoted" if no_promote else "rejected"


@step
def promote_version(params: PromoteParameters) -> int:
    """Promote, approve or decline a version, and return its number."""
    decision = decide(params, has_prefect=True, run=_submission())
    log.info(decision.summary)
    show_headline(decision.summary)
    page = escape_markdown(decision.summary)
    publish_page("promotion", page, description=page)
    return decision.version


def _submission() -> Submission | None:
    run = current_run()
    if run is None or run.created is None:
        return None
    # A run that was scheduled for later means the aliases of that time.
    start = run.expected_start_time if run.deployment_id else None
    by = None
    if run.deployment_id:  # Only Prefect Cloud knows its users.
        creator = run.created_by
        is_user = creator is not None and creator.type == "USER"
        by = creator.display_value if creator and is_user else f"the Prefect run {run.name}"
    time = max(run.created, start or run.created)
    return Submission(time=time, is_retry=run.run_count > 1, by=by)
