"""The records of a search's trials. The study stores their fields by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pixkiln.tasks._tuning.space import Values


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
