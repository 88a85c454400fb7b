"""Fitting the number of steps to a time limit, so that the schedule ends when the time does."""

_MIN_TIMED_SECONDS = 3.0
_TOLERANCE = 0.02
"""The plan changes when its end has moved by more than this fraction of the limit."""


class StepPlanner:
    """Every rank has one and gives it the same numbers, so all ranks make the same plan."""

    def __init__(self, limit_seconds: float, max_steps: int, closing_steps: float) -> None:
        """`closing_steps` is what the last validation costs, counted in training steps."""
        self._limit_seconds = limit_seconds
        self._max_steps = max_steps
        self._closing_steps = closing_steps
        self._timed_from: tuple[int, float] | None = None

    def revise(self, step: int, seconds: float, planned_steps: int | None) -> int | None:
        """The new number of steps, or None if the plan stands or it is too early to make one.

        `step` steps are done, `seconds` after the job began.
        """
        if self._timed_from is None:  # The first step is slow, so timing starts after it.
            self._timed_from = (step, seconds)
            return None
        first_step, first_seconds = self._timed_from
        timed_seconds = seconds - first_seconds
        if timed_seconds < min(_MIN_TIMED_SECONDS, self._limit_seconds / 10):
            return None

        step_seconds = max(timed_seconds, 1e-6) / (step - first_step)
        steps_that_fit = (self._limit_seconds - seconds) / step_seconds - self._closing_steps
        steps = min(self._max_steps, step + max(1, int(steps_that_fit)))
        if planned_steps is None:
            return steps
        shift_seconds = abs(steps - planned_steps) * step_seconds
        has_moved = shift_seconds > max(_TOLERANCE * self._limit_seconds, 1.5 * step_seconds)
        return steps if has_moved else None
