"""The steps of a hyperparameter search, from its checks to handing on its winner."""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from prefect.runtime import flow_run

from pixkiln.model_zoo.errors import CancelledError, InputError, PixkilnError
from pixkiln.tasks.config.command_line import model_table
from pixkiln.tasks.config.parameters import TuneParameters
from pixkiln.tasks.config.recipes import Space
from pixkiln.tasks.data.formats.fetch import Source
from pixkiln.tasks.jobs import lineage
from pixkiln.tasks.jobs.attempt_log import EventReader
from pixkiln.tasks.jobs.claiming import discard_from_target, reopen
from pixkiln.tasks.jobs.housekeeping import discard_weights
from pixkiln.tasks.jobs.jobs import Job, read_job
from pixkiln.tasks.jobs.results import read_result
from pixkiln.tasks.jobs.usage import job_usage
from pixkiln.tasks.orchestration.runs import publish_page, run_url
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning.history import has_champion
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.planning.time_limit import closing_seconds
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from pixkiln.tasks.registry.version import FLOW_RUN_TAG
from pixkiln.tasks.reports.pages import escape_markdown
from pixkiln.tasks.reports.search import describe_trial, describe_values, search_page
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.steps.data import check_parameters, prepare_dataset
from pixkiln.tasks.steps.reporting import TrainResult
from pixkiln.tasks.steps.training import claim_job, train_and_watch
from pixkiln.tasks.tuning.search import Search, Training, locked_study_file
from pixkiln.tasks.tuning.space import default_values, describe_space, is_frozen_probe, search_space
from pixkiln.tasks.tuning.trials import Trial, TrialResult, TrialWatcher, best_of


def check_search(params: TuneParameters) -> Request:
    """The default trial's request. Its digest is the search's, for `skip_unchanged`."""
    request = check_parameters(params.for_training())
    request.settings.search_space(params.recipe)
    digest = fingerprint(request.settings_digest, request.settings.tune, params.trials)
    if params.augment == "standard":  # For train that is the default, but here it is not tuned.
        digest = fingerprint(digest, params.augment)
    return replace(request, settings_digest=digest)


def plan_search(default: Training) -> Space:
    request, plan, data = default
    if not data.counts["val"] and not is_frozen_probe(plan.recipe):
        raise InputError(
            f"{data.title} has no validation images to compare trials on. Add images or groups, "
            "or give train, val and test folders."
        )
    inherited = lineage.inherited_images(plan.start, is_probe=plan.recipe.probe)
    if not is_frozen_probe(plan.recipe) and lineage.spent_validation(inherited, data).all():
        raise InputError(
            f"The starting model was trained on all validation images of {data.title}, so none is "
            "left to compare trials on. Add new images, or unset weights and warm_start."
        )
    space = search_space(request.params, plan, request.settings)
    log.info(f"The search space: {describe_space(space)}.")
    return space


@contextmanager
def claim_search(
    params: TuneParameters, source: Source, default: Training, space: Space
) -> Iterator[Search]:
    """Lock the search, new or resumed. Its trials, and registering its winner, go inside."""
    from pixkiln.tasks.tuning.study import Study  # Imports Optuna.

    request, plan, data = default
    run = flow_run.id or uuid.uuid4().hex
    defaults = default_values(request.params, plan, space)
    with locked_study_file(default, space, params.job_id, run if params.fresh else None) as path:
        study = Study(path, space, defaults, params.trials)
        search_id = study.remember_id(params.job_id)
        if study.results():
            log.info(f"Search {search_id} has {len(study.results())} finished trial(s) already.")
        closing = 0.0
        if params.time_limit_minutes:
            closing = closing_seconds(plan.card, data.counts, has_champion=has_champion(request))
        search = Search(
            search_id=search_id,
            study=study,
            space=space,
            default=default,
            prepare=lambda trial_request: prepare_dataset.fn(source, trial_request),
            time_limit_minutes=params.time_limit_minutes,
            closing_seconds=closing,
            mlflow_run_id=_open_mlflow_run(search_id, default, space),
        )
        status = "KILLED"
        try:
            yield search
            status = "FINISHED"
        except Exception as error:
            status = "KILLED" if isinstance(error, CancelledError) else "FAILED"
            raise
        finally:
            with suppress(PixkilnError):
                Runs().close(search.mlflow_run_id, status)
                Registry().refresh_snapshot()


def _open_mlflow_run(search_id: str, default: Training, space: Space) -> str:
    request, plan, data = default
    parameters = {"dataset": data.title, "recipe": plan.recipe.name, "metric": plan.recipe.metric}
    return request.runs.open(
        model=request.name,
        job_key=f"search-{search_id}",
        title=flow_run.name or search_id,
        parameters={**parameters, "space": describe_space(space)},
        tags={FLOW_RUN_TAG: run_url()},
        artifact_root=request.settings.artifact_root,
    )


