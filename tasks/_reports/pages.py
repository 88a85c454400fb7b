"""Markdown artifacts. A page that cannot be published never fails a run."""

import logging
import re
from collections.abc import Iterable, Sequence

from prefect.artifacts import create_markdown_artifact

from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._models.scoring import Scores
from pixkiln.tasks._steps import without_retries
from pixkiln.tasks._tracking.gate import Verdict
from pixkiln.tasks._tracking.version import Version

log = logging.getLogger(__name__)
_MOST_CLASSES = 100


def as_text(value: object) -> str:
    """Character references, so that a name is never read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>&|~#!:@\n\r]", lambda found: f"&#{ord(found[0])};", str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([as_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish_scores(scores: Scores) -> None:
    worst = sorted(scores.per_class.items(), key=lambda item: item[1]["f1"])[:_MOST_CLASSES]
    rows = [
        (name, f"{c['count']:,}", *(f"{c[key]:.1%}" for key in ("precision", "recall", "f1")))
        for name, c in worst
    ]
    publish_page(
        "scores",
        _headline(scores),
        f"Weakest first: {len(rows)} of {len(scores.per_class)} classes.",
        table(("Class", "Images", "Precision", "Recall", "F1"), rows),
    )


def publish_verdict(version: Version, verdict: Verdict, scores: Scores, data: Dataset) -> None:
    outcome = "is the champion" if verdict.promoted else "was not promoted"
    publish_page(
        "verdict",
        f"# {as_text(version.name)} version {version.number} {outcome}",
        as_text(verdict.reason),
        _headline(scores),
        f"Data: {as_text(data.title)}",
        table(
            [key.capitalize() for key in data.counts], [[f"{n:,}" for n in data.counts.values()]]
        ),
    )


def _headline(scores: Scores) -> str:
    figures = (scores.accuracy, scores.top5_accuracy, scores.macro_f1)
    row = [*(f"{figure:.2%}" for figure in figures), f"{scores.count:,}"]
    return table(("Accuracy", "Top-5", "Macro-F1", "Test images"), [row])


def publish_page(key: str, *blocks: str) -> None:
    try:
        with without_retries():
            create_markdown_artifact("\n\n".join(blocks), key=key)
    except Exception as error:
        log.warning(f"Could not publish the {key} page: {error}")
