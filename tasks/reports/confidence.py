"""The sections of a page that show how far a model's confidence and decisions can be trusted."""

from collections.abc import Sequence

import numpy as np

from pixkiln.model_zoo.card import Cascade, ModelCard
from pixkiln.tasks.data.normal_class import MIN_ANOMALIES
from pixkiln.tasks.evaluation.accept_bound import min_images_to_accept, promise_check
from pixkiln.tasks.evaluation.scores import ScoredImage, Scores, calibration_bins
from pixkiln.tasks.reports.pages import inline_image, one_row_table
from pixkiln.tasks.reports.scores import format_with_interval

_MAX_CURVE_POINTS = 200


def describe_refutation(card: ModelCard) -> str | None:
    """Why the model accepts nothing, and the remedy, if the test images refuted its promise."""
    check = promise_check(card)
    if not check or not check.is_refuted or not card.calibration:
        return None
    target = card.calibration.target_accuracy
    finding = (
        f"The model accepts nothing. It would have accepted {check.accepted:,} test images, but "
        f"only {check.accuracy:.1%} of them are right, which is too far below the target of "
        f"{100 * target:g}% to be chance."
    )
    if not check.has_given_split:
        return (
            f"{finding} Look for wrong labels with pixkiln review or review/labels, add labelled "
            "images, or lower target_accuracy, and train again."
        )
    return (
        f"{finding} The test images probably come from another source, such as another camera or "
        "site. Label other images from that source, best a few hundred, and give them as the "
        "validation split: a folder val beside train and test, or val in the table's split "
        "column. Then train again, and they set the threshold."
    )


def refutation_caveat(card: ModelCard) -> list[str]:
    """For the first screen of a page."""
    refutation = describe_refutation(card)
    return [f"**Promise refuted.** {refutation}"] if refutation else []


def describe_calibration(card: ModelCard | None) -> str:
    """A few sentences for the log and the report."""
    calibration = card.calibration if card else None
    if card is None or calibration is None:
        return (
            "The model is not calibrated, and makes no decisions: no validation image was held out "
            "from its training, or from that of the model that it started from."
        )
    if card.normal_class and calibration.temperature == 1:  # A fitted one is never exactly 1.
        return (
            f"Fewer than {MIN_ANOMALIES} anomalies lie outside the test split, so the detector is "
            "not calibrated, and marks every image review. Its confidence ranks images, but is not "
            "the chance of being right. Add images of defects."
        )
    target = f"{100 * calibration.target_accuracy:g}%"
    sentences = [
        f"Calibrated on {calibration.held_out_count:,} held-out images, with a temperature of "
        f"{calibration.temperature:.2f}."
    ]
    if refutation := describe_refutation(card):
        sentences.append(refutation)
    elif calibration.accept_threshold is None:
        sentences.append(
            f"No confidence threshold reliably gives an accuracy of {target} on them, so nothing "
            "is accepted. Add labelled images, or lower target_accuracy. Even if all are right, "
            f"it takes {min_images_to_accept(calibration.target_accuracy):,} held-out images, and "
            "a group counts as one."
        )
    else:
        sentences.append(
            f"For an accuracy of {target}, predictions are accepted at a confidence of "
            f"{calibration.accept_threshold:.1%} or more."
        )
    if calibration.unknown_threshold is None and not card.normal_class:
        sentences.append(
            "No image is marked unknown: that needs 30 distinct training images, and a network "
            "with a linear layer."
        )
    return " ".join(sentences)


def describe_cascade(cascade: Cascade) -> str:
    return (
        f"The model is a cascade. A first stage at {cascade.size} px answered "
        f"{cascade.early_share:.0%} of the held-out images, so prediction needs about "
        f"{cascade.relative_cost:.0%} of the arithmetic. All scores are those of the cascade."
    )


def confidence_sections(
    scores: Scores, images: Sequence[ScoredImage], card: ModelCard | None
) -> list[str]:
    return [*calibration_section(scores, images), *_decisions_section(scores, images, card)]


def calibration_section(scores: Scores, images: Sequence[ScoredImage]) -> list[str]:
    from pixkiln.tasks.reports import figures  # Imports matplotlib.

    accuracy = sum(image.is_top_class_right for image in images) / len(images)
    subject = "For the most confident label, mean" if scores.multi_label else "Mean"
    return [
        "## Calibration",
        f"{subject} confidence is {scores.mean_confidence:.1%} and accuracy {accuracy:.1%}. Over "
        f"ten bins, the two lie {100 * (scores.calibration_error or 0):.1f} points apart on "
        "average. That is the expected calibration error (ECE).",
        inline_image("Calibration", figures.calibration(calibration_bins(images))),
    ]


def decisions_table(scores: Scores) -> list[str]:
    """Empty if the model makes no decisions."""
    if scores.accepted_share is None or scores.unknown_share is None:
        return []
    accepted = round(scores.accepted_share * scores.count)
    unknown = round(scores.unknown_share * scores.count)
    accuracy = format_with_interval(
        scores.accepted_accuracy or 0, scores.effective_accepted or accepted
    )
    cells = {
        "Accepted": f"{scores.accepted_share:.1%}",
        "Their accuracy (95% interval)": accuracy,
        "To review": f"{(scores.count - accepted - unknown) / scores.count:.1%}",
        "Unknown": f"{scores.unknown_share:.1%}",
    }
    return [one_row_table(cells)]


def _decisions_section(
    scores: Scores, images: Sequence[ScoredImage], card: ModelCard | None
) -> list[str]:
    from pixkiln.tasks.reports import figures  # Imports matplotlib.

    chosen = None
    if scores.accepted_share and scores.accepted_accuracy is not None:
        chosen = (scores.accepted_share, scores.accepted_accuracy)
    target = card.calibration.target_accuracy if card and card.calibration else None
    png = figures.accuracy_by_share(accuracy_by_share(images), chosen, target)
    return [
        "## Decisions",
        describe_calibration(card),
        *([describe_cascade(card.cascade)] if card and card.cascade else []),
        *decisions_table(scores),
        inline_image("Accuracy by share accepted", png),
    ]


def accuracy_by_share(images: Sequence[ScoredImage]) -> list[tuple[float, float]]:
    """Pairs of a share of all images, and the accuracy if only that many were accepted.

    The most certain images are accepted first, and unknown ones last.
    """
    ranked = sorted(images, key=lambda image: (image.decision == "unknown", -image.certainty))
    correct_so_far = np.cumsum([image.label == image.predicted for image in ranked])
    counts = np.unique(np.linspace(1, len(ranked), _MAX_CURVE_POINTS).astype(int)).tolist()
    return [(count / len(ranked), correct_so_far[count - 1] / count) for count in counts]
