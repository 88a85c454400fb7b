"""The loop that runs a job to its end on any back end, and retries attempts that can be resumed."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from pixkiln.model_zoo.errors import CancelledError, PixkilnError
from pixkiln.model_zoo.events import Event
from pixkiln.model_zoo.job import EPOCHS_FOLDER, RESULT_FILE, JobSpec
from pixkiln.tasks.config.settings import JobSettings
from pixkiln.tasks.jobs.attempt_log import EventReader, Failure, diagnose
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import Handle, Launcher, ResourceRequest, Status

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_WAIT_AFTER_FAILURE_SECONDS = 3
_MIN_START_TIMEOUT_SECONDS = 120
_MIN_MICRO_BATCH_TO_HALVE = 4


@dataclass(kw_only=True)
class Supervisor:
    job: Job
    launcher: Launcher
    spec: JobSpec
    resources: ResourceRequest
    policy: JobSettings
    on_event: Callable[[Event], None]
    """Gets every event of every attempt, in order. Those of earlier runs have `replayed` set."""
    is_cancelled: Callable[[], bool]

    def run(self) -> None:
        """Return when the job's folder holds the result. No rank or rental outlives this call."""
        try:
            self._catch_up()
            self._attempt_until_done()
        finally:
            self.launcher.release(self.job)
        if self.spec.keep_checkpoints:
            self._log_kept_checkpoints()

    def _log_kept_checkpoints(self) -> None:
        folder = self.job.folder / EPOCHS_FOLDER
        count = len(list(folder.glob("*.pt")))
        if count:
            log.info(f"The checkpoints of {count} epoch(s) are kept in {folder}")
        else:
            log.warning("No checkpoint is kept, because this job trained no whole epoch.")

    def _catch_up(self) -> None:
        """Replay the events of earlier runs, and reattach to an attempt that they left behind."""
        record = self.job.record
        collected_attempts = record.attempts - 1 if record.handle else record.attempts
        for attempt in range(1, collected_attempts + 1):
            self._replay(EventReader(self.job.log(attempt)))
        if record.handle:
            reader = EventReader(self.job.log())
            self._replay(reader)
            # The attempt may have failed long ago. That failure is not reported to this run.
            self._run_attempt(record.handle, reader, already_started=True)

    def _replay(self, reader: EventReader) -> None:
        for event in reader.read():
            self.on_event({**event, "replayed": True})

    def _has_result(self) -> bool:
        return (self.job.folder / RESULT_FILE).exists()

    def _attempt_until_done(self) -> None:
        retries = 0
        max_retries = self.policy.preemption_retries
        while not self._has_result():
            handle = self._plan_attempt()
            failure = self._run_attempt(handle, EventReader(self.job.log()), already_started=False)
            if failure is None:
                return
            if failure.kind != "preempted":
                events = EventReader(self.job.log()).read()
                if self._stop_compiling(events):
                    continue
                if failure.kind == "out_of_memory" and self._halve_micro_batch(events):
                    continue
            message = failure.message
            if failure.kind == "preempted":
                if retries < max_retries:
                    retries += 1
                    log.warning(f"{message} Resuming (retry {retries} of {max_retries}).")
                    continue
                message += f" That was after {retries} retries."
            separator = "\n" if "\n" in message else " "
            raise PixkilnError(f"{message}{separator}The full log is {self.job.log()}")

    def _plan_attempt(self) -> Handle:
        """Save the handle before anything starts, so that a later run can find the attempt."""
        record = self.job.record
        record.attempts += 1
        handle = self.launcher.plan(self.job, self.resources)
        record.handle = handle
        record.held[str(record.attempts)] = {
            "kind": record.target["kind"],
            "nodes": handle["nodes"],
            "gpus": handle["gpus"],
            "price_per_hour": record.target.get("price_per_hour"),
        }
        replace(self.spec, batch_splits=record.batch_splits).write(self.job.folder)
        self.job.save()
        return handle

    def _stop_compiling(self, events: list[Event]) -> bool:
        """If the attempt chose to compile, the next one does not. Returns whether it had."""
        has_compiled = any(event["kind"] == "compiling" for event in events)
        if not has_compiled or self.spec.recipe.compile == "never":
            return False
        self.spec = replace(self.spec, recipe=replace(self.spec.recipe, compile="never"))
        log.warning(
            f"The job failed after it began to compile its steps: see {self.job.log()}. "
            "Resuming without compiling."
        )
        return True

    def _halve_micro_batch(self, events: list[Event]) -> bool:
        """Make the next attempt use less memory. Returns False if that is not possible."""
        phases = [event for event in events if event["kind"] in ("features", "fitting", "start")]
        micro_batch_size = phases[-1].get("micro_batch_size", 0) if phases else 0
        if micro_batch_size < _MIN_MICRO_BATCH_TO_HALVE:
            return False
        self.job.record.batch_splits *= 2
        log.warning(
            f"Out of memory with {micro_batch_size} images in a micro-batch. Halving that. "
            "Gradient accumulation keeps the batch size the same."
        )
        return True

    def _run_attempt(
        self, handle: Handle, reader: EventReader, *, already_started: bool
    ) -> Failure | None:
        """Follow one attempt to its end, and collect its files. Returns None on success."""
        started = already_started
        try:
            if not started:
                self.launcher.start(handle)
                started = True
                self.job.save()  # `start` may have added to the handle.
            status = self._poll_until_ended(handle, reader)
        except PixkilnError:
            # With a handle, a later run would wait for a node that may not exist.
            if not started and not handle.get("may_be_queued"):
                self.job.record.handle = None
            raise
        finally:
            self._stop(handle, started=started)
            for event in reader.read():
                self.on_event(event)

        self.launcher.collect(handle)
        self.job.record.handle = None
        self.job.save()
        if self._has_result():
            return None
        if status.failure:
            return status.failure
        log_path = self.job.log()
        log_text = log_path.read_text(errors="replace") if log_path.exists() else ""
        return diagnose(log_text, status.exit_code)

    def _stop(self, handle: Handle, *, started: bool) -> None:
        """Even an attempt that failed to start is stopped, because it may run on some nodes."""
        try:
            self.launcher.stop(handle)
        except PixkilnError:
            if started:  # Otherwise the error from `start` is the more useful one.
                raise

    def _poll_until_ended(self, handle: Handle, reader: EventReader) -> Status:
        """Pass on the events until the attempt ends, fails or stalls. Ranks may still be alive."""
        last_progress_at = time.monotonic()
        failed_at = None
        step = None
        self.job.record.waiting = ""
        while True:
            status = self.launcher.poll(handle)
            now = time.monotonic()
            for event in reader.read():
                self.on_event(event)
                last_progress_at = now
                step = event.get("step", step)
                if event["kind"] == "failure" and failed_at is None:
                    failed_at = now

            if status.state == "ended":
                return status
            # After one rank has failed, the others can hang in a collective operation.
            if failed_at is not None and now - failed_at > _WAIT_AFTER_FAILURE_SECONDS:
                return status
            if self.is_cancelled():
                raise CancelledError("The run was cancelled.")

            waiting_reason = status.detail if status.state == "waiting" else ""
            self._record_waiting(waiting_reason)
            if waiting_reason:  # Time in a queue is not a stall.
                last_progress_at = now
            stall = self._check_stall(now - last_progress_at, step)
            if stall:
                return Status("ended", failure=stall)
            time.sleep(_POLL_SECONDS)

    def _record_waiting(self, reason: str) -> None:
        if reason == self.job.record.waiting:
            return
        self.job.record.waiting = reason
        self.job.save()
        if reason:
            log.info(f"Waiting: {reason}.")

    def _check_stall(self, idle_seconds: float, step: int | None) -> Failure | None:
        timeout = self.policy.stall_seconds
        if step is None:
            timeout = max(timeout, _MIN_START_TIMEOUT_SECONDS)
        if idle_seconds <= timeout:
            return None
        when = "before the first step" if step is None else f"after step {step}"
        return Failure(
            "error",
            f"The job stalled {when}: no progress for {timeout:g} s (jobs.stall_seconds). "
            "All ranks were stopped.",
        )
