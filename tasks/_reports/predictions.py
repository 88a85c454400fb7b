"""A prediction run's page."""

from pixkiln.tasks._inference.publishing import PredictionReport
from pixkiln.tasks._reports.pages import escape_markdown, table

_MOST_CLASSES, _MOST_IMAGES = 50, 20


def predictions_page(report: PredictionReport, model: str) -> list[str]:
    r, mixes = report.result, report.mixes
    counts = [f"{count:,}" for count in (r.listed, r.scored, r.reused, r.ignored, r.failed)]
    speed = f"{r.images_per_second:,.1f}" if r.images_per_second else "-"
    blocks = [
        f"# Predictions of {escape_markdown(model)}",
        *(f"**Drift.** {escape_markdown(line)}" for line in r.drift),
        table(("Listed", "Scored", "Reused", "Ignored", "Failed", "Images/s"), [[*counts, speed]]),
        f"The rows are in {escape_markdown(r.output)}.",
    ]
    if mixes:
        names = {name for mix in mixes.values() for name in mix.labels}
        largest = sorted(names, key=lambda n: (-max(m.share(n) for m in mixes.values()), n))
        rows = [
            ("Images", *(f"{mix.count:,}" for mix in mixes.values())),
            ("Mean confidence", *(f"{mix.confidence:.1%}" for mix in mixes.values())),
            *((n, *(f"{m.share(n):.1%}" for m in mixes.values())) for n in largest[:_MOST_CLASSES]),
        ]
        unsure = [(row.path, row.label, f"{row.confidence:.1%}") for row in report.least_sure]
        blocks += [
            "## What the model answered",
            table(("", *(title.capitalize() for title in mixes)), rows),
            "## Least confident",
            f"Fill in the labels of these {len(unsure)} in {escape_markdown(r.to_label)}.",
            table(("Image", "Guess", "Confidence"), unsure[:_MOST_IMAGES]),
        ]
    return blocks
