"""The Prefect events that trigger users' notifications. Their names and keys are public."""

from typing import Literal

from prefect.events import emit_event

EventKind = Literal["promoted", "rejected", "drifted"]

SILENT_RUN_MESSAGE = "No heartbeat came from this run: its worker or its machine is gone."
"""The state message of a run that pixkiln's automation has marked as Crashed."""


def emit_model_event(kind: EventKind, model: str, version: object, reason: str) -> None:
    resource = {"prefect.resource.id": f"pixkiln.model.{model}", "prefect.resource.name": model}
    payload = {"name": model, "version": str(version), "reason": reason}
    emit_event(f"pixkiln.model.{kind}", resource, payload=payload)
