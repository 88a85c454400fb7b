"""The steps that run a search's trials, and hand its winner on."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any

from pixkiln.model_zoo._errors import CancelledError, PixkilnError
from pixkiln.tasks._launch.claiming import discard_from_target
from pixkiln.tasks._launch.event_reader import EventReader
from pixkiln.tasks._launch.housekeeping import discard_weights
from pixkiln.tasks._launch.jobs import Job, read_job
from pixkiln.tasks._launch.results import read_result
from pixkiln.tasks._launch.usage import job_usage
from pixkiln.tasks._prefect.artifacts import publish_page
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._reporting import TrainResult
from pixkiln.tasks._reports.pages import escape_markdown
from pixkiln.tasks._reports.search import describe_trial, describe_values, search_page
from pixkiln.tasks._training import claim_job, train_and_watch
from pixkiln.tasks._tuning.search import Search, Training
from pixkiln.tasks._tuning.trials import Trial, TrialResult, best_of
from pixkiln.tasks._tuning.watcher import TrialWatcher


@dataclass(frozen=True, kw_only=True)
class TuneResult(TrainResult):
    """The winner's result, as train gives it, and the trials. `cost_usd` is that of all of them."""

    trials: tuple[TrialResult, ...] = ()
    best_trial: int | None = None
    best_values: dict[str, Any] | None = None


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
    from pixkiln.tasks._tracking import runs  # Imports mlflow.

    results = search.study.results()
    winner = best_of(results)
    metric = search.default.plan.recipe.metric
    summary = f"Trial {winner.number} of {len(results)} won: {describe_values(winner.values)}."
    log.info(" ".join(filter(None, (search.end_reason, summary))))
    publish_page("trials", *search_page(search), description=escape_markdown(summary))
    points = [
        (f"val_{metric}", result.score, result.number, time.time())
        for result in results
        if result.state == "complete" and result.score is not None
    ]
    timeout_seconds = search.default.request.settings.jobs.outage_seconds
    runs.log_points(search.mlflow_run_id, points, timeout_seconds)

    if search.winner_trains_again:
        training = search.training_on_all_images(winner)
        has_begun = read_job(str(training.request.params.job_id)) is not None
        if has_begun or not search.why_no_room(jobs=1):
            log.info(
                "The winner is trained once more, because its recipe also trains on the "
                "validation images."
            )
            return training
    _reopen(winner.job_id)
    return search.training(winner)


def _reopen(job_id: str) -> None:
    """The job is then like one that was stopped after training, before it was calibrated."""
    job = read_job(job_id)
    if job is None:
        raise PixkilnError(
            f"The winner's job {job_id} has been deleted. To start the search over, set fresh."
        )
    job.record.state = "stopped"
    job.save()


def search_result(search: Search, trained: TrainResult) -> TuneResult:
    results = search.study.results()
    winner = best_of(results)
    fields: dict[str, Any] = vars(trained) | {"cost_usd": search.cost_usd()}
    return TuneResult(
        **fields, trials=tuple(results), best_trial=winner.number, best_values=winner.values
    )
