"""The pages of an evaluate run and of a compare run."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.comparison import CompareResult, Difference
from pixkiln.tasks.evaluation.detection import NO_ANOMALIES
from pixkiln.tasks.evaluation.gate import describe_images
from pixkiln.tasks.evaluation.scores import ScoredImage, Scores
from pixkiln.tasks.reports.confidence import confidence_sections, decisions_table, refutation_caveat
from pixkiln.tasks.reports.pages import (
    escape_markdown,
    inline_photo,
    one_row_table,
    shorten,
    shown_label,
    table,
)
from pixkiln.tasks.reports.recall import recall_section, recall_table
from pixkiln.tasks.reports.scores import (
    class_section,
    full_names_section,
    headline_table,
    score_caveats,
    weakest_classes,
)

_MAX_CLASSES_SHOWN = 100
_MAX_PICTURES = 16
_MAX_PATH_WIDTH = 40


def evaluation_page(
    title: str, scores: Scores, card: ModelCard, skipped_files: int, images: Sequence[ScoredImage]
) -> list[str]:
    """Without `images`, the page has no figures."""
    caveats = [*refutation_caveat(card), *score_caveats(scores, card.classes)]
    if skipped_files:
        caveats.append(
            f"**Skipped.** {skipped_files:,} file(s) of the dataset could not be used. "
            "`pixkiln inspect` gives the reasons."
        )
    confidence = confidence_sections(scores, images, card) if images else decisions_table(scores)
    return [
        f"# {escape_markdown(title)}",
        headline_table(scores),
        *recall_table(scores),
        *caveats,
        *class_section(scores),
        *recall_section(scores, images, card),
        *confidence,
        *full_names_section(scores, weakest_classes(scores)),
    ]


def comparison_title(result: CompareResult) -> str:
    return f"{result.candidate} against {result.baseline}"


def describe_comparison(result: CompareResult) -> str:
    low, high = result.interval
    if result.metric == "specificity":  # A detector that never raises an alarm would win.
        finding = f"{NO_ANOMALIES} On false alarms alone"
    elif result.metric == "recall":
        finding = "No image is a good one, so nothing is known about false alarms. On misses alone"
    elif low > 0:
        finding = "The candidate is better"
    elif high < 0:
        finding = "The candidate is worse"
    else:
        finding = "Neither is clearly better"
    return (
        f"{finding}: {result.metric} {result.candidate_score:.2%} against "
        f"{result.baseline_score:.2%} on {describe_images(result.count, result.groups)} "
        f"(gain {_points(result.gain)} points, 95% interval {_points(low)} to {_points(high)})."
    )


def comparison_caveats(result: CompareResult) -> list[str]:
    caveats = []
    if result.left_out:
        caveats.append(
            f"Left out {result.left_out:,} image(s) that at least one model was trained on."
        )
    if result.near_duplicates:
        caveats.append(
            f"Left out {result.near_duplicates:,} image(s) with a near-duplicate, or another image "
            "of their group, that at least one model was trained on."
        )
    if result.duplicates:
        caveats.append(
            f"{result.duplicates:,} file(s) are duplicates of others. Each image counts once."
        )
    return caveats


def class_table(result: CompareResult) -> list[list[str]]:
    """A row of headings, and then a row for each class."""
    rows = [["Class", "Images", "Baseline recall", "Candidate recall", "Gain", "Gain in F1"]]
    for name, change in list(result.per_class.items())[:_MAX_CLASSES_SHOWN]:
        recalls = (f"{change['baseline_recall']:.1%}", f"{change['candidate_recall']:.1%}")
        gains = (_points(change["recall_gain"]), _points(change["f1_gain"]))
        rows.append([shorten(name), f"{change['count']:,}", *recalls, *gains])
    return rows


def comparison_page(
    result: CompareResult, differences: Sequence[Difference], data: Dataset
) -> list[str]:
    header, *rows = class_table(result)
    counts = {
        "Baseline": f"{result.baseline_score:.2%}",
        "Candidate": f"{result.candidate_score:.2%}",
        "Images": f"{result.count:,}",
        "Fixed": f"{result.fixed:,}",
        "Broken": f"{result.broken:,}",
    }
    sections = {
        "Broken: only the baseline is right": [item for item in differences if item.is_broken],
        "Fixed: only the candidate is right": [item for item in differences if item.is_fixed],
        "Both are wrong, in different ways": [
            item for item in differences if not (item.is_broken or item.is_fixed)
        ],
    }
    blocks = [
        f"# {escape_markdown(comparison_title(result))}",
        escape_markdown(describe_comparison(result)),
        one_row_table(counts),
        escape_markdown(
            " ".join([f"The images are from {data.title}.", *comparison_caveats(result)])
        ),
        "## Classes",
        f"{len(rows)} of {len(result.per_class):,} classes, with the largest drop in recall "
        "first. Gains are in percentage points.",
        table(header, rows),
    ]
    for heading, images in sections.items():
        if images:
            shown = images[:_MAX_PICTURES]
            count = f"{len(shown)} of {len(images):,} images, by the candidate's confidence."
            blocks += [f"## {heading}", count, _picture_table(shown, data)]
    return blocks


def _picture_table(differences: Sequence[Difference], data: Dataset) -> str:
    digests = prepared.split_digests(data, *SPLITS)
    images = prepared.split_images(data, *SPLITS)
    kind = label_kind(data)

    def predicted(image: ScoredImage) -> str:
        return f"{shown_label(image.predicted, kind)} ({image.certainty:.0%})"

    rows = []
    for item in differences:
        (pixels,) = images.take(np.array([digests.index(item.entry.digest)]))
        picture = inline_photo("Thumbnail", Image.fromarray(pixels))
        label = shown_label(item.baseline.label, kind)
        path = shorten(item.entry.file.name, _MAX_PATH_WIDTH)
        rows.append((picture, label, predicted(item.baseline), predicted(item.candidate), path))
    return table(("Image", "Label", "Baseline", "Candidate", "File"), rows)


def _points(share: float) -> str:
    return f"{100 * share:+.2f}"
