"""Running a job on one rank, whichever its recipe."""

from pathlib import Path

from .._stopping import StopRequest
from .loop import Trainer
from .probe.job import run_probe_job
from .session import Session


def run_job(folder: Path, stop: StopRequest) -> bool:
    """Return True if the job finished, and False if it stopped early on request."""
    session = Session(folder, stop)
    if session.job.recipe.probe:
        return run_probe_job(session)
    return Trainer(session).run()
