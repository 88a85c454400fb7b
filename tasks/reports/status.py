"""Each model's health, as records, as the rows of a table, and as a page."""

from dataclasses import dataclass
from datetime import UTC, datetime

import humanize

from pixkiln.tasks.labels.audit import Audit
from pixkiln.tasks.reports.pages import bullet_list, escape_markdown, shorten, table


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """One model's health. A time is in ISO 8601, and None stands for never or not known."""

    name: str
    champion: int | None
    champion_since: str | None
    pending: int | None
    last_training: str | None
    last_training_state: str | None
    next_training: str | None
    last_prediction: str | None
    next_prediction: str | None
    review_share: float | None
    drift: list[str]
    audited_accuracy: float | None = None
    audit: Audit | None = None
    problems: list[str]


@dataclass(frozen=True, kw_only=True)
class StatusResult:
    """Each model's health. `problems` are those of the servers, which each model lists too."""

    models: list[ModelStatus]
    problems: list[str]

    @property
    def is_healthy(self) -> bool:
        return not (self.problems or any(model.problems for model in self.models))

    @property
    def summary(self) -> str:
        if not self.models:
            return "No model was found." if self.problems else "No model is registered yet."
        unhealthy = sum(bool(model.problems) for model in self.models)
        if unhealthy:
            return f"{unhealthy} of {len(self.models)} model(s) need attention."
        return "No model has a problem."


def timestamp(time: datetime | None) -> str | None:
    return time.astimezone(UTC).isoformat(timespec="seconds") if time else None


def clock_time(time: datetime) -> str:
    """A page is read later than it is written, so it cannot say "an hour ago"."""
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def status_table(result: StatusResult) -> list[list[str]]:
    """The first row has the headings. Times are counted from now."""
    rows = [
        ["model", "champion", "since", "pending", "trained", "next", "predicted", "next", "review"]
    ]
    for model in result.models:
        state = model.last_training_state
        cells = [
            model.name,
            model.champion,
            _from_now(model.champion_since),
            model.pending,
            _from_now(model.last_training)
            + (f" ({state})" if state and state != "Completed" else ""),
            _from_now(model.next_training),
            _from_now(model.last_prediction),
            _from_now(model.next_prediction),
            None if model.review_share is None else f"{model.review_share:.1%}",
        ]
        rows.append([str(cell or "-") for cell in cells])
    return rows


def problem_lines(result: StatusResult) -> list[str]:
    """A problem of the servers comes once, and not for each model."""
    return result.problems + [
        f"{model.name}: {problem}"
        for model in result.models
        for problem in model.problems
        if problem not in result.problems
    ]


def approval_lines(result: StatusResult) -> list[str]:
    return [
        f"{model.name}: Version {model.pending} waits for approval."
        for model in result.models
        if model.pending
    ]


def status_headline(result: StatusResult) -> str:
    return " ".join([result.summary, *approval_lines(result), *problem_lines(result)])


def audit_lines(result: StatusResult) -> list[str]:
    return [f"{model.name}: {model.audit.summary}" for model in result.models if model.audit]


def status_page(result: StatusResult) -> list[str]:
    blocks = [f"# {escape_markdown(result.summary)}", f"As of {clock_time(datetime.now(UTC))}."]
    if lines := problem_lines(result) + approval_lines(result) + audit_lines(result):
        blocks.append(bullet_list(lines))
    if result.models:
        headings, *rows = status_table(result)
        rows = [[shorten(name), *cells] for name, *cells in rows]
        blocks.append(table([heading.capitalize() for heading in headings], rows))
    return blocks


def _from_now(time: str | None) -> str:
    if time is None:
        return ""
    delta = datetime.now(UTC) - datetime.fromisoformat(time)
    words = humanize.naturaldelta(delta)
    return f"{words} ago" if delta.total_seconds() >= 0 else f"in {words}"
