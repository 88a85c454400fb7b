"""A prediction run's page."""

from pixkiln.model_zoo.card import DECISIONS
from pixkiln.tasks.prediction.drift import ClassDistribution
from pixkiln.tasks.prediction.heat_map_files import HeatMapFiles
from pixkiln.tasks.prediction.publishing import PredictionReport
from pixkiln.tasks.prediction.rows import PredictResult
from pixkiln.tasks.reports.pages import (
    escape_markdown,
    files_by_reason,
    inline_photo,
    one_row_table,
    shorten,
    table,
)

_MAX_CLASSES_SHOWN = 50
_MAX_IMAGES_SHOWN = 20
_MAX_CLASS_WIDTH = 60


def predictions_page(report: PredictionReport, model_title: str) -> list[str]:
    result = report.result
    other_versions = describe_other_versions(result)
    title = report.model_name if other_versions else model_title
    blocks = [f"# Predictions of {escape_markdown(title)}"]
    if other_versions:
        blocks.append(f"**Other versions.** {escape_markdown(other_versions)}")
    for finding in result.drift:
        blocks.append(f"**Drift.** {escape_markdown(finding)}")
    if not (result.scored or result.failed):
        blocks.append("There was no new image.")
    blocks.append(_counts_table(result))
    blocks.append(f"The predictions are in {escape_markdown(result.output)}.")
    if result.dropped:
        blocks.append(f"**Dropped.** {escape_markdown(describe_dropped(result))}")
    if result.versions:
        rows = [(version, f"{count:,}") for version, count in _largest_first(result.versions)]
        blocks += ["## Rows by version", table(("Model version", "Rows"), rows)]
    if report.failures:
        blocks += _failures_section(report)
    if report.distributions:
        blocks += _decisions_section(report.distributions) if result.decisions else []
        blocks += _distribution_section(report.distributions)
        blocks += _to_label_section(report)
    return blocks


def heat_maps_page(files: HeatMapFiles) -> list[str]:
    rows = [
        (inline_photo("Heat map", example.picture), shorten(example.label), example.path)
        for example in files.examples
    ]
    blocks = [
        "# Heat maps",
        f"{files.written:,} were written and {files.kept:,} were up to date, in "
        f"{escape_markdown(files.folder)}. Red marks the regions that contribute most to the "
        "label.",
    ]
    return [*blocks, table(("Heat map", "Label", "Image"), rows)] if rows else blocks


def describe_dropped(result: PredictResult) -> str:
    return (
        f"{result.dropped:,} row(s) were removed from the output, because their files were "
        "removed, renamed, changed or scored again. "
        f"They are saved in {' and '.join(result.dropped_files)}."
    )


def describe_other_versions(result: PredictResult) -> str | None:
    """None if every row is of the version that the run used."""
    if result.versions.keys() <= {result.model_version}:
        return None
    counts = ", ".join(
        f"{count:,} row(s) of version {version}"
        for version, count in _largest_first(result.versions)
    )
    return (
        f"This run used version {result.model_version}, but the output has {counts}. To score "
        f"every image with version {result.model_version}, start a new run with rescore turned on "
        "in the form, or add --rescore to the command. The replaced rows are saved."
    )


def _largest_first(counts: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _counts_table(result: PredictResult) -> str:
    speed = f"{result.images_per_second:,.1f}" if result.images_per_second else "-"
    return one_row_table(
        {
            "Listed": f"{result.listed:,}",
            "Scored": f"{result.scored:,}",
            "Reused": f"{result.reused:,}",
            "Ignored": f"{result.ignored:,}",
            "Failed": f"{result.failed:,}",
            "Images/s": speed,
        }
    )


def _failures_section(report: PredictionReport) -> list[str]:
    blocks = ["## Failed files"]
    if len(report.failures) < report.result.failed:
        blocks.append(
            f"These are {len(report.failures)} of {report.result.failed:,}. In the output, each "
            "has the status `error` and its reason."
        )
    return blocks + files_by_reason(report.failures.items())


def _decisions_section(distributions: dict[str, ClassDistribution]) -> list[str]:
    columns = {title: column for title, column in distributions.items() if column.decisions}
    rows = []
    for decision in DECISIONS:
        cells = [
            f"{column.decisions.get(decision, 0):,} ({column.decision_share(decision):.1%})"
            for column in columns.values()
        ]
        rows.append([decision, *cells])
    return ["## Decisions", table(["", *(title.capitalize() for title in columns)], rows)]


def _distribution_section(distributions: dict[str, ClassDistribution]) -> list[str]:
    """A table with a column for each distribution, and a row for each of the largest classes."""
    columns = list(distributions.values())

    def largest_share(name: str) -> float:
        return max(column.share(name) for column in columns)

    names = {name for column in columns for name in column.labels}
    largest_first = sorted(names, key=lambda name: (-largest_share(name), name))

    header = ["", *(title.capitalize() for title in distributions)]
    rows = [
        ["Images", *(f"{column.count:,}" for column in columns)],
        ["Mean confidence", *(f"{column.confidence:.1%}" for column in columns)],
    ]
    for name in largest_first[:_MAX_CLASSES_SHOWN]:
        shares = [f"{column.share(name):.1%}" for column in columns]
        rows.append([shorten(name, _MAX_CLASS_WIDTH), *shares])

    blocks = ["## Predicted classes"]
    if len(names) > _MAX_CLASSES_SHOWN:
        blocks.append(f"The {_MAX_CLASSES_SHOWN} largest of {len(names):,} classes.")
    return [*blocks, table(header, rows)]


def _to_label_section(report: PredictionReport) -> list[str]:
    # The path comes last, where its length cannot push another column off the screen.
    rows = []
    for row in report.to_label[:_MAX_IMAGES_SHOWN]:
        rows.append((f"{row.confidence:.1%}", shorten(row.label or ""), row.path))
    result = report.result
    return [
        "## Images to label",
        f"These are {len(rows)} of {len(report.to_label)} uncertain and varied images. Fill in "
        f"their labels in {escape_markdown(result.to_label)}, or import "
        f"{escape_markdown(result.label_studio_tasks)} into Label Studio. Then give that table, "
        "or Label Studio's export, to train as `extra_dataset`.",
        table(("Confidence", "Predicted", "Image"), rows),
    ]
