"""The outcome of one check."""

from collections.abc import Callable
from dataclasses import dataclass

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._system.failures import expected_failures

MIN_DISK_GB = 2


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found and, on a failure, what to do."""


def make_check(name: str, finding: str, *, ok: bool, advice: str) -> Check:
    """The advice is shown only if the check has failed."""
    return Check(name, ok, finding if ok else f"{finding}. {advice}")


def run_check(name: str, probe: Callable[[], str]) -> Check:
    """`probe` returns what it found, or raises PixkilnError if the check fails."""
    try:
        with expected_failures():
            return Check(name, True, probe())
    except PixkilnError as error:
        return Check(name, False, str(error))


def failed_job_check(name: str, error: PixkilnError) -> Check:
    """The error names the job's log. That part is left out, because the log has been removed."""
    message, _, _ = str(error).partition("The full log is")
    return Check(name, False, message.rstrip())
