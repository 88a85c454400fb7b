"""A hyperparameter search, whose winner is registered as train would do it."""

from prefect.runtime import flow_run

from pixkiln import tasks
from pixkiln.flows.training import train_and_promote
from pixkiln.tasks.config.parameters import TuneParameters
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.planning.naming import dataset_subject
from pixkiln.tasks.steps.searching import (
    TuneResult,
    check_search,
    choose_winner,
    claim_search,
    plan_search,
    run_trial,
    search_result,
)
from pixkiln.tasks.tuning.search import Training

__all__ = ["TuneResult", "tune"]


@flat_flow(TuneParameters, lambda params: params.name or dataset_subject(params.dataset))
def tune(params: TuneParameters) -> TuneResult:
    """Search for better hyperparameters, register the best model, and promote it if it wins."""
    request = check_search(params)
    source = tasks.fetch_dataset(request.dataset)
    data = tasks.prepare_dataset(source, request)
    reason = tasks.check_history(request, data)
    if reason:
        return TuneResult(name=request.name, skipped=True, reason=reason, flow_run_id=flow_run.id)
    default = Training(request, tasks.plan_training(request, data), data)
    space = plan_search(default)
    if params.dry_run:
        dry_run = tasks.describe_job(*default)
        return TuneResult(name=request.name, skipped=True, reason="A dry run.", dry_run=dry_run)
    with claim_search(params, source, default, space) as search:
        while search.has_next_trial():
            run_trial(search)
        winner = choose_winner(search)
        return search_result(search, winner, train_and_promote(*winner))
