"""From labelled images to a registered version, and perhaps a new champion."""

from prefect.runtime import flow_run

from pixkiln import tasks
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.planning.naming import dataset_subject
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.steps.reporting import TrainResult
from pixkiln.tasks.steps.training import trainer_on_standby

__all__ = ["TrainResult", "train"]


@flat_flow(tasks.TrainParameters, lambda params: params.name or dataset_subject(params.dataset))
def train(params: tasks.TrainParameters) -> TrainResult:
    """Train a classifier, score it on held-out images, register it, and promote it if it wins."""
    request = tasks.check_parameters(params)
    with trainer_on_standby(request):
        return _prepare_and_train(request)


def _prepare_and_train(request: Request) -> TrainResult:
    source = tasks.fetch_dataset(request.dataset)
    data = tasks.prepare_dataset(source, request)
    reason = tasks.check_history(request, data)
    if reason:
        return TrainResult(name=request.name, skipped=True, reason=reason, flow_run_id=flow_run.id)
    request, data = tasks.start_selection(request, data)
    plan = tasks.plan_training(request, data)
    if request.params.dry_run:
        dry_run = tasks.describe_job(request, plan, data)
        return TrainResult(name=request.name, skipped=True, reason="A dry run.", dry_run=dry_run)
    return train_and_promote(request, plan, data)


def train_and_promote(request: Request, plan: TrainingPlan, data: Dataset) -> TrainResult:
    with tasks.claim_job(request, plan, data) as job:
        trained = tasks.train_model(job, request, plan, data)
        if winner := tasks.select_model(job, request, plan, data):
            return train_and_promote(*winner)
        tasks.calibrate_model(job, request, data)
        scores = tasks.score_model(trained.folder, data)
        version = tasks.register_model(request, data, trained, scores)
        verdict = tasks.promote_model(request, data, version, scores)
        return tasks.report_training(request, job, data, trained, scores, version, verdict)
