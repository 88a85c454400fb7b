"""`torchrun -m pixkiln.model_zoo._trainer JOB_FOLDER`"""

import os
import sys
import traceback
from pathlib import Path

from .._allocator import keep_freed_memory
from .._errors import PixkilnError
from .._events import emit
from .._job import JobSpec
from .stopping import STOPPED_STATUS, StopRequest

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory")


def main(folder: Path) -> int:
    rank = int(os.environ.get("RANK", 0))
    stop = StopRequest.listen()  # Before torch's slow import, so that no signal is missed.
    emit("rank", rank=rank, pid=os.getpid())
    try:
        if JobSpec.read(folder).checkup:
            from .checkup import check_up

            check_up(folder)
            return 0
        from .loop import Trainer

        keep_freed_memory(all_of_it=True)
        return 0 if not stop.requested and Trainer(folder, stop).run() else STOPPED_STATUS
    except Exception as error:
        explained = isinstance(error, PixkilnError)
        emit(
            "failure",
            rank=rank,
            message=str(error) if explained else f"{type(error).__name__}: {error}",
            traceback="" if explained else traceback.format_exc()[-6000:],
            out_of_memory=isinstance(error, MemoryError)
            or any(words in str(error).lower() for words in _OUT_OF_MEMORY),
        )
        return 1


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stderr.flush()
    os._exit(status)  # An orderly exit can hang in a collective whose peer has died.
