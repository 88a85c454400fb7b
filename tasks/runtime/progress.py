"""Progress of long work: a bar in a terminal, and otherwise a log line every few seconds."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger(__name__)
_LOG_INTERVAL_SECONDS = 10
_BAR_INTERVAL_SECONDS = 0.2

_Display = Callable[[int, str], None]
"""Takes the amount done, and its description from `ProgressRate`."""


class ProgressRate:
    """Describes progress, as in "550 of 1,000 steps, 5.0 a second, 0:01:30 left".

    The rate is measured from the first call, so it includes neither the start-up time nor the
    work that was done before a resume.
    """

    def __init__(self, total: int | None, unit: str) -> None:
        self._total = total
        self._unit = unit
        self._start_time: float | None = None
        self._done_at_start = 0

    def __call__(self, done: int) -> str:
        if self._start_time is None:
            self._start_time = time.monotonic()
            self._done_at_start = done
        amount = f"{done:,} of {self._total:,}" if self._total else f"{done:,}"
        text = f"{amount} {self._unit}"
        if done <= self._done_at_start:
            return text
        seconds = time.monotonic() - self._start_time
        if not seconds:
            return text
        rate = (done - self._done_at_start) / seconds
        decimals = 1 if rate < 100 else 0
        text += f", {rate:,.{decimals}f} a second"
        if self._total:
            seconds_left = round(max(0, self._total - done) / rate)
            text += f", {timedelta(seconds=seconds_left)} left"
        return text


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount done so far. It is cheap to call for every item."""
    describe = ProgressRate(total, unit)
    in_terminal = sys.stderr.isatty()
    interval = _BAR_INTERVAL_SECONDS if in_terminal else _LOG_INTERVAL_SECONDS
    display = _progress_bar(title, total) if in_terminal else _log_lines(title)
    last_update = 0.0

    with display as show:

        def report(done: int) -> None:
            nonlocal last_update
            if time.monotonic() - last_update < interval:
                return
            text = describe(done)
            if in_terminal or last_update:  # The first report is not logged: short work is silent.
                show(done, text)
            last_update = time.monotonic()

        yield report


@contextmanager
def _log_lines(title: str) -> Iterator[_Display]:
    yield lambda _, text: log.info(f"{title}: {text}")


@contextmanager
def _progress_bar(title: str, total: int | None) -> Iterator[_Display]:
    # Imports rich, which only a terminal needs.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total, status="")
        yield lambda done, text: bar.update(task, completed=done, status=text)
