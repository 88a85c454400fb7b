"""One search: where it is stored, which trial comes next, what it trains, and for how long."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.tasks.config.deepspeed import read_deepspeed_config
from pixkiln.tasks.config.recipes import Range, Space
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.jobs.jobs import all_jobs
from pixkiln.tasks.jobs.staging import job_settings
from pixkiln.tasks.jobs.usage import job_usage
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.plan import make_plan
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.runtime.home import announced_lock, fingerprint, home
from pixkiln.tasks.tuning.space import is_frozen_probe
from pixkiln.tasks.tuning.trials import Trial, TrialResult

if TYPE_CHECKING:
    from pixkiln.tasks.tuning.study import Study


_MAX_FAILURES_IN_A_ROW = 3
"""The cause is then more likely the target than the trials' values."""
_MIN_BUDGET = 0.01


class Training(NamedTuple):
    """What the steps of a train run take."""

    request: Request
    plan: TrainingPlan
    data: Dataset


class Search:
    """`default` is what train would do. `prepare` decodes the images for another request."""

    def __init__(
        self,
        *,
        search_id: str,
        study: "Study",
        space: Space,
        default: Training,
        prepare: Callable[[Request], Dataset],
        time_limit_minutes: float | None,
        closing_seconds: float,
        mlflow_run_id: str,
    ) -> None:
        self.id = search_id
        self.study = study
        self.space = space
        self.default = default
        self.time_limit_minutes = time_limit_minutes
        self.mlflow_run_id = mlflow_run_id
        self.deadline = default.request.start_time + 60 * (time_limit_minutes or math.inf)
        self.deadline -= closing_seconds
        """When trials must have ended, by `time.monotonic`."""
        self.end_reason = ""
        """Why the search ended before it had all of its trials."""
        self._prepare = prepare
        self._earlier_trials = len(study.results())

    @property
    def winner_trains_again(self) -> bool:
        """Whether train also learns from the validation images, which a trial must hold out."""
        return self.default.plan.recipe.keep == "last"

    def has_next_trial(self) -> bool:
        if not self.study.has_next():
            return False
        recent = self.study.results()[self._earlier_trials :][-_MAX_FAILURES_IN_A_ROW:]
        if sum(result.state == "failed" for result in recent) == _MAX_FAILURES_IN_A_ROW:
            self.end_reason = f"{_MAX_FAILURES_IN_A_ROW} trials in a row failed."
        else:
            self.end_reason = self.why_no_room(jobs=2 if self.winner_trains_again else 1)
        return not self.end_reason

    def why_no_room(self, jobs: int) -> str:
        """Empty if the limits allow so many more jobs, each like the longest trial so far."""
        complete = [result for result in self.study.results() if result.state == "complete"]
        if not complete:  # The default always runs, or there would be no model.
            return ""
        if time.monotonic() + jobs * max(result.seconds for result in complete) > self.deadline:
            return "The time limit leaves no room for another trial."
        cost = max(result.cost_usd or 0 for result in complete)
        if self._budget_left() < max(jobs * cost, _MIN_BUDGET):
            return "The remaining budget is too low for another trial."
        return ""

    def cost_usd(self, *, without_job: str = "") -> float | None:
        """What the search's jobs have cost, in this run and in earlier ones."""
        jobs = [job for job in all_jobs() if job.id.startswith(f"{self.id}-")]
        costs = [job_usage(job).cost_usd for job in jobs if job.id != without_job]
        known = [cost for cost in costs if cost is not None]
        return sum(known) if known else None

    def job_id(self, trial: Trial) -> str:
        return f"{self.id}-trial-{trial.number}"

    def training(self, trial: Trial) -> Training:
        """A trial holds the validation images out, whatever its recipe."""
        request, plan, data = self._training(trial, self.job_id(trial))
        if plan.recipe.keep == "last":
            # Early stopping that never stops makes train do the same, so its command repeats this.
            patience = math.ceil(plan.recipe.epochs) + 1
            params = request.params.model_copy(update={"patience": patience})
            request = replace(request, params=params)
            plan = replace(plan, recipe=replace(plan.recipe, keep="best", patience=patience))
        return Training(request, replace(plan, time_limit_minutes=trial.time_limit_minutes), data)

    def training_on_all_images(self, winner: TrialResult) -> Training:
        return self._training(winner, f"{self.id}-final-{winner.number}")

    def _training(self, trial: Trial, job_id: str) -> Training:
        request, default_plan, data = self.default
        params = request.params.model_copy(update={**trial.values, "job_id": job_id})
        start_card = read_card(request.start) if request.start else None
        recipes = RecipeChooser(
            read_deepspeed_config(params).params.model_spec(), request.settings, start_card
        )
        request = replace(request, params=params, recipes=recipes, search_run_id=self.mlflow_run_id)
        # A job's own earlier rentals count against its budget anyway.
        request = request.with_budget(self._budget_left(without_job=job_id))
        if not trial.values:
            return Training(request, default_plan, data)

        if _image_size(recipes, data) != data.preprocessing.size:
            data = self._prepare(request)
        if data.source_digest != self.default.data.source_digest:
            raise PixkilnError(f"{data.title} has changed since the search began.")
        plan = make_plan(recipes, data, request.start, gpu=default_plan.gpu)
        plan = replace(plan, remote_target=default_plan.remote_target)
        if is_frozen_probe(plan.recipe) != is_frozen_probe(default_plan.recipe):
            raise InputError(
                f"{plan.recipe.network} would use another kind of recipe than the first trial, so "
                "their scores cannot be compared. Set recipe, so that all trials use the same one."
            )
        return Training(request, plan, data)

    def _budget_left(self, *, without_job: str = "") -> float:
        return self.default.request.budget - (self.cost_usd(without_job=without_job) or 0)


def _image_size(recipes: RecipeChooser, data: Dataset) -> int:
    return recipes.preprocessing(data.side, sum(data.counts.values())).size


@contextmanager
def locked_study_file(
    default: Training, space: Space, search_id: str | None, fresh_run: str | None
) -> Iterator[Path]:
    """The same data, settings and space lead to the same file, whatever the run's limits.

    `fresh_run` is the flow run, if it asks to start over. Its retry does not start over again.
    """
    settings = job_settings(default.request.name, default.plan, default.data)
    dimensions = {
        key: vars(each) if isinstance(each, Range) else each for key, each in space.items()
    }
    key = fingerprint(settings, dimensions, search_id)[:32]
    with announced_lock(f"search-{key}", "another run is working on the same search"):
        folder = home() / "searches" / key
        marker = folder / f"fresh-{fresh_run}"
        if fresh_run and not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            marker.touch()
        yield folder / "study.db"