@dataclass(frozen=True, kw_only=True)
class TuneResult(TrainResult):
    """The winner's result, as train gives it, and the trials. `cost_usd` is that of all of them."""

    trials: tuple[TrialResult, ...] = ()
    best_trial: int | None = None
    best_values: dict[str, Any] | None = None
    models_toml: str | None = None
    """The lines for models.toml with which a schedule trains as the winner did."""


@step
def run_trial(search: Search) -> None:
    """Train the next trial, or resume it, and record its validation score."""
    trial = search.study.start_next(search.time_limit_minutes)
    log.info(f"Trial {trial.number}: {describe_values(trial.values)}.")
    is_default = trial.number == 1
    metric = search.default.plan.recipe.metric
    deadline = math.inf if is_default else search.deadline
    watcher = TrialWatcher(metric, search.study.is_unpromising, deadline)
    started_at = time.monotonic()
    outcome: dict[str, Any]
    try:
        outcome = {"state": "complete", "score": _train(search, trial, watcher)}
    except CancelledError:
        if not watcher.stop_reason:
            raise
        outcome = {"state": "pruned", "score": watcher.best_score, "note": watcher.stop_reason}
    except PixkilnError as error:
        if is_default:  # The next run of the search resumes it.
            raise
        outcome = {"state": "failed", "score": None, "note": str(error).partition("\n")[0]}

    job = read_job(search.job_id(trial))
    result = TrialResult(
        **asdict(trial),
        **outcome,
        seconds=_seconds(job, time.monotonic() - started_at),
        cost_usd=job_usage(job).cost_usd if job else None,
        job_id=search.job_id(trial),
    )
    if job and result.state != "complete":
        discard_from_target(job)
    search.study.finish(result)
    report = log.warning if result.state == "failed" else log.info
    report(describe_trial(result, metric))
    _discard_losers(search)


def _train(search: Search, trial: Trial, watcher: TrialWatcher) -> float:
    request, plan, data = search.training(trial)
    with claim_job(request, plan, data) as job:
        if job.record.state == "done":  # The last run was killed before it recorded the score.
            for attempt in range(1, job.record.attempts + 1):
                for event in EventReader(job.log(attempt)).read():
                    watcher.on_event(event)
        train_and_watch(job, request, plan, data, watcher)
    result = read_result(job.folder)
    # A probe that was not beaten by fine-tuning has out-of-fold scores, which other trials lack.
    if not result.kept_epoch and watcher.probe_score is not None:
        return watcher.probe_score
    score = (result.validation or {}).get(plan.recipe.metric, math.nan)
    if not 0 <= score <= 1:
        raise PixkilnError("No image could be held out to score the trial. Add images or groups.")
    return score


def _seconds(job: Job | None, in_this_run: float) -> float:
    """A resumed trial took longer than its last part, and the next one will too."""
    if job is None or job.record.state != "done":
        return in_this_run
    return max(in_this_run, read_result(job.folder).train_seconds)


def _discard_losers(search: Search) -> None:
    """A trial that has lost can never win, so the disk holds at most two trials' weights."""
    results = search.study.results()
    for result in results:
        job = read_job(result.job_id)
        if job and result != best_of(results):
            discard_weights(job)


@step
def choose_winner(search: Search) -> Training:
    """Publish the trials. Returns what train has to do for the best of them."""
    results = search.study.results()
    winner = best_of(results)
    metric = search.default.plan.recipe.metric
    summary = f"Trial {winner.number} of {len(results)} won: {describe_values(winner.values)}."
    log.info(" ".join(filter(None, (search.end_reason, summary))))
    points = [
        (f"val_{metric}", result.score, result.number, time.time())
        for result in results
        if result.state == "complete" and result.score is not None
    ]
    search.default.request.runs.log_points(search.mlflow_run_id, points)

    training = _winners_training(search, winner)
    table = model_table(training.request.name, training.request.params)
    publish_page("trials", *search_page(search, table), description=escape_markdown(summary))
    return training


def _winners_training(search: Search, winner: TrialResult) -> Training:
    if search.winner_trains_again:
        training = search.training_on_all_images(winner)
        has_begun = read_job(str(training.request.params.job_id)) is not None
        if has_begun or not search.why_no_room(jobs=1):
            log.info(
                "The winner is trained once more, because its recipe also trains on the "
                "validation images."
            )
            return training
    reopen(winner.job_id)
    return search.training(winner)


def search_result(search: Search, training: Training, trained: TrainResult) -> TuneResult:
    results = search.study.results()
    winner = best_of(results)
    fields: dict[str, Any] = vars(trained) | {"cost_usd": search.cost_usd()}
    return TuneResult(
        **fields,
        trials=tuple(results),
        best_trial=winner.number,
        best_values=winner.values,
        models_toml=model_table(trained.name, training.request.params),
    )
