"""The name and the tags that head a run's page, and its line in the list of runs."""

import re
import time
from contextlib import suppress
from importlib.resources import files
from typing import Any

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from pixkiln.tasks._steps import without_retries

_OUR_TAG = re.compile(r"promoted|rejected|accuracy [\d.]+%")


def _is_made_up(name: str) -> bool:
    """Prefect's own are an adjective and an animal."""
    lists = (files("coolname") / "data" / f"animal{k}.txt" for k in ("", "_breed", "_legendary"))
    found = re.fullmatch(r"(?:[a-z]+-){1,2}([a-z]+)", name)
    with suppress(OSError):  # Another version of coolname may keep its words elsewhere.
        return bool(found and any(found[1] in words.read_text().split() for words in lists))
    return False


def _current_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


def _update(run: FlowRun, **fields: Any) -> None:
    """No run fails for its heading: the report says the same."""
    with suppress(Exception), without_retries(), get_client(sync_client=True) as client:
        client.update_flow_run(run.id, **fields)
        for name, value in fields.items():
            setattr(run, name, value)


def name_run(subject: str) -> None:
    """A name that somebody gave stays, and so does a retried run's."""
    if (run := _current_run()) and _is_made_up(run.name):
        words = re.sub(r"[^\w.+]+", "-", subject)[:60].strip("-")
        _update(run, name=f"{words}-{time.strftime('%Y%m%d-%H%M%S')}")


def tag_run(*, promoted: bool, accuracy: float) -> None:
    """A run that the UI has copied from another comes with that one's tags, which must go."""
    if run := _current_run():
        ours = "promoted" if promoted else "rejected", f"accuracy {accuracy:.1%}"
        _update(run, tags=[*(tag for tag in run.tags if not _OUR_TAG.fullmatch(tag)), *ours])
