"""The training loop: step, report, validate, save."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from .._atomic import write_json
from .._card import SEEN_FILE
from .._errors import PixkilnError
from .._events import emit
from .._job import CHECKPOINT_FOLDER, MODEL_FOLDER, RESULT_FILE, JobSpec
from .._weights import write_model
from .checkpoints import Checkpoints
from .gauges import BusyGauge, peak_memory_mb
from .learner import Learner
from .order import Order
from .ranks import Ranks
from .setup import load_material
from .stopping import StopRequest
from .validation import validate

_PULSE_SECONDS = 1.0
_MOST_STEPS_BETWEEN_PULSES = 200
_WARM_UP_STEPS, _WORTH_COMPILING_SECONDS = 20, 600


@dataclass(kw_only=True)
class Progress:
    step: int = 0
    """Steps done."""
    validated_step: int = 0
    seconds: float = 0.0
    window: list[float] = field(default_factory=lambda: [0.0] * 5)
    """Since the last logged point: loss, right answers, steps, seconds, and those without data."""
    best: dict[str, float] | None = None
    best_step: int = 0
    best_weights: dict[str, Tensor] | None = None
    epochs_without_gain: int = 0


class Trainer:
    def __init__(self, folder: Path, stop: StopRequest) -> None:
        self._folder, self._stop = folder, stop
        self._job = job = JobSpec.read(folder)
        self._ranks = ranks = Ranks(job.use_gpu, needs_group=job.strategy != "ddp")
        self._progress = Progress()
        self._began = self._pulsed = time.monotonic()
        self._material = load_material(folder, job, ranks, self._keep_going)
        self._order = Order(self._material.train.labels.cpu().numpy(), job.recipe, ranks.device)
        self._checkpoints = Checkpoints(folder / CHECKPOINT_FOLDER, job.identity)
        # Only the first rank reads, so nodes need no shared disk.
        stored = ranks.from_first(self._checkpoints.load() if ranks.first else None) or {}
        self._progress = Progress(**stored.get("progress", {}))
        self._learner = Learner(
            self._material.learning, job, self._order, ranks, stored.get("learner")
        )
        fewest = 10 if job.use_gpu else 1  # Each point waits for the device.
        self._log_every = job.log_every or max(fewest, min(50, self._order.steps // 100))
        gpu = job.use_gpu and ranks.first and torch.cuda.get_device_properties(ranks.device).uuid
        self._gauge, self._waited = BusyGauge(f"GPU-{gpu}") if gpu else None, 0.0
        choice = job.recipe.compile if job.strategy == "ddp" else "never"
        self._may_compile = choice == "auto" and job.use_gpu
        if choice == "always":
            self._learner.compile()
        # In double precision, so that a logged loss does not depend on when this is read.
        self._unread = torch.zeros(2, dtype=torch.float64, device=ranks.device)
        self._saved = self._read = time.monotonic()
        self._resumed_from = self._progress.step
        self._read_step = self._pulsed_step = self._next_pulse = self._progress.step

    def run(self) -> bool:
        """Returns False if it stopped on request, with a checkpoint, before the end."""
        progress, order, ranks = self._progress, self._order, self._ranks
        if ranks.any(self._stop.requested):
            return False
        self._tell(
            "start",
            step=progress.step,
            steps=order.steps,
            steps_per_epoch=order.steps_per_epoch,
            ranks=ranks.count,
            device=torch.cuda.get_device_name() if self._job.use_gpu else "CPU",
            precision=str(self._learner.dtype).removeprefix("torch."),
            micro_batch_size=self._learner.micro_batch_size,
        )
        stopping = not self._validate_if_due()
        while not stopping and not self._finished():
            self._unread += self._learner.step(progress.step, self._material.train)
            progress.step += 1
            if progress.step % self._log_every == 0 or progress.step == order.steps:
                self._log_point()
            stopping = not self._validate_if_due() or not self._pulse_if_due()
        if stopping:
            self._save()
            self._tell("stopped", step=progress.step)
        else:
            with self._learner.product() as network:
                if ranks.first:
                    self._finish(progress.best_weights or network.state_dict())
        ranks.any(False)  # torchrun ends the others when one exits, so wait for the first's files.
        return not stopping

    def _finished(self) -> bool:
        patience = self._job.recipe.patience or math.inf
        progress = self._progress
        return progress.step >= self._order.steps or progress.epochs_without_gain >= patience

    def _read_totals(self) -> None:
        """Wait for the device and the other ranks. A loss that is not finite ends the job."""
        progress, now = self._progress, time.monotonic
        loss, right = self._ranks.sum(self._unread).tolist()
        if not math.isfinite(loss):
            raise PixkilnError(
                f"The loss is {loss} by step {progress.step}. Lower lr, or set precision to fp32."
            )
        waited = self._material.train.waited()
        fresh = (
            loss,
            right,
            progress.step - self._read_step,
            now() - self._read,
            waited - self._waited,
        )
        progress.window = [old + new for old, new in zip(progress.window, fresh, strict=True)]
        self._unread.zero_()
        self._read_step, self._read, self._waited = progress.step, now(), waited

    def _log_point(self) -> None:
        self._read_totals()
        loss, right, steps, seconds, waited = self._progress.window
        images = steps * self._order.batch_size
        values = {
            "train_loss": loss / images,
            "train_accuracy": right / images,
            "lr": self._learner.rate,
            "images_per_second": images / seconds,
            "device_memory_mb": peak_memory_mb(self._ranks.device),
            "data_wait": min(1, waited / seconds),
            **(self._gauge.read() if self._gauge else {}),
        }
        self._tell("metrics", step=self._progress.step, values=values)
        self._progress.window = [0.0] * 5

    def _validate_if_due(self) -> bool:
        progress, order = self._progress, self._order
        left = order.steps - progress.step  # Just before the last validation, one is not worth it.
        is_due = progress.step % order.steps_per_epoch == 0 and 2 * left >= order.steps_per_epoch
        if not (is_due or left == 0) or progress.validated_step == progress.step:
            return True
        if len(self._material.val.labels):
            self._read_totals()
            with self._learner.product() as network:
                scores = validate(
                    network, self._material.val, self._learner.terms, self._keep_going
                )
                if scores is None:
                    return False
                self._keep_if_best(network, scores)
            self._read = time.monotonic()
            self._tell(
                "metrics", step=progress.step, values={f"val_{k}": scores[k] for k in scores}
            )
        progress.validated_step = progress.step
        every = self._job.checkpoint_epochs
        if every and progress.step % (every * order.steps_per_epoch) == 0:
            self._save()
        return True

    def _keep_if_best(self, network: nn.Module, scores: dict[str, float]) -> None:
        progress, metric = self._progress, self._job.recipe.metric
        best = progress.best
        progress.epochs_without_gain += 1
        if not best or (scores[metric], -scores["loss"]) > (best[metric], -best["loss"]):
            weights = network.state_dict()
            progress.best_weights = {k: v.to("cpu", copy=True) for k, v in weights.items()}
            progress.best, progress.best_step = scores, progress.step
            progress.epochs_without_gain = 0

    def _pulse_if_due(self) -> bool:
        """About once a second, at a step that all ranks agreed on: check, save or stop."""
        progress = self._progress
        if progress.step < self._next_pulse or self._finished():
            return True
        self._read_totals()
        now = time.monotonic()
        overdue = now - self._saved >= self._job.checkpoint_seconds
        mine = torch.tensor([self._stop.requested, overdue, now - self._pulsed])
        stop, save, seconds = self._ranks.sum(mine).tolist()
        steps = progress.step - self._pulsed_step
        affordable = int(steps * _PULSE_SECONDS * self._ranks.count / max(seconds, 1e-6))
        self._next_pulse = progress.step + max(1, min(affordable, _MOST_STEPS_BETWEEN_PULSES))
        self._compile_if_it_pays(seconds / self._ranks.count / steps)
        self._pulsed, self._pulsed_step = now, progress.step
        self._tell("pulse", step=progress.step)
        if save and not stop:
            self._save()
        return not stop

    def _compile_if_it_pays(self, step_seconds: float) -> None:
        """Decided once, after the warm-up, from figures that all ranks share."""
        step = self._progress.step
        if self._may_compile and self._pulsed_step >= self._resumed_from + _WARM_UP_STEPS:
            self._may_compile = False
            if step_seconds * (self._order.steps - step) > _WORTH_COMPILING_SECONDS:
                self._learner.compile()

    def _keep_going(self) -> bool:
        """For long work between steps: shows life, and says whether to go on."""
        if time.monotonic() - self._pulsed > 5 * _PULSE_SECONDS:
            self._pulsed = time.monotonic()
            self._tell("pulse", step=self._progress.step)
        return not self._stop.requested

    def _save(self) -> None:
        self._read_totals()
        learner = self._learner.state_dict()
        if self._ranks.first:
            progress = {**vars(self._progress), "seconds": self._seconds()}
            state = {"progress": progress, "learner": learner}
            self._checkpoints.save(self._progress.step, state)
        self._saved = time.monotonic()

    def _finish(self, weights: dict[str, Tensor]) -> None:
        progress, seconds = self._progress, self._seconds()
        self._material.learning.load_state_dict(weights)
        weights = self._material.network.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise PixkilnError("The weights are not finite. Lower lr, or set precision to fp32.")
        seen = (self._folder / SEEN_FILE).read_bytes()
        card = write_model(self._folder / MODEL_FOLDER, self._job.card, weights, seen)
        result = {
            "steps": progress.step,
            "steps_per_epoch": self._order.steps_per_epoch,
            "kept_epoch": (progress.best_step or progress.step) / self._order.steps_per_epoch,
            "validation": progress.best,
            "train_seconds": seconds,
            "resumed_from_step": self._resumed_from,
            "weights_sha256": card.weights_sha256,
        }
        write_json(self._folder / RESULT_FILE, result)
        emit("done", step=progress.step)

    def _seconds(self) -> float:
        return self._progress.seconds + time.monotonic() - self._began

    def _tell(self, kind: str, **fields: object) -> None:
        if self._ranks.first:
            emit(kind, **fields)
