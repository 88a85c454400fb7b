"""The lines that a running training job's events add to the run's log."""

import logging
import math
import time

from pixkiln.model_zoo.events import Event
from pixkiln.tasks.runtime.progress import ProgressRate

log = logging.getLogger(__name__)

_MIN_SECONDS_BETWEEN_LINES = 10.0
_VALIDATION_METRICS = {"val_loss", "val_accuracy"}
_TRAINING_METRICS = {"train_loss", "train_accuracy", "lr", "images_per_second", "device_memory_mb"}


class TrainingLog:
    """Call `track_step` with every event, and then `write` with those that should be shown."""

    def __init__(self, job_id: str) -> None:
        self.step = 0
        self.total_steps = 1
        self._job_id = job_id
        self._steps_per_epoch = 1
        self._announced_steps = 0
        self._rate = ProgressRate(None, "steps")
        self._last_line_times = {"training": 0.0, "validation": 0.0}

    def track_step(self, event: Event) -> None:
        if event["kind"] == "start":
            self.total_steps = event["steps"]
            self._steps_per_epoch = event["steps_per_epoch"]
        elif event["kind"] == "plan":
            self.total_steps = event["steps"]
        elif event["kind"] == "features" and "step" in event:  # A probe's step is one image.
            self.total_steps = max(1, event["total"])
        self.step = event.get("step", self.step)

    def write(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "start":
            self._rate = ProgressRate(self.total_steps, "steps")
            self._rate(self.step)  # The rate is measured from this first call.
            self._write_start(event)
        elif kind == "plan":
            self._rate = ProgressRate(self.total_steps, "steps")
            self._write_plan()
        elif kind == "note":
            log.info(str(event["message"]))
        elif kind == "stopped":
            log.info(f"Stopped at step {self.step:,}.")
        elif kind == "warning":
            log.warning(str(event["message"]))
        else:
            self._write_metrics(event.get("values", {}))

    def _write_plan(self) -> None:
        """The ranks revise their plan often, so only a change of over a tenth gets a line."""
        if math.isclose(self.total_steps, self._announced_steps, rel_tol=0.1):
            return
        self._announced_steps = self.total_steps
        log.info(
            f"At the measured speed, the plan is {self.total_steps:,} steps "
            f"({self.total_steps / self._steps_per_epoch:.3g} epochs) within the time limit."
        )

    def _write_start(self, event: Event) -> None:
        action = f"resumes at step {self.step:,} of" if self.step else "starts its"
        hardware = f"{event['ranks']} rank(s) in {event['precision']}"
        if event["device"] != "CPU":
            hardware += f", on {event['device']}"
        log.info(f"Job {self._job_id} {action} {self.total_steps:,} steps: {hardware}.")

    def _write_metrics(self, metrics: dict[str, float]) -> None:
        if metrics.keys() >= _VALIDATION_METRICS:
            phase = "validation"
        elif metrics.keys() >= _TRAINING_METRICS:
            phase = "training"
        else:
            return

        now = time.monotonic()
        is_too_soon = now - self._last_line_times[phase] < _MIN_SECONDS_BETWEEN_LINES
        if is_too_soon and self.step < self.total_steps:  # The last step is always shown.
            return
        self._last_line_times[phase] = now

        epoch = self.step / self._steps_per_epoch
        if phase == "validation":
            log.info(
                f"Epoch {epoch:.3g}: validation loss {metrics['val_loss']:.3f}, "
                f"accuracy {metrics['val_accuracy']:.2%}"
            )
        else:
            log.info(
                f"Epoch {epoch:.3g}: training loss {metrics['train_loss']:.3f}, "
                f"accuracy {metrics['train_accuracy']:.1%}, "
                f"lr {metrics['lr']:.2g}, {metrics['images_per_second']:,.0f} images/s, "
                f"{metrics['device_memory_mb']:,.0f} MB of memory; {self._rate(self.step)}"
            )
