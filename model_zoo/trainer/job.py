"""Running a job on one rank, whichever its recipe."""

from pathlib import Path

from ..atomic import describe_full_disk, full_disk_error
from ..errors import PixkilnError
from ..stopping import StopRequest
from .loop import Trainer
from .probe_job import run_probe_job
from .session import Session


def run_job(folder: Path, stop: StopRequest) -> bool:
    """Return True if the job finished, and False if it stopped early on request."""
    try:
        session = Session(folder, stop)
        if session.job.recipe.probe:
            return run_probe_job(session)
        return Trainer(session).run()
    except Exception as error:
        full_disk = full_disk_error(error)
        if not full_disk:
            raise
        finding = describe_full_disk(Path(full_disk.filename or folder), full_disk.errno)
        raise PixkilnError(
            f"{finding} Free some space there, and run it again: the job resumes from its last "
            "checkpoint."
        ) from None
