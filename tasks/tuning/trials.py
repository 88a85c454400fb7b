"""The records of a search's trials, and following a running one to stop it early.

The study stores the records' fields by name.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pixkiln.model_zoo.events import Event
from pixkiln.tasks.tuning.space import Values

_WARMUP_SHARE = 1 / 3
"""A high learning rate looks bad at first, so no trial is pruned in this share of its steps."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    number: int
    """Counted from 1."""
    values: Values
    """Empty for the first trial, which is the default."""
    time_limit_minutes: float | None
    """The search's limit when the trial began. Its job can be resumed only with the same one."""


@dataclass(frozen=True, kw_only=True)
class TrialResult(Trial):
    state: Literal["complete", "pruned", "failed"]
    score: float | None
    """On validation images. For a pruned trial, its best so far."""
    seconds: float
    cost_usd: float | None
    job_id: str
    note: str = ""
    """Why it was pruned, or failed."""


def best_of(results: Sequence[TrialResult]) -> TrialResult:
    """A tie goes to the earlier trial, and so to the default."""
    complete = [result for result in results if result.state == "complete"]
    return max(complete, key=lambda result: result.score or 0.0)


class TrialWatcher:
    """`deadline` is by `time.monotonic`."""

    def __init__(
        self, metric: str, is_unpromising: Callable[[int, float], bool], deadline: float = math.inf
    ) -> None:
        self._metric = metric
        self._is_unpromising = is_unpromising
        self._deadline = deadline
        self._steps_per_epoch = 1
        self._total_steps = 1
        self._scores: dict[int, float] = {}
        self._is_done = False
        self.probe_score: float | None = None
        """Of a job that fine-tunes from a probe: the probe's score on the validation images."""
        self.stop_reason = ""

    @property
    def best_score(self) -> float | None:
        return max(self._scores.values(), default=None)

    def on_event(self, event: Event) -> None:
        if event["kind"] == "start":
            self._steps_per_epoch = event["steps_per_epoch"]
        if event["kind"] in ("start", "plan"):
            self._total_steps = event["steps"]
        self._is_done |= event["kind"] == "done"
        values = event.get("values", {})
        self.probe_score = values.get(f"probe_val_{self._metric}", self.probe_score)
        score = values.get(f"val_{self._metric}")
        if score is not None and math.isfinite(score):
            self._on_score(event["step"], score)

    def should_stop(self) -> bool:
        if not self.stop_reason and not self._is_done and time.monotonic() > self._deadline:
            self.stop_reason = "The time limit was reached."
        return bool(self.stop_reason)

    def _on_score(self, step: int, score: float) -> None:
        epoch = math.ceil(step / self._steps_per_epoch)
        if epoch in self._scores:  # A resumed job repeats the steps since its checkpoint.
            return
        self._scores[epoch] = score
        is_unpromising = self._is_unpromising(epoch, score)
        may_prune = _WARMUP_SHARE <= step / self._total_steps < 1
        if is_unpromising and may_prune and not self.stop_reason:
            self.stop_reason = f"It was below the median of the earlier trials at epoch {epoch}."
