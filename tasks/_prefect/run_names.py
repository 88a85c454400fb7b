"""The name and the tags that a run shows at the top of its page and in the list of runs."""

import random
import re
import textwrap
import time
from contextlib import suppress
from typing import Any, Literal, get_args

import coolname
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from pixkiln.tasks._prefect.artifacts import publish_page, remove_page
from pixkiln.tasks._prefect.client import call_prefect
from pixkiln.tasks._reports.pages import escape_markdown
from pixkiln.tasks._system.failures import mask_passwords

OutcomeTag = Literal["promoted", "rejected", "not promoted", "former champion"]

_OUTCOME_TAG = re.compile("|".join([*get_args(OutcomeTag), r"accuracy [\d.]+%", "error: .*"]))
_OUR_NAME = re.compile(r"\S+-\d{8}-\d{6}")
_FAILED = " failed: "
_GENERATED_SHAPE = re.compile(r"(?:[a-z]+-){1,2}(?P<noun>[a-z]+)")
_MAX_DRAWS = 20_000
_MAX_REASON_IN_NAME = 300
_MAX_REASON_IN_TAG = 60  # Prefect's UI hides all tags if one of them does not fit.
_ERROR_PAGE = "error"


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
