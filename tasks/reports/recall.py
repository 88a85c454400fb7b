"""The parts of a page that show a target recall: missed cases against false alarms."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import ModelCard, RecallTarget
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.tasks.evaluation.scores import ScoredImage, Scores
from pixkiln.tasks.reports.pages import escape_markdown, inline_image, shorten, table
from pixkiln.tasks.reports.scores import format_with_interval

_MAX_FIGURES = 8


def describe_target(target: RecallTarget) -> str:
    """A sentence or two for the log and the report."""
    text = (
        f'For a recall of {100 * target.recall:g}%, an image is "{target.label}" from a '
        f"probability of {100 * target.threshold:.3g}%. That finds {target.held_out_recall:.1%} "
        f"of its {target.held_out_cases:,} held-out images."
    )
    if target.is_supported:
        return text
    return (
        f"{text} This does not support the target: an image has one label, and the classes with a "
        "target take images from each other. Lower or drop a target, or merge those classes."
    )


def recall_table(scores: Scores) -> list[str]:
    """For the first screen of a page. Empty without a target recall."""
    rows = []
    for name, found in scores.target_recall.items():
        independent = scores.per_class[name]["effective_count"] if found["cases"] else 0
        others = scores.count - found["cases"]
        rows.append(
            [
                shorten(name),
                f"{100 * found['target']:g}%{', refuted' if found['is_refuted'] else ''}",
                format_with_interval(found["recall"] or 0, independent),
                f"{found['missed']:,} of {found['cases']:,}",
                f"{found['false_alarms']:,} of {others:,} ({found['false_alarm_rate'] or 0:.1%})",
            ]
        )
    header = ("Class", "Target recall", "Recall (95% interval)", "Missed cases", "False alarms")
    return [table(header, rows)] if rows else []


def recall_section(
    scores: Scores, images: Sequence[ScoredImage], card: ModelCard | None
) -> list[str]:
    from pixkiln.tasks.reports import figures  # Imports matplotlib.

    if card is None or not scores.target_recall or not images:
        return []
    accuracy = sum(image.label == image.most_probable for image in images) / len(images)
    blocks = [
        "## Missed cases and false alarms",
        f"False alarms count as mistakes, so accuracy is {scores.accuracy:.1%}. Without a target "
        f"recall it would be {accuracy:.1%}.",
    ]
    for number, target in enumerate(card.recall_targets):
        blocks.append(escape_markdown(describe_target(target)))
        found = scores.target_recall[target.label]
        recall, false_alarm_rate = found["recall"], found["false_alarm_rate"]
        if recall is not None and false_alarm_rate is not None and number < _MAX_FIGURES:
            png = figures.misses_by_false_alarms(
                misses_by_false_alarms(images, target.label),
                (false_alarm_rate, 1 - recall),
                1 - target.recall,
            )
            blocks.append(inline_image("Missed cases against false alarms", png))
    return blocks


def misses_by_false_alarms(images: Sequence[ScoredImage], name: str) -> NDArray[np.float64]:
    """For each threshold, from the highest on: the shares of false alarms and of missed cases."""
    from sklearn.metrics import roc_curve  # Slow to import.

    is_case = [name in label_kind(image).classes_in(image.label) for image in images]
    probabilities = [image.recall.probabilities[name] for image in images if image.recall]
    false_alarms, recalls, _ = roc_curve(is_case, probabilities)
    return np.column_stack([false_alarms, 1 - recalls])
