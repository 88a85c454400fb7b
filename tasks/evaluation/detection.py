"""A defect detector's scores: AUROC, false alarms and missed defects."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import ANOMALY
from pixkiln.tasks.evaluation.scores import ScoredImage, Scores

NO_ANOMALIES = "No test image is an anomaly, so nothing is known about missed defects."


def describe_detection(
    auroc: float | None, false_alarm_rate: float | None, miss_rate: float | None
) -> str:
    """For a line of the log. It is empty for a model that is no detector."""
    figures = [
        text.format(value)
        for text, value in (
            ("AUROC {:.2%}", auroc),
            ("false alarms on {:.1%} of the good images", false_alarm_rate),
            ("{:.1%} of the anomalies missed", miss_rate),
        )
        if value is not None
    ]
    if figures and miss_rate is None:
        figures.append("missed defects unknown")
    return ", ".join(figures)


def with_detection_scores(scores: Scores, images: Sequence[ScoredImage]) -> Scores:
    anomalies = sum(image.label == ANOMALY for image in images)
    good = len(images) - anomalies
    mistakes = [image for image in images if image.label != image.predicted]
    missed = sum(image.label == ANOMALY for image in mistakes)
    return replace(
        scores,
        auroc=auroc(images)[0] if anomalies and good else None,
        false_alarm_rate=(len(mistakes) - missed) / good if good else None,
        miss_rate=missed / anomalies if anomalies else None,
    )


def auroc(images: Sequence[ScoredImage]) -> tuple[float, NDArray[np.float64]]:
    """The chance that an anomaly outscores a good image, and each image's effect on it (DeLong).

    There must be images of both labels.
    """
    is_anomaly = np.array([image.label == ANOMALY for image in images])
    scores = np.array(
        [each.confidence if each.predicted == ANOMALY else 1 - each.confidence for each in images]
    )

    def share_below(own: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float64]:
        ordered = np.sort(others)
        return (ordered.searchsorted(own) + ordered.searchsorted(own, "right")) / (2 * len(others))

    anomalies, good = scores[is_anomaly], scores[~is_anomaly]
    wins = share_below(anomalies, good)
    area = float(wins.mean())
    effects = np.empty(len(images))
    effects[is_anomaly] = (wins - area) / len(anomalies)
    effects[~is_anomaly] = (1 - share_below(good, anomalies) - area) / len(good)
    return area, effects


def standard_error(
    effects: NDArray[np.float64], images: Sequence[ScoredImage]
) -> tuple[float, int]:
    """From each image's effect on a score, with groups as the unit. Also returns their number."""
    groups = [-1 - place if each.group is None else each.group for place, each in enumerate(images)]
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], effects)
    return math.sqrt(sums @ sums), len(sums)
