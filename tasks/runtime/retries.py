"""Repeating a call that has failed for a reason that may pass."""

import math
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def retry(
    call: Callable[[], T],
    when: Callable[[BaseException], bool],
    *,
    attempts: int | None = None,
    seconds: float = math.inf,
    pause: Callable[[int, BaseException], float] = lambda failures, error: 0,
    warn: Callable[[BaseException], object] | None = None,
) -> T:
    """Repeat `call` while `when` accepts its error. At either limit, the last error is raised.

    No attempt starts after `seconds`. `pause` turns the number of failures so far, and the last
    error, into the seconds to wait. `warn` is called once, before the first pause.
    """
    import tenacity  # Commands that call no server start sooner without it.

    def last_error(state: tenacity.RetryCallState) -> BaseException:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        return error

    def warn_once(state: tenacity.RetryCallState) -> None:
        if warn and state.attempt_number == 1:
            warn(last_error(state))

    deadline = tenacity.stop_before_delay(seconds)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(when),
        stop=deadline | tenacity.stop_after_attempt(attempts) if attempts else deadline,
        wait=lambda state: pause(state.attempt_number, last_error(state)),
        before_sleep=warn_once,
        reraise=True,
    )(call)
