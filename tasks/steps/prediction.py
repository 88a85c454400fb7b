"""The steps that label many images."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from prefect.runtime import flow_run

from pixkiln.tasks.config.parameters import PredictParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.evaluation.scorer import scoring_on
from pixkiln.tasks.orchestration.deployments import scheduled_day
from pixkiln.tasks.orchestration.last_prediction import record_prediction
from pixkiln.tasks.orchestration.runs import current_run, emit_model_event, publish_page
from pixkiln.tasks.orchestration.shards import ShardCoordinator
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.prediction.heat_map_files import check_heat_map_folder, write_heat_maps
from pixkiln.tasks.prediction.listing import open_sources
from pixkiln.tasks.prediction.output import DATE_FIELD, Output, TakenOverError, with_date
from pixkiln.tasks.prediction.pending import pending_by_shard, score_chunks
from pixkiln.tasks.prediction.planning import PredictionPlan, plan_prediction
from pixkiln.tasks.prediction.predictor import FilePredictor
from pixkiln.tasks.prediction.publishing import check_any_image_scored, publish_with_repair
from pixkiln.tasks.prediction.rows import PredictResult
from pixkiln.tasks.prediction.scoring import check_target, score_pending
from pixkiln.tasks.prediction.summary import RowStats
from pixkiln.tasks.registry import references
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.reports.predictions import (
    describe_dropped,
    describe_other_versions,
    heat_maps_page,
    predictions_page,
)
from pixkiln.tasks.runtime.home import announced_lock, fingerprint, home
from pixkiln.tasks.storage.base import is_s3


@contextmanager
def claim_output(params: PredictParameters) -> Iterator[Output]:
    """Check the sources and the output, and lock it. The other prediction steps go inside."""
    check_target(params)
    location = params.output or str(home() / "predictions" / f"{flow_run.id}.csv")
    output = Output(with_date(location, scheduled_day()) if DATE_FIELD in location else location)
    open_sources(params.images, may_be_empty=params.append)
    output.check(append=params.append)
    if params.explain:
        check_heat_map_folder(params.explain, params.images)
    names = [f"output-{fingerprint(output.location)[:16]}"]
    if params.append and not is_s3(output.location):  # For runs that have another home.
        names.append(f"{output.sidecar}/.append")
    with ExitStack() as locks:
        for name in names:
            locks.enter_context(announced_lock(name, f"another run is writing {output.location}"))
        yield output


@step
def pin_model(output: Output, params: PredictParameters) -> ResolvedModel:
    """Resolve the model once for this flow run. A retry keeps it, even if the alias has moved."""
    run = flow_run.id or uuid.uuid4().hex
    reference = output.pinned_model(run) or params.model
    model = references.resolve(reference, params.weights)
    output.begin_attempt(run, model.title)
    log.info(f"Using {model.title}.")
    return model


@step
def list_images(output: Output, model: ResolvedModel, params: PredictParameters) -> PredictionPlan:
    """List the sources, and find the images that the output does not have yet."""
    work = plan_prediction(output, model, params, load_settings().limits)
    log.info(f"Listed {work.listed:,} files; {work.waiting:,} of them need scoring.")
    return work


@step
def score_images(work: PredictionPlan, params: PredictParameters) -> None:
    """Score on a Ray target, or else here, with any further shards on the work pool."""
    if not work.waiting:
        return
    with ShardCoordinator(work, params, load_settings().jobs) as shards:
        score_pending(work, shards.chunks_to_score_here())


@step
def score_shard(params: PredictParameters) -> PredictResult:
    """Score what is left of one shard of another run."""
    attempt, _, shard = str(params.shard).partition("/")
    output = Output(str(params.output))
    model = references.resolve(params.model, params.weights)
    # A worker that cannot see the images would write only errors.
    open_sources(params.images, may_be_empty=params.append)
    stats = RowStats("")
    settings = load_settings()
    # The output is taken over once the parent run has finished, or a later run owns it.
    with scoring_on(settings.prediction_target(params.target)), suppress(TakenOverError):
        run = output.require_attempt(attempt).run
        predictor = FilePredictor(model, params.top_k, settings.limits, run)
        chunks = pending_by_shard(output, attempt).get(int(shard), [])
        score_chunks(output, chunks, predictor, stats.add)
    log.info(f"Shard {shard} scored {stats.counts['ok']:,} images.")
    return stats.result(model.version)


@step
def write_predictions(work: PredictionPlan) -> PredictResult:
    """Merge the parts into the output, and report on the new rows."""
    report = publish_with_repair(work)
    result = report.result
    log.info(
        f"Of {result.listed:,} files, {result.scored:,} were scored, {result.reused:,} reused, "
        f"{result.ignored:,} ignored and {result.failed:,} failed. The predictions are in "
        f"{result.output}."
    )
    if result.dropped:
        log.warning(describe_dropped(result))
    if other_versions := describe_other_versions(result):
        log.warning(other_versions)
    for finding in result.drift:
        log.warning(f"Drift. {finding}")
    if result.drift:
        name = work.model.name or result.model_version
        emit_model_event("drifted", name, result.model_version, " ".join(result.drift))
    page = predictions_page(report, work.model.title)
    publish_page("predictions", *page)
    check_any_image_scored(report)
    if work.model.name:
        run = current_run()
        is_routine = work.params.append or bool(run and run.auto_scheduled)
        record_prediction(work.model.name, result, is_routine=is_routine)
    return result


@step
def explain_images(model: ResolvedModel, params: PredictParameters) -> None:
    """Write a heat map over each image into the folder `explain`, unless it is there already."""
    heat_maps = write_heat_maps(model, params.images, str(params.explain), load_settings().limits)
    publish_page("heat-maps", *heat_maps_page(heat_maps))
