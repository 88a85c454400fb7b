"""A train run's report. Its first screen says how good the model is, and if it was promoted."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from pixkiln.model_zoo.card import ModelCard, read_card
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import manifest
from pixkiln.tasks.data.prepared import Dataset, load_images
from pixkiln.tasks.evaluation.evaluation import TEST_SPLIT, Predictions
from pixkiln.tasks.evaluation.gate import Comparison, Verdict
from pixkiln.tasks.evaluation.scores import ScoredImage, Scores
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.results import read_result
from pixkiln.tasks.jobs.usage import job_usage, read_curves
from pixkiln.tasks.planning.time_limit import Speeds
from pixkiln.tasks.registry.address import browser_address
from pixkiln.tasks.registry.version import ModelVersion
from pixkiln.tasks.reports.confidence import confidence_sections, refutation_caveat
from pixkiln.tasks.reports.mistakes import (
    Mistake,
    confusion_section,
    drawn_classes,
    mistaken_classes,
    mistakes_section,
    with_heat_maps,
)
from pixkiln.tasks.reports.pages import (
    escape_markdown,
    files_by_reason,
    inline_image,
    one_row_table,
)
from pixkiln.tasks.reports.recall import recall_section, recall_table
from pixkiln.tasks.reports.scores import (
    class_section,
    full_names_section,
    headline_table,
    score_caveats,
    weakest_classes,
)
from pixkiln.tasks.reports.selection import selection_section

_MAX_MISTAKES_SHOWN = 12
_MAX_SKIPPED_SHOWN = 20


def report_title(version: ModelVersion, verdict: Verdict) -> str:
    if verdict.promoted:
        outcome = "is the champion"
    elif verdict.pending:
        outcome = "waits for approval"
    elif version.was_promoted:
        outcome = "is no longer the champion"
    else:
        outcome = "was not promoted"
    return f"{version.name} version {version.number} {outcome}"


def training_page(
    job: Job,
    model: Path,
    data: Dataset,
    scores: Scores,
    predictions: Predictions,
    version: ModelVersion,
    verdict: Verdict,
    limits: Limits,
    speeds: Speeds | None = None,
) -> list[str]:
    entries = list(manifest.read_manifest(data.folder / manifest.MANIFEST_FILE))
    card = read_card(model)
    recipe = card.provenance["recipe"]
    mistakes = with_heat_maps(model, _most_confident_mistakes(predictions, entries, data, limits))

    blocks = [
        f"# {escape_markdown(report_title(version, verdict))}",
        f"{escape_markdown(verdict.reason)} {_mlflow_link(version)}",
        headline_table(scores),
        *recall_table(scores),
        *refutation_caveat(card),
        *score_caveats(scores, card.classes),
    ]
    if verdict.comparison:
        blocks.append(_comparison_table(version, verdict.comparison))
    if speeds:
        blocks.append(_speed_table(speeds))
    blocks += _job_section(job, recipe)
    blocks += selection_section(card, job.id)
    blocks += class_sections(scores, list(predictions.values()), mistakes, card)
    blocks += _data_section(job, data, recipe)
    blocks += _skipped_files_section(entries)
    return blocks


def class_sections(
    scores: Scores,
    images: Sequence[ScoredImage],
    mistakes: Sequence[Mistake],
    card: ModelCard | None = None,
) -> list[str]:
    """The sections that show where the model is wrong, and the full names of their classes."""
    classes = weakest_classes(scores) + mistaken_classes(mistakes)
    confusion = []
    if not scores.multi_label:  # Among several labels, no one class is taken for another.
        classes += drawn_classes(scores, images)
        confusion = confusion_section(scores, images)
    return [
        *confusion,
        *class_section(scores),
        *recall_section(scores, images, card),
        *confidence_sections(scores, images, card),
        *mistakes_section(scores, mistakes),
        *full_names_section(scores, classes),
    ]


def _mlflow_link(version: ModelVersion) -> str:
    server = browser_address()
    if not server.startswith("http"):
        return f"In MLflow it is {escape_markdown(version.uri)}."
    server_url = quote(server, safe=":/[]")
    url = f"{server_url}/#/models/{quote(version.name)}/versions/{version.number}"
    return f"[Open version {version.number} in MLflow]({url})"


def _comparison_table(version: ModelVersion, comparison: Comparison) -> str:
    gain = 100 * (comparison.candidate - comparison.champion)
    gain_low = 100 * comparison.gain_low
    gain_high = 100 * comparison.gain_high
    return one_row_table(
        {
            f"On {comparison.count:,} images new to both": comparison.metric,
            f"Champion, version {comparison.champion_version}": f"{comparison.champion:.2%}",
            f"Candidate, version {version.number}": f"{comparison.candidate:.2%}",
            "Gain in points (95% interval)": f"{gain:+.2f} ({gain_low:+.2f} to {gain_high:+.2f})",
        }
    )


def _speed_table(speeds: Speeds) -> str:
    cells = {"Prediction speed": "images/s of the network, on this worker's CPU"}
    if speeds.champion:
        cells["Champion"] = f"{speeds.champion:,.1f}"
    cells["Candidate"] = f"{speeds.candidate:,.1f}"
    if speeds.champion:
        cells["Ratio"] = f"{speeds.candidate / speeds.champion:.1f} times"
    return one_row_table(cells)


def _job_section(job: Job, recipe: dict[str, Any]) -> list[str]:
    """The time and resources that the job used, and its learning curves."""
    from pixkiln.tasks.reports import figures  # Imports matplotlib.

    result = read_result(job.folder)
    if not result.kept_epoch:
        usage = {"Training": f"{result.train_seconds:,.0f} s", **job_usage(job).formatted()}
        method = "The backbone is frozen, and the head was fitted to its features."
        return ["## Training", method, one_row_table(usage)]
    usage = {
        "Training": f"{result.train_seconds:,.0f} s",
        "Epoch kept": f"{result.kept_epoch:.3g} of {_epochs_planned(job, recipe)}",
        **job_usage(job).formatted(),
    }
    png = figures.learning_curves(read_curves(job), 1 / result.steps_per_epoch)
    return ["## Training", one_row_table(usage), inline_image("Learning curves", png)]


def _epochs_planned(job: Job, recipe: dict[str, Any]) -> str:
    has_time_limit = "time_limit" in job.record.settings
    return "those that fit the time limit" if has_time_limit else f"{recipe['epochs']:g}"


def _most_confident_mistakes(
    predictions: Predictions, entries: list[manifest.Entry], data: Dataset, limits: Limits
) -> list[Mistake]:
    digests = [digest for digest, image in predictions.items() if image.label != image.predicted]
    if not digests:
        return []
    digests.sort(key=lambda digest: -predictions[digest].certainty)

    file_names = {entry.digest: entry.file.name for entry in manifest.used(entries)}
    test_images, test_digests = load_images(data, TEST_SPLIT, data.preprocessing, limits)
    mistakes = []
    for digest in digests[:_MAX_MISTAKES_SHOWN]:
        position = test_digests.index(digest)
        pixels = test_images.take(np.array([position]))[0]
        mistakes.append(Mistake(predictions[digest], file_names[digest], pixels))
    return mistakes


def _data_section(job: Job, data: Dataset, recipe: dict[str, Any]) -> list[str]:
    description = (
        f"{data.title}, at {data.preprocessing.size} px, for {recipe['network']} with the "
        f"recipe {recipe['name']}, in job {job.id}."
    )
    counts = {name.capitalize(): f"{count:,}" for name, count in data.counts.items()}
    return ["## Data", escape_markdown(description), one_row_table(counts), *_stored_labels(data)]


def _stored_labels(data: Dataset) -> list[str]:
    stored = data.stored_labels
    cells = {
        "Stored labels used": stored.used,
        "New images": stored.added,
        "Corrections of the dataset": stored.relabelled,
        "In the test split": stored.tested,
        "Left out": stored.left_out,
    }
    row = {title: f"{count:,}" for title, count in cells.items()}
    return [one_row_table(row)] if stored.used or stored.left_out else []


def _skipped_files_section(entries: list[manifest.Entry]) -> list[str]:
    rows = [(entry.file.name, entry.reason) for entry in entries if entry.status == "skipped"]
    if not rows:
        return []
    blocks = ["## Skipped files", *files_by_reason(rows[:_MAX_SKIPPED_SHOWN])]
    if len(rows) > _MAX_SKIPPED_SHOWN:
        blocks.append(f"The manifest has the other {len(rows) - _MAX_SKIPPED_SHOWN:,}.")
    return blocks
