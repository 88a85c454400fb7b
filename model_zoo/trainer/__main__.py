"""The entry point of each rank: `torchrun -m pixkiln.model_zoo.trainer JOB_FOLDER`."""

import os
import sys
import traceback
from pathlib import Path

from ..cpu import keep_freed_memory
from ..errors import PixkilnError
from ..events import emit
from ..job import JobSpec
from ..stopping import STOPPED_STATUS, StopRequest

_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "cannot allocate memory")
_MAX_TRACEBACK_CHARACTERS = 6000


def main(folder: Path) -> int:
    """Run the job in `folder`, and return the exit status."""
    rank = int(os.environ.get("RANK", 0))
    stop = StopRequest.listen()  # Before the slow import of torch, so that no signal is missed.
    emit("rank", rank=rank, pid=os.getpid())
    try:
        return _run_job(folder, stop)
    except Exception as error:
        _emit_failure(rank, error)
        return 1


def _run_job(folder: Path, stop: StopRequest) -> int:
    if JobSpec.read(folder).checkup:
        from .checkup import run_checkup  # Imports torch.

        run_checkup(folder)
        return 0

    from .job import run_job  # Imports torch.

    keep_freed_memory(unlimited=True)
    if stop.requested:
        return STOPPED_STATUS
    finished = run_job(folder, stop)
    return 0 if finished else STOPPED_STATUS


def _emit_failure(rank: int, error: Exception) -> None:
    """Report the exception that is being handled. A PixkilnError needs no traceback."""
    if isinstance(error, PixkilnError):
        message = str(error)
        trace = ""
    else:
        message = f"{type(error).__name__}: {error}"
        trace = traceback.format_exc()[-_MAX_TRACEBACK_CHARACTERS:]
    out_of_memory = _is_out_of_memory(error)
    emit("failure", rank=rank, message=message, traceback=trace, out_of_memory=out_of_memory)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError):
        return True
    message = str(error).lower()
    return any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stderr.flush()
    os._exit(status)  # A normal exit can hang in a collective operation whose peer has died.
