"""The Prefect events on which users hang their notifications. Their names and keys are public."""

from typing import Literal

from prefect.events import emit_event

Kind = Literal["promoted", "rejected", "drifted"]


def announce(kind: Kind, model: str, version: object, reason: str) -> None:
    emit_event(
        f"pixkiln.model.{kind}",
        {"prefect.resource.id": f"pixkiln.model.{model}", "prefect.resource.name": model},
        payload={"name": model, "version": str(version), "reason": reason},
    )
