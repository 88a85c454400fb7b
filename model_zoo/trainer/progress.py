"""How far a run has come: its best epoch, its time limit, its metrics and its heartbeat.

The heartbeat tells the flow that training advances. Its event kind is "pulse".
"""

import math
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..errors import PixkilnError
from ..job import JobSpec
from ..recipes import Recipe
from .batches import Batches
from .ranks import Ranks

_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_STEPS = 200
_OVERDUE_INTERVALS = 5

_MIN_TIMED_SECONDS = 3.0
_TOLERANCE = 0.02
"""The plan changes when its end has moved by more than this fraction of the limit."""


def empty_window() -> list[float]:
    return [0.0] * 5


@dataclass(kw_only=True)
class Progress:
    """Checkpoints store these fields by name, so the names cannot change."""

    step: int = 0
    """The number of optimizer steps that are done."""
    validated_step: int = 0
    """The step of the last validation."""
    seconds: float = 0.0
    """The training time of earlier attempts."""
    window: list[float] = field(default_factory=empty_window)
    """Sums since the last logged point: loss, correct predictions, steps, seconds, data wait."""
    best: dict[str, float] | None = None
    """The best validation scores."""
    best_step: int = 0
    best_weights: dict[str, Tensor] | None = None
    epochs_without_gain: int = 0
    """For early stopping."""
    planned_steps: int | None = None
    """The number of steps that fit in the time limit."""

    def record_validation(
        self, network: nn.Module, scores: dict[str, float], recipe: Recipe
    ) -> None:
        """Keep a copy of the weights if they are the best so far."""
        if recipe.keep == "end":
            self.best = scores
            return
        if not self._is_best(scores, recipe.metric):
            self.epochs_without_gain += 1
            return
        weights = network.state_dict()
        self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        self.best = scores
        self.best_step = self.step
        self.epochs_without_gain = 0

    def _is_best(self, scores: dict[str, float], metric: str) -> bool:
        if not self.best:
            return True
        if scores[metric] == self.best[metric]:
            return scores["loss"] < self.best["loss"]
        return scores[metric] > self.best[metric]


class Heartbeat:
    """Ranks exchange data at each heartbeat, so it is scheduled by step and not by their clocks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._next_step = 0
        self.last_step = 0
        self.last_time = time.monotonic()

    def is_due(self, step: int) -> bool:
        return step >= self._next_step

    def send(self, step: int, now: float, step_seconds: float) -> None:
        """Send a heartbeat, and schedule the next. `step_seconds` must be equal on all ranks."""
        interval_steps = int(_INTERVAL_SECONDS / max(step_seconds, 1e-6))
        self._next_step = step + max(1, min(interval_steps, _MAX_INTERVAL_STEPS))
        self.last_step = step
        self.last_time = now
        self._ranks.emit_from_first("pulse", step=step)

    def send_if_overdue(self, step: int) -> None:
        """For long work between steps, such as validation. It needs no other rank."""
        now = time.monotonic()
        if now - self.last_time > _OVERDUE_INTERVALS * _INTERVAL_SECONDS:
            self.last_time = now
            self._ranks.emit_from_first("pulse", step=step)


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


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10  # Bytes on macOS, else kilobytes.
    return peak / units_per_mb


class GpuUtilization:
    """The fraction of the time in which a kernel was running, as nvidia-smi reports it.

    nvidia-smi needs no cleanup: it exits when this process ends and its output pipe closes.
    """

    def __init__(self, gpu_id: str) -> None:
        self._samples: list[float] = []
        if shutil.which("nvidia-smi"):
            threading.Thread(target=self._collect_samples, args=[gpu_id], daemon=True).start()

    def read(self) -> dict[str, float]:
        """The mean since the last call, as a metric. It is empty if there was no sample."""
        samples, self._samples = self._samples, []
        return {"gpu_busy": statistics.fmean(samples)} if samples else {}

    def _collect_samples(self, gpu_id: str) -> None:
        command = [
            "nvidia-smi",
            f"--id={gpu_id}",
            "--query-gpu=utilization.gpu",
            "--format=csv,noheader,nounits",
            "--loop-ms=250",
        ]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            for line in process.stdout or ():
                if line.strip().isdigit():  # For a MIG slice of a GPU, it prints [N/A].
                    self._samples.append(int(line) / 100)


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
