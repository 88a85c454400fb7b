"""A running job's events, passed on to the log, a progress artifact and MLflow.

Each server has a thread of its own, so that neither's outage holds up the supervising loop.
"""

import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self, cast
from uuid import UUID

from prefect import get_client
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.runtime import flow_run
from prefect.states import Running

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._events import Event
from pixkiln.tasks._prefect.client import without_retries
from pixkiln.tasks._prefect.events import SILENT_RUN_MESSAGE
from pixkiln.tasks._system.progress import ProgressRate, progress
from pixkiln.tasks._tracking.runs import Point, log_points

log = logging.getLogger(__name__)
_SEND_SECONDS, _LINE_SECONDS = 2.0, 10.0
_SHOWN = {"train_loss", "train_accuracy", "lr", "images_per_second", "device_memory_mb"}


class LiveReport:
    def __init__(self, job_id: str, mlflow_run_id: str, timeout_seconds: float) -> None:
        self._job_id, self._run_id, self._patience = job_id, mlflow_run_id, timeout_seconds
        self._points: list[Point] = []
        self._sent = 0
        self._known: set[tuple[str, int]] = set()
        self._step, self._steps, self._steps_per_epoch = 0, 1, 1
        self._last_line: dict[bool, float] = {}
        self._last_update = 0.0
        self._pace, self._bars = ProgressRate(None, "steps"), ExitStack()
        self._advance: Callable[[int], None] = lambda _: None
        self._artifact: UUID | None = None
        self._ended, self._cancelled = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        self._threads = [self._repeat(self._send_points), self._repeat(self._visit_prefect)]
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        self._bars.close()
        for thread in self._threads:
            thread.join(2)
        if error is None:
            self._send_points(self._patience)
        else:  # The logs keep what is unsent, and a resume sends it.
            with suppress(PixkilnError):
                self._send_points()

    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def on_event(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "start":
            self._steps, self._steps_per_epoch = event["steps"], event["steps_per_epoch"]
        self._step = event.get("step", self._step)
        for name, value in event.get("values", {}).items():
            if (name, self._step) not in self._known:  # Steps since a checkpoint are done twice.
                self._known.add((name, self._step))
                self._points.append((name, value, self._step, event["time"]))
        if event.get("replayed"):
            return
        if kind == "start":
            self._bars.close()
            self._pace = ProgressRate(self._steps, "steps")
            self._pace(self._step)
            if sys.stderr.isatty():
                self._advance = self._bars.enter_context(progress("Training", self._steps, "steps"))
        self._advance(self._step)
        if line := self._line(event):
            log.log(logging.WARNING if kind == "warning" else logging.INFO, line)

    def _line(self, event: Event) -> str | None:
        kind, values = event["kind"], event.get("values", {})
        if kind == "start":
            verb = f"resumes at step {self._step:,} of" if self._step else "starts its"
            device = "" if event["device"] == "CPU" else f", on {event['device']}"
            ranks = f"{event['ranks']} rank(s) in {event['precision']}{device}"
            return f"Job {self._job_id} {verb} {self._steps:,} steps: {ranks}."
        if kind == "stopped":
            return f"Stopped at step {self._step:,}."
        if kind == "warning":
            return str(event["message"])
        now, is_validation = time.monotonic(), values.keys() >= {"val_loss", "val_accuracy"}
        if not is_validation and not values.keys() >= _SHOWN:
            return None
        if now - self._last_line.get(is_validation, 0) < _LINE_SECONDS and self._step < self._steps:
            return None
        self._last_line[is_validation] = now
        epoch = self._step / self._steps_per_epoch
        if is_validation:
            loss, accuracy = values["val_loss"], values["val_accuracy"]
            return f"Epoch {epoch:.3g}: validation loss {loss:.3f}, accuracy {accuracy:.2%}"
        return (
            f"Epoch {epoch:.3g}: loss {values['train_loss']:.3f}, "
            f"accuracy {values['train_accuracy']:.1%}, "
            f"lr {values['lr']:.2g}, {values['images_per_second']:,.0f} images/s, "
            f"{values['device_memory_mb']:,.0f} MB; {self._pace(self._step)}"
        )

    def _repeat(self, work: Callable[[], None]) -> threading.Thread:
        def loop() -> None:
            last = False
            while not last:
                last = self._ended.wait(_SEND_SECONDS)
                with suppress(Exception):  # The server is down. The next round tries again.
                    work()

        thread = threading.Thread(target=contextvars.copy_context().run, args=(loop,), daemon=True)
        thread.start()
        return thread

    def _send_points(self, timeout_seconds: float = 0) -> None:
        upto = len(self._points)
        log_points(self._run_id, self._points[self._sent : upto], timeout_seconds)
        self._sent = upto

    def _visit_prefect(self) -> None:
        with without_retries(), get_client(sync_client=True) as client:
            if flow_run.id and (state := client.read_flow_run(UUID(flow_run.id)).state):
                # A worker misses a cancel that follows an outage of the server.
                if state.is_cancelling() or state.is_cancelled():
                    self._cancelled.set()
                elif state.is_crashed() and state.message == SILENT_RUN_MESSAGE:
                    # It was the server that was gone.
                    client.set_flow_run_state(UUID(flow_run.id), Running(), force=True)
            if self._ended.is_set() or time.monotonic() - self._last_update >= _LINE_SECONDS:
                self._last_update = time.monotonic()
                self._show_progress()

    def _show_progress(self) -> None:
        percent, text = 100 * self._step / self._steps, f"Step {self._step:,} of {self._steps:,}"
        if self._artifact is None:
            self._artifact = cast(UUID, create_progress_artifact(percent, description=text))
        else:
            update_progress_artifact(self._artifact, percent, text)
