"""Progress of long work: a bar in a terminal, and otherwise a log line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

log = logging.getLogger(__name__)
_LINE_SECONDS, _BAR_SECONDS = 10, 0.2


class ProgressRate:
    """Counted from the first report, so that neither start-up nor a resume flatters the rate."""

    def __init__(self, total: int | None, unit: str) -> None:
        self._total, self._unit = total, unit
        self._first: tuple[float, int] | None = None

    def __call__(self, done: int) -> str:
        began, before = self._first = self._first or (time.monotonic(), done)
        text = f"{done:,}{f' of {self._total:,}' if self._total else ''} {self._unit}"
        if done > before and (seconds := time.monotonic() - began):
            rate = (done - before) / seconds
            text += f", {rate:,.{1 if rate < 100 else 0}f} a second"
            if self._total:
                text += f", {timedelta(seconds=round(max(0, self._total - done) / rate))} left"
        return text


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    before, after = (
        TextColumn(f"{{task.{k}}}", markup=False) for k in ("description", "fields[at]")
    )
    with Progress(before, BarColumn(), after, console=Console(stderr=True), transient=True) as bar:
        row = bar.add_task(title, total=total, at="")
        yield lambda done, text: bar.update(row, completed=done, at=text)


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount done so far."""
    pace, last, in_terminal = ProgressRate(total, unit), 0.0, sys.stderr.isatty()
    lines = nullcontext(lambda _, text: log.info(f"{title}: {text}"))
    with _bar(title, total) if in_terminal else lines as show:

        def report(done: int) -> None:
            nonlocal last
            if time.monotonic() - last >= (_BAR_SECONDS if in_terminal else _LINE_SECONDS):
                text = pace(done)
                if last or in_terminal:
                    show(done, text)
                last = time.monotonic()

        yield report
