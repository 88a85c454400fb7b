"""A search's trials, stored by Optuna. This module imports it."""

import time
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState
from sqlalchemy import URL

from pixkiln.model_zoo.card import check_version
from pixkiln.tasks.config.recipes import WHOLE_NUMBERS, Dimension, Range, Space, Value
from pixkiln.tasks.tuning.space import Values, grid
from pixkiln.tasks.tuning.trials import Trial, TrialResult

FORMAT_VERSION = 1
_RANDOM_TRIALS = 4
"""The sampler uses the results after so many. Optuna's own default is for long searches."""
_TRIALS_BEFORE_PRUNING = 2
_SIGNIFICANT_DIGITS = 3
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


class Study:
    """The caller holds the search's lock. It is safe to kill the process at any point."""

    def __init__(self, path: Path, space: Space, defaults: Values, max_trials: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        path.parent.mkdir(parents=True, exist_ok=True)
        url = URL.create("sqlite", database=str(path)).render_as_string()
        self._study = optuna.create_study(
            storage=url,
            study_name="search",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_PRUNING),
            load_if_exists=True,
        )
        check_version("search", self.remember("format_version", FORMAT_VERSION), FORMAT_VERSION)
        self._space = space
        self._defaults = defaults
        self._max_trials = max_trials
        self._grid = grid(space, max_trials)
        self._running: optuna.Trial | None = None

    def remember(self, key: str, value: Any) -> Any:
        """The value that was first given for this key, by any run of the search."""
        if key not in self._study.user_attrs:
            self._study.set_user_attr(key, value)
        return self._study.user_attrs[key]

    def remember_id(self, prefix: str | None) -> str:
        unique = f"{prefix or time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        return str(self.remember("id", unique))

    def results(self) -> list[TrialResult]:
        """The finished trials, in order."""
        stored = (trial.user_attrs.get("result") for trial in self._study.trials)
        return [TrialResult(**result) for result in stored if result]

    def has_next(self) -> bool:
        has_points = self._grid is None or bool(self._untried_points())
        done = len(self.results())
        return done < self._max_trials and (has_points or not done)

    def start_next(self, time_limit_minutes: float | None) -> Trial:
        """An interrupted trial comes first, with the values that it had."""
        self._close_interrupted()
        number = len(self.results()) + 1
        earlier = (trial.user_attrs.get("trial", {}) for trial in self._study.trials)
        trial = next((Trial(**each) for each in earlier if each.get("number") == number), None)

        values = trial.values if trial else self._planned_values(number)
        self._running = self._ask(values, seed=number)
        if trial is None:
            values = self._sampled_values(self._running) if values is None else values
            trial = Trial(number=number, values=values, time_limit_minutes=time_limit_minutes)
        self._running.set_user_attr("trial", asdict(trial))
        return trial

    def is_unpromising(self, epoch: int, score: float) -> bool:
        """Record the running trial's score. Is its best so far under the others' median?"""
        assert self._running
        self._running.report(score, epoch)
        return self._running.should_prune()

    def finish(self, result: TrialResult) -> None:
        assert self._running
        self._running.set_user_attr("result", asdict(result))
        self._tell(self._running.number, result)

    def _tell(self, index: int, result: TrialResult) -> None:
        score = result.score if result.state == "complete" else None
        self._study.tell(index, score, state=_STATES[result.state])

    def _close_interrupted(self) -> None:
        """Optuna cannot take up a running trial again. It fails, and a copy takes its place."""
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            if "result" in trial.user_attrs:
                self._tell(trial.number, TrialResult(**trial.user_attrs["result"]))
            else:
                self._study.tell(trial.number, state=TrialState.FAIL)

    def _planned_values(self, number: int) -> Values | None:
        """None if the sampler chooses them. The first trial sets nothing, and is the default."""
        if number == 1:
            return {}
        return None if self._grid is None else self._untried_points()[0]

    def _untried_points(self) -> list[Values]:
        tried = [self._defaults | result.values for result in self.results()]
        return [point for point in self._grid or () if point not in tried]

    def _ask(self, values: Values | None, seed: int) -> optuna.Trial:
        space = self._space
        if values is not None:
            point = self._defaults | values
            space = {key: each for key, each in space.items() if _contains(each, point[key])}
            if not self._study.get_trials(states=[TrialState.WAITING]):
                self._study.enqueue_trial({key: point[key] for key in space})
        # With one seed for the whole search, a resumed run would draw its first trials again.
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        return self._study.ask({key: _distribution(key, each) for key, each in space.items()})

    def _sampled_values(self, trial: optuna.Trial) -> Values:
        """A number is rounded, so that the command which repeats the trial is easy to read."""
        values = dict(trial.params)
        for key, value in trial.params.items():
            dimension = self._space[key]
            if isinstance(dimension, Range) and isinstance(value, float):
                rounded = float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
                values[key] = min(max(rounded, dimension.low), dimension.high)
        return values


def _contains(dimension: Dimension, value: Value) -> bool:
    if isinstance(dimension, Range):
        return dimension.low <= float(value) <= dimension.high
    return value in dimension


def _distribution(key: str, dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, list):
        return CategoricalDistribution(dimension)
    if key in WHOLE_NUMBERS:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)
