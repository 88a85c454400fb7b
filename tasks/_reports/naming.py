"""The name and the tags that head a run's page, and its line in the list of runs."""

import re
import time
from contextlib import suppress
from importlib.resources import files

from prefect import get_client
from prefect.context import FlowRunContext

from pixkiln.tasks._steps import without_retries

_OUR_TAG = re.compile(r"promoted|rejected|accuracy [\d.]+%")


def _is_made_up(name: str) -> bool:
    """Prefect's own are an adjective and an animal."""
    lists = (files("coolname") / "data" / f"animal{k}.txt" for k in ("", "_breed", "_legendary"))
    found = re.fullmatch(r"(?:[a-z]+-){1,2}([a-z]+)", name)
    return bool(found and any(found[1] in words.read_text().split() for words in lists))


def name_run(subject: str) -> None:
    """A name that somebody gave stays, and so does a retried run's."""
    context = FlowRunContext.get()
    with suppress(Exception):  # The old name does no harm.
        if context and (run := context.flow_run) and _is_made_up(run.name):
            words = re.sub(r"[^\w.+]+", "-", subject)[:60].strip("-")
            name = f"{words}-{time.strftime('%Y%m%d-%H%M%S')}"
            with without_retries(), get_client(sync_client=True) as client:
                client.set_flow_run_name(run.id, name)
            run.name = name


def tag_run(*, promoted: bool, accuracy: float) -> None:
    """A run that the UI has copied from another comes with that one's tags, which must go."""
    context = FlowRunContext.get()
    with suppress(Exception):  # The report says the same.
        if context and (run := context.flow_run):
            tags = [tag for tag in run.tags if not _OUR_TAG.fullmatch(tag)]
            tags += ["promoted" if promoted else "rejected", f"accuracy {accuracy:.1%}"]
            with without_retries(), get_client(sync_client=True) as client:
                client.update_flow_run(run.id, tags=tags)
