"""The one loop that sees a job through, on any back end."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pixkiln.model_zoo._errors import CancelledError, PixkilnError
from pixkiln.model_zoo._events import Event, parse
from pixkiln.model_zoo._job import RESULT_FILE, JobSpec
from pixkiln.tasks._config.settings import JobSettings
from pixkiln.tasks._launch.diagnosis import Failure, diagnose
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Handle, Launcher, ResourceRequest

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_AFTER_FAILURE_SECONDS = 3
_LEAST_START_SECONDS = 120


class EventReader:
    """The events that were added to a log since the last look."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def read(self) -> list[Event]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._offset += len(whole_lines)
        return [e for e in map(parse, whole_lines.decode(errors="replace").splitlines()) if e]


@dataclass(kw_only=True)
class Supervisor:
    job: Job
    launcher: Launcher
    spec: JobSpec
    shape: ResourceRequest
    policy: JobSettings
    on_event: Callable[[Event], None]
    """Gets every event of every attempt, in order; those of earlier runs have `replayed` set."""
    is_cancelled: Callable[[], bool]

    def run(self) -> None:
        """Return when the job's folder holds the result. No rank or rental outlives this call."""
        try:
            self._attempt_until_done()
        finally:
            self.launcher.release(self.job)

    def _attempt_until_done(self) -> None:
        record = self.job.record
        for attempt in range(1, record.attempts + (not record.handle)):
            self._replay(EventReader(self.job.log(attempt)))
        if record.handle:  # Reattach. It may have ended long ago.
            reader = EventReader(self.job.log(record.attempts))
            self._replay(reader)
            self._watch(record.handle, reader, start=False)
        preemptions, micro_batch = 0, 0
        while not (self.job.folder / RESULT_FILE).exists():
            record.attempts += 1
            path = self.job.log(record.attempts)
            record.handle = self.launcher.plan(self.job, self.shape)
            record.held[str(record.attempts)] = {
                "kind": record.target["kind"],
                "nodes": record.handle["nodes"],
                "gpus": record.handle["gpus"],
                "price_per_hour": record.target.get("price_per_hour"),
            }
            replace(self.spec, batch_splits=record.batch_splits).write(self.job.folder)
            self.job.save()
            ending = self._watch(record.handle, EventReader(path), start=True)
            if ending is None:
                return
            starts = [e for e in EventReader(path).read() if e["kind"] == "start"]
            micro_batch = starts[-1]["micro_batch_size"] if starts else 0
            if ending.kind == "out_of_memory" and micro_batch >= 4:
                record.batch_splits *= 2
                log.warning(
                    f"Out of memory with {micro_batch} images in a pass. Halving that and doubling "
                    "the accumulation; the batch size stays the same."
                )
            elif ending.kind == "preempted" and preemptions < self.policy.preemption_retries:
                preemptions += 1
                budget = f"{preemptions} of {self.policy.preemption_retries}"
                log.warning(f"{ending.message} Resuming (retry {budget}).")
            else:
                spent = (
                    f" That was after {preemptions} retries." if ending.kind == "preempted" else ""
                )
                raise PixkilnError(f"{ending.message}{spent}\nThe full log is {path}")

    def _replay(self, reader: EventReader) -> None:
        for event in reader.read():
            self.on_event({**event, "replayed": True})

    def _watch(self, handle: Handle, reader: EventReader, *, start: bool) -> Failure | None:
        """Follow one attempt to its end. None means success."""
        started = not start
        try:
            if start:
                self.launcher.start(handle)
                started = True
                self.job.save()
            known, exit_code = self._follow(handle, reader)
        except PixkilnError:
            if not started:  # A later run would wait for a node that may not exist.
                self.job.record.handle = None
            raise
        finally:
            # A start that failed may have reached some of the nodes, and its error says more.
            with suppress(*() if started else (PixkilnError,)):
                self.launcher.stop(handle)
            for event in reader.read():
                self.on_event(event)
        self.launcher.collect(handle)
        self.job.record.handle = None
        self.job.save()
        if (self.job.folder / RESULT_FILE).exists():
            return None
        path = self.job.log(self.job.record.attempts)
        return known or diagnose(
            path.read_text(errors="replace") if path.exists() else "", exit_code
        )

    def _follow(self, handle: Handle, reader: EventReader) -> tuple[Failure | None, int | None]:
        heard, step, failed = time.monotonic(), None, None
        self.job.record.waiting = ""
        while True:
            status, now = self.launcher.poll(handle), time.monotonic()
            for event in reader.read():
                self.on_event(event)
                heard, step = now, event.get("step", step)
                failed = failed or (now if event["kind"] == "failure" else None)
            # After one rank's failure, the others can hang in a collective.
            if status.state == "ended" or (failed and now - failed > _AFTER_FAILURE_SECONDS):
                return status.ending, status.exit_code
            if self.is_cancelled():
                raise CancelledError("The run was cancelled.")
            waiting = status.detail if status.state == "waiting" else ""
            heard = now if waiting else heard
            if waiting != self.job.record.waiting:
                self.job.record.waiting = waiting
                self.job.save()
                if waiting:
                    log.info(f"Waiting: {waiting}.")
            allowed = max(self.policy.stall_seconds, _LEAST_START_SECONDS if step is None else 0)
            if now - heard > allowed:
                where = "before the first step" if step is None else f"after step {step}"
                message = f"The job stalled {where}: no progress for {allowed:g} s"
                return Failure(
                    "error", f"{message} (jobs.stall_seconds). All ranks were stopped."
                ), None
            time.sleep(_POLL_SECONDS)
