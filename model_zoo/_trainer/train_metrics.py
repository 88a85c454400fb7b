"""Training loss, accuracy and speed, averaged over the steps since the last logged point."""

import math
import time

import torch
from torch import Tensor

from .._errors import PixkilnError
from .._job import JobSpec
from .batches import Batches
from .device_stats import GpuUtilization, peak_memory_mb
from .progress import Progress, empty_window
from .ranks import Ranks


class DivergedError(PixkilnError):
    """The loss is not finite. All ranks raise this together."""


def log_interval(job: JobSpec, total_steps: int) -> int:
    """The number of steps between logged points."""
    if job.log_every:
        return job.log_every
    min_steps = 10 if job.use_gpu else 1  # Logging a point waits for the GPU.
    return max(min_steps, min(50, total_steps // 100))


class TrainMetrics:
    """Each step's totals are summed on the device, so that a step never waits for the device.

    `synchronize` moves the sums into `progress.window`, which checkpoints store.
    """

    def __init__(self, progress: Progress, batches: Batches, batch_size: int, ranks: Ranks) -> None:
        self._progress = progress
        self._batches = batches
        self._batch_size = batch_size
        self._ranks = ranks
        self._gpu_utilization: GpuUtilization | None = None
        if ranks.device.type == "cuda" and ranks.is_first:
            uuid = torch.cuda.get_device_properties(ranks.device).uuid
            self._gpu_utilization = GpuUtilization(f"GPU-{uuid}")
        # In double precision, so that a logged loss does not depend on when this is read.
        self._device_totals = torch.zeros(2, dtype=torch.float64, device=ranks.device)
        self._synced_step = progress.step
        self._synced_time = time.monotonic()
        self._synced_wait_seconds = 0.0

    def add(self, totals: Tensor) -> None:
        """Add this rank's summed loss and correct predictions of one step."""
        self._device_totals += totals

    def synchronize(self) -> None:
        """Wait for the device and the other ranks. A loss that is not finite ends the job."""
        progress = self._progress
        loss, correct = self._ranks.sum(self._device_totals).tolist()
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss is {loss} by step {progress.step}. Lower lr, or set precision to fp32."
            )
        steps = progress.step - self._synced_step
        seconds = time.monotonic() - self._synced_time
        total_wait_seconds = self._batches.wait_seconds()
        wait_seconds = total_wait_seconds - self._synced_wait_seconds
        additions = (loss, correct, steps, seconds, wait_seconds)
        progress.window = [old + new for old, new in zip(progress.window, additions, strict=True)]

        self._device_totals.zero_()
        self._synced_step = progress.step
        self._synced_wait_seconds = total_wait_seconds
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last `synchronize` out of the training speed."""
        self._synced_time = time.monotonic()

    def log(self, learning_rate: float) -> None:
        """Emit one point, and start a new window. All ranks must call this together."""
        self.synchronize()
        loss, correct, steps, seconds, wait_seconds = self._progress.window
        images = steps * self._batch_size
        values = {
            "train_loss": loss / images,
            "train_accuracy": correct / images,
            "lr": learning_rate,
            "images_per_second": images / seconds,
            "device_memory_mb": peak_memory_mb(self._ranks.device),
            "data_wait": min(1, wait_seconds / seconds),
        }
        if self._gpu_utilization is not None:
            values.update(self._gpu_utilization.read())
        self._ranks.emit_from_first("metrics", step=self._progress.step, values=values)
        self._progress.window = empty_window()
