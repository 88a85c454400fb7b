"""Passing a running job's events on to the log, to a Prefect progress artifact and to MLflow.

Prefect and MLflow each have their own thread, so that an outage of either server does not block
the loop that supervises the job.
"""

import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self, cast
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.runtime import flow_run
from prefect.states import Running

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.events import Event
from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.orchestration.runs import SILENT_RUN_MESSAGE
from pixkiln.tasks.registry.runs import Point, Runs
from pixkiln.tasks.reports.training_log import TrainingLog
from pixkiln.tasks.runtime.progress import progress

log = logging.getLogger(__name__)

OnEvent = Callable[[Event], None]
_ENDS_OF_THE_PHASE = ("start", "note", "failure")
_METRICS_SECONDS = 2.0
_PREFECT_POLL_SECONDS = 5.0  # Prefect Cloud allows 250 requests a minute, for all runs together.
_ARTIFACT_UPDATE_SECONDS = 10.0
_JOIN_SECONDS = 2.0


class LiveReport:
    """A context manager for the time that a job runs. Pass it each event with `on_event`.

    On exit, it waits up to `timeout_seconds` for MLflow to take the remaining metrics. A trial's
    progress artifact is then removed, because the search's page says how each trial ended.
    """

    def __init__(
        self, job_id: str, mlflow_run_id: str, timeout_seconds: float, *, is_trial: bool = False
    ) -> None:
        self._is_trial = is_trial
        self._is_done = False
        self._mlflow_run_id = mlflow_run_id
        self._timeout_seconds = timeout_seconds
        self._log = TrainingLog(job_id)

        self._points: list[Point] = []
        self._points_sent = 0
        self._recorded: set[tuple[str, int]] = set()
        """The name and the step of each metric in `_points`."""

        self._progress_bar = ExitStack()
        self._update_progress_bar: Callable[[int], None] = lambda step: None
        self._artifact_id: UUID | None = None
        self._last_artifact_update = 0.0

        self._ended = threading.Event()
        self._cancelled = threading.Event()

    def __enter__(self) -> Self:
        self._threads = [
            self._repeat_in_thread(self._send_metrics, _METRICS_SECONDS),
            self._repeat_in_thread(lambda: call_prefect(self._sync), _PREFECT_POLL_SECONDS),
        ]
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._is_done = error_type is None
        self._ended.set()
        self._progress_bar.close()
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)
        if error_type is None:
            self._send_metrics(self._timeout_seconds)
        else:
            # Metrics that cannot be sent now stay in the job's logs, and a resume sends them.
            with suppress(PixkilnError):
                self._send_metrics()

    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def on_event(self, event: Event) -> None:
        self._log.track_step(event)
        self._record_metrics(event)
        if event.get("replayed"):  # An earlier run has already shown this event.
            return
        if event["kind"] == "start":
            self._restart_progress_bar()
        self._update_progress_bar(self._log.step)
        self._log.write(event)

    def _record_metrics(self, event: Event) -> None:
        step = self._log.step
        for name, value in event.get("values", {}).items():
            # A job that resumes repeats the steps since its last checkpoint.
            if (name, step) not in self._recorded:
                self._recorded.add((name, step))
                self._points.append((name, value, step, event["time"]))

    def _restart_progress_bar(self) -> None:
        self._progress_bar.close()
        if sys.stderr.isatty():
            bar = progress("Training", self._log.total_steps, "steps")
            self._update_progress_bar = self._progress_bar.enter_context(bar)

    def _repeat_in_thread(self, action: Callable[[], None], seconds: float) -> threading.Thread:
        """Call `action` at this interval, and once more when the job has ended."""

        def loop() -> None:
            has_ended = False
            while not has_ended:
                has_ended = self._ended.wait(seconds)
                with suppress(Exception):  # The server is down. The next round tries again.
                    action()

        # Prefect finds the current run through context variables, which threads do not inherit.
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=(loop,), daemon=True)
        thread.start()
        return thread

    def _send_metrics(self, timeout_seconds: float = 0) -> None:
        end = len(self._points)  # Another thread may add points while these are being sent.
        Runs(timeout_seconds).log_points(self._mlflow_run_id, self._points[self._points_sent : end])
        self._points_sent = end

    def _sync(self, client: SyncPrefectClient) -> None:
        if flow_run.id:
            self._check_flow_run_state(client, UUID(flow_run.id))
        seconds_since_update = time.monotonic() - self._last_artifact_update
        if self._ended.is_set() and self._is_trial:
            if self._artifact_id:
                client.delete_artifact(self._artifact_id)
        elif self._ended.is_set() or seconds_since_update >= _ARTIFACT_UPDATE_SECONDS:
            self._last_artifact_update = time.monotonic()
            self._update_artifact()

    def _check_flow_run_state(self, client: SyncPrefectClient, run_id: UUID) -> None:
        state = client.read_flow_run(run_id).state
        if state is None:
            return
        if state.is_cancelling() or state.is_cancelled():
            # This is checked here because a worker misses a cancel that follows a server outage.
            self._cancelled.set()
        elif state.is_crashed() and state.message == SILENT_RUN_MESSAGE:
            # This run is alive, so its heartbeats were missed because the server was down.
            client.set_flow_run_state(run_id, Running(), force=True)

    def _update_artifact(self) -> None:
        step = self._log.step
        total_steps = self._log.total_steps
        percent = 100 * step / total_steps
        text = f"Step {step:,} of {total_steps:,}"
        if self._is_done:  # It may have stopped early, or have found all features in the cache.
            percent, text = 100, "Training has finished"
        elif not step:
            return
        if self._artifact_id is None:
            self._artifact_id = cast(UUID, create_progress_artifact(percent, description=text))
        else:
            update_progress_artifact(self._artifact_id, percent, text)


@contextmanager
def show_feature_progress(on_event: OnEvent) -> Iterator[OnEvent]:
    """Yield a function that passes every event on to `on_event`.

    It shows the progress of the features that `head_only` and the probe compute, and of the fit.
    """
    display = ExitStack()
    report: Callable[[int], None] | None = None

    def show(event: Event) -> None:
        nonlocal report
        if event["kind"] in _ENDS_OF_THE_PHASE:
            display.close()  # A terminal can show only one bar, and that of training comes next.
            report = None
        elif event["kind"] == "features" and not event.get("replayed"):
            if report is None or event["done"] == 0:  # Each attempt computes them anew.
                display.close()
                total = event["total"]
                log.info(f"Computing the features of {total:,} images.")
                report = display.enter_context(progress("Computing features", total, "images"))
            report(event["done"])
        elif event["kind"] == "fitting" and not event.get("replayed"):
            if report is None:
                fitting = progress("Fitting the head", event["total"], "steps")
                report = display.enter_context(fitting)
            report(event["done"])
        on_event(event)

    with display:
        yield show
