"""The steps that decide whether a version becomes the champion."""

from dataclasses import replace

from pixkiln.tasks.config.parameters import PromoteParameters
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.gate import Verdict
from pixkiln.tasks.evaluation.judging import Candidate, has_other_target, judge, verdict_now
from pixkiln.tasks.evaluation.scores import Scores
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
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import (
    EXPERIMENT_TAG,
    VERDICT_TAG,
    ModelVersion,
)
from pixkiln.tasks.reports.pages import escape_markdown


@step
def promote_model(
    request: Request, data: Dataset, version: ModelVersion, scores: Scores
) -> Verdict:
    """Make the version `champion` if it earns it, and otherwise `challenger`."""
    registry = request.registry
    no_promote = request.params.no_promote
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
            verdict = _judge_and_promote(registry, candidate)
        else:
            verdict = verdict_now(version, champion)
    elif no_promote:
        verdict = _judge_experiment(registry, candidate)
    else:
        verdict = _judge_and_promote(registry, candidate)
    tag_run(_outcome_tag(version, verdict, no_promote), scores.accuracy)
    return verdict


def _judge_and_promote(registry: Registry, candidate: Candidate) -> Verdict:
    version = candidate.version
    tags = {EXPERIMENT_TAG: "false"} if version.is_experiment else {}
    # Scoring can take minutes, so it happens outside the lock. If another run changes the
    # champion meanwhile, the comparison is made again.
    while True:
        champion = registry.find(version.name, "champion")
        verdict = judge(registry, candidate, champion)
        tags[VERDICT_TAG] = verdict.to_json()
        if registry.promote(
            version, champion, to="champion" if verdict.promoted else "challenger", tags=tags
        ):
            break

    log.info(f"{'Promoted' if verdict.promoted else 'Not promoted'}. {verdict.reason}")
    event: EventKind = "promoted" if verdict.promoted else "rejected"
    emit_model_event(event, version.name, version.number, verdict.reason)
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


def _is_retry() -> bool:
    run = current_run()
    return run is not None and run.run_count > 1


def _outcome_tag(version: ModelVersion, verdict: Verdict, no_promote: bool) -> OutcomeTag:
    if verdict.promoted:
        return "promoted"
    if version.was_promoted:
        return "former champion"
    return "not promoted" if no_promote else "rejected"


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
