"""What a run shows and tells: its name, its tags, its pages and its events.

The events trigger users' notifications, so their names and keys are public.
"""

import logging
import re
import textwrap
import time
from contextlib import suppress
from typing import Any, Literal, get_args
from uuid import UUID

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import (
    ArtifactFilter,
    ArtifactFilterFlowRunId,
    ArtifactFilterKey,
)
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.events import emit_event

from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.reports.pages import escape_markdown
from pixkiln.tasks.runtime.failures import explain_full_home, mask_passwords

log = logging.getLogger(__name__)

EventKind = Literal["promoted", "pending", "rejected", "drifted"]

SILENT_RUN_MESSAGE = "No heartbeat came from this run: its worker or its machine is gone."
"""The state message of a run that pixkiln's automation has marked as Crashed."""

OutcomeTag = Literal["promoted", "pending", "rejected", "not promoted", "former champion"]

_OUTCOME_TAG = re.compile("|".join([*get_args(OutcomeTag), r"accuracy [\d.]+%", "error: .*"]))
_OUR_NAME = re.compile(r"\S+-\d{8}-\d{6}")
_MAX_REASON_IN_TAG = 60  # Prefect's UI hides all tags if one of them does not fit.
_ERROR_PAGE = "error"


def publish_page(key: str, *blocks: str, description: str | None = None) -> None:
    """Publish Markdown blocks as one artifact. A failure is logged, and never fails the run."""
    markdown = "\n\n".join(blocks)
    try:
        call_prefect(lambda _: create_markdown_artifact(markdown, key=key, description=description))
    except Exception as error:
        if not explain_full_home():  # The run itself reports that, in one line.
            log.warning(f"Could not publish the {key} page: {error}")


def remove_page(key: str, run_id: UUID) -> None:
    """Remove the run's artifacts with this key. A failure never fails the run."""
    of_this_run = ArtifactFilter(
        key=ArtifactFilterKey(any_=[key]), flow_run_id=ArtifactFilterFlowRunId(any_=[run_id])
    )

    def remove(client: SyncPrefectClient) -> None:
        for artifact in client.read_artifacts(artifact_filter=of_this_run):
            client.delete_artifact(artifact.id)

    with suppress(Exception):
        call_prefect(remove)


def emit_model_event(kind: EventKind, model: str, version: object, reason: str) -> None:
    resource = {"prefect.resource.id": f"pixkiln.model.{model}", "prefect.resource.name": model}
    payload = {"name": model, "version": str(version), "reason": reason}
    emit_event(f"pixkiln.model.{kind}", resource, payload=payload)


def name_run(subject: str) -> None:
    """Name the run after its subject, if nobody can have named it. A retried run keeps its name.

    Prefect does not record who chose a name, so a run that was submitted to a deployment keeps it.
    """
    context = FlowRunContext.get()
    if not (context and context.flow and context.flow_run):
        return
    run = context.flow_run
    is_unnamed = run.auto_scheduled if run.deployment_id else context.flow.flow_run_name is None
    if is_unnamed and not _OUR_NAME.fullmatch(run.name):
        slug = re.sub(r"[^\w.+]+", "-", subject)[:60].strip("-")
        update_run(run, name=f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}")


def clear_outcome() -> None:
    """Remove the outcome of an earlier attempt, or of the run that this one was copied from."""
    run = current_run()
    if not run:
        return
    if _other_tags(run) != run.tags:
        update_run(run, tags=_other_tags(run))
    if run.run_count > 1:
        remove_page(_ERROR_PAGE, run.id)


def tag_run(outcome: OutcomeTag, accuracy: float) -> None:
    """Tag the run with its outcome, in place of any earlier one."""
    run = current_run()
    if run:
        update_run(run, tags=[*_other_tags(run), outcome, f"accuracy {accuracy:.1%}"])


def show_failure(message: str) -> None:
    """Put the reason's start in a tag, on the run's first screen, and all of it in an artifact."""
    run = current_run()
    if not run:
        return
    printable = mask_passwords(message).encode(errors="backslashreplace").decode()
    reason, _, details = printable.strip().partition("\n")
    update_run(run, tags=[*run.tags, f"error: {_shorten(reason, _MAX_REASON_IN_TAG)}"])
    summary = escape_markdown(reason)
    blocks = "# The run failed", summary, textwrap.indent(details, "    ")
    publish_page(_ERROR_PAGE, *blocks, description=summary)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _other_tags(run: FlowRun) -> list[str]:
    return [tag for tag in run.tags if not _OUTCOME_TAG.fullmatch(tag)]


def current_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


def update_run(run: FlowRun, **fields: Any) -> None:
    """A failure here must not fail the run: its log and its report have the same facts."""
    with suppress(Exception):
        call_prefect(lambda client: client.update_flow_run(run.id, **fields))
        for name, value in fields.items():
            setattr(run, name, value)
