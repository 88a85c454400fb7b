"""The name and the tags that a run shows at the top of its page and in the list of runs."""

import random
import re
import time
from contextlib import suppress
from typing import Any

import coolname
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from pixkiln.tasks._prefect.client import client_without_retries

_OUTCOME_TAG = re.compile(r"promoted|rejected|accuracy [\d.]+%")
_GENERATED_SHAPE = re.compile(r"(?:[a-z]+-){1,2}(?P<noun>[a-z]+)")
_MAX_DRAWS = 20_000


def name_run(subject: str) -> None:
    """Replace a name that Prefect generated. A user's name stays, and so does a retried run's."""
    run = _current_run()
    if run and is_generated_name(run.name):
        slug = re.sub(r"[^\w.+]+", "-", subject)[:60].strip("-")
        _update_run(run, name=f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}")


def tag_run(*, promoted: bool, accuracy: float) -> None:
    """Tag the run with its outcome, in place of any tags that it copied from an earlier run."""
    run = _current_run()
    if run:
        other_tags = [tag for tag in run.tags if not _OUTCOME_TAG.fullmatch(tag)]
        verdict = "promoted" if promoted else "rejected"
        _update_run(run, tags=[*other_tags, verdict, f"accuracy {accuracy:.1%}"])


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


def _current_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


def _update_run(run: FlowRun, **fields: Any) -> None:
    """A failure here must not fail the run: its report has the same facts."""
    with suppress(Exception), client_without_retries() as client:
        client.update_flow_run(run.id, **fields)
        for name, value in fields.items():
            setattr(run, name, value)
