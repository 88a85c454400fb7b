"""From labelled images to a registered version, and perhaps a new champion."""

from contextlib import suppress

from prefect.runtime import flow_run

from pixkiln import tasks
from pixkiln.flows._flat import flat_flow
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.sources import default_name
from pixkiln.tasks._outcome import TrainResult

__all__ = ["TrainResult", "train"]


def _subject(given: tasks.TrainParameters) -> str:
    with suppress(InputError):  # The first step says what is wrong with it.
        return given.name or default_name(given.dataset)
    return ""


@flat_flow(tasks.TrainParameters, _subject)
def train(given: tasks.TrainParameters) -> TrainResult:
    """Train a classifier, score it on held-out images, register it, and promote it if it wins."""
    request = tasks.check_parameters(given)
    source = tasks.fetch_dataset(given.dataset)
    data = tasks.prepare_dataset(source, request)
    if reason := tasks.check_history(request, data):
        return TrainResult(name=request.name, skipped=True, reason=reason, flow_run_id=flow_run.id)
    plan = tasks.plan_training(request, data)
    if given.dry_run:
        shown = tasks.describe_job(request, plan, data)
        return TrainResult(name=request.name, skipped=True, reason="A dry run.", dry_run=shown)
    with tasks.claim_job(request, plan, data) as job:
        trained = tasks.train_model(job, request, plan, data)
        scores = tasks.score_model(trained.folder, data)
        version = tasks.register_model(request, data, trained, scores)
        verdict = tasks.promote_model(request, data, version, scores)
        return tasks.report_training(request, job, data, trained, scores, version, verdict)
