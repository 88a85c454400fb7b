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

from coolname.data import config as coolname_lists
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
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from pixkiln.tasks.config.advice import remedy_first
from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.orchestration.servers.state import ui_address
from pixkiln.tasks.registry.address import without_credentials
from pixkiln.tasks.reports.pages import escape_markdown
from pixkiln.tasks.runtime.failures import explain_full_home, mask_passwords

log = logging.getLogger(__name__)

EventKind = Literal["promoted", "pending", "rejected", "drifted"]

SILENT_RUN_MESSAGE = "No heartbeat came from this run: its worker or its machine is gone."
"""The state message of a run that pixkiln's automation has marked as Crashed."""

OutcomeTag = Literal["promoted", "pending", "rejected", "not promoted", "former champion"]

_OUTCOME_TAG = re.compile(
    "|".join(
        [*get_args(OutcomeTag), r"(accuracy|AUROC) [\d.]+%", r"[\d,]+ suspect labels", "error: .*"]
    )
)
_OUR_NAME = re.compile(r"\S+-\d{8}-\d{6}")
_NAME_FROM_THE_FORM = re.compile(
    "(Awesome|Ergonomic|Fantastic|Generic|Gorgeous|Handcrafted|Handmade|Incredible|Intelligent|"
    "Licensed|Practical|Refined|Rustic|Sleek|Small|Tasty|Unbranded)-[A-Z].{1,5}"
)
_NAME_WITH_HEADLINE = re.compile(r".* «(.*)»", re.DOTALL)
_MAX_HEADLINE = 300
_MAX_REASON_IN_TAG = 60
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
    """Name the run after its subject, unless somebody has named it. A retry keeps its name."""
    context = FlowRunContext.get()
    if not (context and context.flow and context.flow_run):
        return
    run = context.flow_run
    if run.deployment_id:
        is_unnamed = run.auto_scheduled or _is_random(run.name)
    else:
        is_unnamed = context.flow.flow_run_name is None
    if is_unnamed and not _OUR_NAME.fullmatch(run.name):
        slug = re.sub(r"[^\w.+]+", "-", subject)[:60].strip("-")
        update_run(run, name=f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}")


def _is_random(name: str) -> bool:
    """Prefect does not record who chose a name, but its form and its server each have a style."""
    words = name.split("-")
    lists: dict[str, Any] = dict(coolname_lists)
    known = {word for each in lists.values() for word in each.get("words", ())}
    is_from_server = len(words) == 2 and known.issuperset(words)
    return is_from_server or bool(_NAME_FROM_THE_FORM.fullmatch(name))


def show_headline(text: str) -> None:
    """Put the text in front of a deployed run's name, unless a script has chosen that name.

    The name is the only text on the first screen of a run's page. A graph fills the rest.
    """
    run = current_run()
    if not (run and run.deployment_id):
        return
    name = bare_name(run)
    with suppress(Exception):
        if _OUR_NAME.fullmatch(name) or _is_from_the_ui(run):
            update_run(run, name=f"{_shorten(text, _MAX_HEADLINE)} «{name}»")


def _is_from_the_ui(run: FlowRun) -> bool:
    """A form always gives the first state a message, if only an empty one. Clients give none."""
    states = call_prefect(lambda client: client.read_flow_run_states(run.id))
    return states[0].message is not None


def bare_name(run: FlowRun) -> str:
    """The run's name without its headline."""
    match = _NAME_WITH_HEADLINE.fullmatch(run.name)
    return match[1] if match else run.name


def run_url() -> str:
    """The address of this run's page. It is empty outside a run."""
    if flow_run.id is None:
        return ""
    ui = ui_address(get_current_settings().ui_url or "")
    return without_credentials(f"{ui}/runs/flow-run/{flow_run.id}")


def clear_outcome() -> None:
    """Remove the outcome of an earlier attempt, or of the run that this one was copied from."""
    run = current_run()
    if not run:
        return
    if _other_tags(run) != run.tags:
        update_run(run, tags=_other_tags(run))
    if run.run_count > 1:
        remove_page(_ERROR_PAGE, run.id)
        update_run(run, name=bare_name(run))


def tag_run(outcome: OutcomeTag, *, accuracy: float | None, auroc: float | None) -> None:
    """Tag the run with its outcome and the scores that it has, in place of any earlier ones."""
    scores = {"accuracy": accuracy, "AUROC": auroc}
    _replace_outcome(outcome, *(f"{k} {v:.1%}" for k, v in scores.items() if v is not None))


def tag_review(suspects: int) -> None:
    _replace_outcome(f"{suspects:,} suspect labels")


def _replace_outcome(*tags: str) -> None:
    run = current_run()
    if run:
        update_run(run, tags=[*_other_tags(run), *tags])


def show_failure(message: str) -> None:
    """Put the remedy in the run's title, the reason's start in a tag, and all in an artifact."""
    run = current_run()
    if not run:
        return
    printable = mask_passwords(message).encode(errors="backslashreplace").decode()
    reason, _, details = printable.strip().partition("\n")
    update_run(run, tags=[*run.tags, f"error: {_shorten(reason, _MAX_REASON_IN_TAG)}"])
    show_headline(remedy_first(reason))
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
