"""What all phases of one attempt share on a rank: the job, the process group and the clock."""

import time
from pathlib import Path
from typing import Any

from .._job import CHECKPOINT_FOLDER, JobSpec
from .._stopping import StopRequest
from .checkpoint import Checkpointer
from .objective import load_objective
from .ranks import Ranks

_MIN_IMAGES_PER_GPU = 8


class Session:
    def __init__(self, folder: Path, stop: StopRequest) -> None:
        self.folder = folder
        self.stop = stop
        self.job = JobSpec.read(folder)
        self.ranks = Ranks(self.job.use_gpu, needs_group=self.job.strategy != "ddp")
        self.objective = load_objective(folder, self.job, self.ranks.device)
        self.checkpointer = Checkpointer(folder / CHECKPOINT_FOLDER, self.job.identity)
        self.earlier_seconds = 0.0
        """The time of earlier attempts, up to the checkpoint that this one resumes from."""
        self._start_time = time.monotonic()

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Only the first rank reads the checkpoint, so the nodes need no shared disk."""
        return self.checkpointer.load() if self.ranks.is_first else None

    def seconds(self) -> float:
        """The time of this attempt and of all earlier ones."""
        return self.earlier_seconds + time.monotonic() - self._start_time

    def note(self, message: str) -> None:
        """Add a line to the run's log."""
        self.ranks.emit_from_first("note", message=message)

    def note_if_gpus_idle(self, batch_size: int) -> None:
        per_rank = batch_size // self.ranks.world_size
        if self.job.use_gpu and self.ranks.world_size > 1 and per_rank < _MIN_IMAGES_PER_GPU:
            self.note(
                f"Each GPU gets only {per_rank} images a step, and will mostly wait. "
                "Raise batch_size, or use fewer GPUs."
            )
