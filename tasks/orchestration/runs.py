"""What a run shows and tells: its name, its tags, its pages and its events.

The Prefect events that trigger users' notifications. Their names and keys are public.
"""

import logging
import random
import re
import textwrap
import time
from contextlib import suppress
from typing import Any, Literal, get_args
from uuid import UUID

import coolname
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

EventKind = Literal["promoted", "rejected", "drifted"]

SILENT_RUN_MESSAGE = "No heartbeat came from this run: its worker or its machine is gone."
"""The state message of a run that pixkiln's automation has marked as Crashed."""

OutcomeTag = Literal["promoted", "rejected", "not promoted", "former champion"]

_OUTCOME_TAG = re.compile("|".join([*get_args(OutcomeTag), r"accuracy [\d.]+%", "error: .*"]))
_OUR_NAME = re.compile(r"\S+-\d{8}-\d{6}")
_FAILED = " failed: "
_GENERATED_SHAPE = re.compile(r"(?:[a-z]+-){1,2}(?P<noun>[a-z]+)")
_MAX_DRAWS = 20_000
_MAX_REASON_IN_NAME = 300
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
    """Replace a name that Prefect generated. A user's name stays, and so does a retried run's."""
    run = current_run()
    if run and is_generated_name(run.name):
        slug = re.sub(r"[^\w.+]+", "-", subject)[:60].strip("-")
        update_run(run, name=f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}")


def clear_outcome() -> None:
    """Remove the outcome of an earlier attempt, or of the run that this one was copied from."""
    run = current_run()
    if not run:
        return
    if _other_tags(run) != run.tags:
        update_run(run, tags=_other_tags(run))
    if _FAILED in run.name and _may_change_name(run):
        update_run(run, name=_name_without_failure(run))
    if run.run_count > 1:
        remove_page(_ERROR_PAGE, run.id)


def tag_run(outcome: OutcomeTag, accuracy: float) -> None:
    """Tag the run with its outcome, in place of any earlier one."""
    run = current_run()
    if run:
        update_run(run, tags=[*_other_tags(run), outcome, f"accuracy {accuracy:.1%}"])


def show_failure(message: str) -> None:
    """Put the reason on the run's first screen, and the whole message in an artifact.

    The only text on that screen that can be long is the run's name. A name that a program gave
    stays, because the program may look for it, so such a run gets a tag instead.
    """
    run = current_run()
    if not run:
        return
    printable = mask_passwords(message).encode(errors="backslashreplace").decode()
    reason, _, details = printable.strip().partition("\n")
    if _may_change_name(run):
        name = _name_without_failure(run)
        update_run(run, name=f"{name}{_FAILED}{_shorten(reason, _MAX_REASON_IN_NAME)}")
    else:
        update_run(run, tags=[*run.tags, f"error: {_shorten(reason, _MAX_REASON_IN_TAG)}"])
    summary = escape_markdown(reason)
    blocks = "# The run failed", summary, textwrap.indent(details, "    ")
    publish_page(_ERROR_PAGE, *blocks, description=summary)


def _name_without_failure(run: FlowRun) -> str:
    return run.name.partition(_FAILED)[0]


def _may_change_name(run: FlowRun) -> bool:
    return bool(_OUR_NAME.fullmatch(_name_without_failure(run))) or _was_started_in_ui(run)


def _was_started_in_ui(run: FlowRun) -> bool:
    """The UI gives a run's first state a message, if only an empty one. Other clients do not."""
    with suppress(Exception):
        states = call_prefect(lambda client: client.read_flow_run_states(run.id))
        first = min(states, key=lambda state: state.timestamp)
        return first.is_scheduled() and first.message is not None
    return False


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _other_tags(run: FlowRun) -> list[str]:
    return [tag for tag in run.tags if not _OUTCOME_TAG.fullmatch(tag)]


def is_generated_name(name: str) -> bool:
    """Whether the name is one of Prefect's own: an adjective and an animal, from coolname.

    Prefect does not record who chose a name, and coolname does not publish its word list. So
    this draws names until one ends in the same word. There are about 450 animals, which makes
    the chance of missing one negligible.
    """
    match = _GENERATED_SHAPE.fullmatch(name)
    if not match:
        return False
    state = random.getstate()  # coolname draws from the global generator, which a user may seed.
    try:
        return any(coolname.generate(2)[-1] == match["noun"] for _ in range(_MAX_DRAWS))
    finally:
        random.setstate(state)


def current_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


def update_run(run: FlowRun, **fields: Any) -> None:
    """A failure here must not fail the run: its log and its report have the same facts."""
    with suppress(Exception):
        call_prefect(lambda client: client.update_flow_run(run.id, **fields))
        for name, value in fields.items():
            setattr(run, name, value)
