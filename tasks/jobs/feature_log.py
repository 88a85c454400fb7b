"""Showing the progress of the features that `head_only` and the probe compute, and of its fit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pixkiln.model_zoo.events import Event
from pixkiln.tasks.runtime.progress import progress

log = logging.getLogger(__name__)

OnEvent = Callable[[Event], None]
_ENDS_OF_THE_PHASE = ("start", "note", "failure")


@contextmanager
def show_feature_progress(on_event: OnEvent) -> Iterator[OnEvent]:
    """Yield a function that shows this progress, and passes every event on to `on_event`."""
    display = ExitStack()
    report: Callable[[int], None] | None = None

    def show(event: Event) -> None:
        nonlocal report
        if event["kind"] in _ENDS_OF_THE_PHASE:
            display.close()  # A terminal can show only one bar, and that of training comes next.
            report = None
        elif event["kind"] == "features" and not event.get("replayed"):
            if report is None or event["done"] == 0:  # Each attempt computes them anew.
                display.close()
                total = event["total"]
                log.info(f"Computing the features of {total:,} images.")
                report = display.enter_context(progress("Computing features", total, "images"))
            report(event["done"])
        elif event["kind"] == "fitting" and not event.get("replayed"):
            if report is None:
                fitting = progress("Fitting the head", event["total"], "steps")
                report = display.enter_context(fitting)
            report(event["done"])
        on_event(event)

    with display:
        yield show
