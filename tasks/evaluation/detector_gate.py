"""The promotion rule for a defect detector.

Accuracy would reward one that never raises an alarm, as most images are good. So AUROC decides.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pixkiln.model_zoo.card import ANOMALY, FALSE_ALARM_RATE, ModelCard
from pixkiln.tasks.evaluation import gate
from pixkiln.tasks.evaluation.accept_bound import ACCEPT_Z, refutes
from pixkiln.tasks.evaluation.detection import NO_ANOMALIES, auroc, standard_error
from pixkiln.tasks.evaluation.gate import Z_95, Comparison, Outcome, Verdict
from pixkiln.tasks.evaluation.scores import ScoredImage

Images = Sequence[ScoredImage]
_MAX_FALSE_ALARM_RATE = 0.25
"""What a threshold on the fewest images that a detector may have can give."""


def check_detects(images: Images) -> str | None:
    """Returns an objection if the test images show that the detector is of no use."""
    good = sum(image.label != ANOMALY for image in images)
    if not good:
        return "No test image is a good one, so nothing is known about false alarms."
    alarms = _compare_alarms(images, images, 0, on_anomalies=False)
    if alarms and refutes(alarms.candidate, alarms.groups or 0, 1 - _MAX_FALSE_ALARM_RATE):
        return (
            f"It raises an alarm on {1 - alarms.candidate:.1%} of the {good:,} good test images. "
            "Train it on good images from the same source as those."
        )
    if good == len(images):
        return None
    area, effects = auroc(images)
    if area - 0.5 > standard_error(effects, images)[0]:
        return None
    return (
        f"It does not clearly beat guessing: its AUROC is {area:.1%} on {len(images):,} test "
        "images, and chance gives 50%. Check the good images, or raise image_size."
    )


def check_same_labels(champion: ModelCard, candidate: ModelCard) -> str | None:
    """Returns an objection if one is a detector, and the other has other labels."""
    cards = (champion, candidate)
    if set(champion.classes) == set(candidate.classes) or not any(c.normal_class for c in cards):
        return None
    old, new = (
        f'a detector for "{card.normal_class}"' if card.normal_class else "a classifier"
        for card in cards
    )
    return f"Their labels differ, so {new} cannot be compared with {old}."


def is_recalibrated(champion: ModelCard, candidate: ModelCard) -> bool:
    """Whether only new anomalies tell them apart, by which the candidate can accept images."""
    old, new = champion.calibration, candidate.calibration
    if champion.weights_sha256 != candidate.weights_sha256 or not (old and new):
        return False
    return new.held_out_count > old.held_out_count and new.accept_threshold is not None


def compare(old: Images, new: Images, champion_version: int = 0) -> Comparison:
    """Two models on the same images: by AUROC, or else by the share that are right."""
    if len({image.label for image in new}) == 1:
        found = _compare_alarms(old, new, champion_version, on_anomalies=new[0].label == ANOMALY)
        assert found
        return found
    (champion, old_effects), (candidate, new_effects) = auroc(old), auroc(new)
    error, groups = standard_error(new_effects - old_effects, new)
    # Few differences understate the noise. As in `gate.compare`, a win and a loss are added: here,
    # of one pair of an anomaly and a good image each.
    anomalies = sum(image.label == ANOMALY for image in new)
    error = math.hypot(error, math.sqrt(2) / (anomalies * (len(new) - anomalies)))
    gain = candidate - champion
    return Comparison(
        champion_version=champion_version,
        metric="auroc",
        count=len(new),
        champion=champion,
        candidate=candidate,
        gain_low=max(gain - Z_95 * error, -1.0),
        gain_high=min(gain + Z_95 * error, 1.0),
        standard_error=error,
        groups=groups,
    )


def _compare_alarms(
    old: Images, new: Images, champion_version: int, *, on_anomalies: bool
) -> Comparison | None:
    outcomes = [
        Outcome(after.label, before.most_probable, after.most_probable, after.group)
        for before, after in zip(old, new, strict=True)
        if (after.label == ANOMALY) == on_anomalies
    ]
    if not outcomes:
        return None
    found = gate.compare(outcomes, "accuracy", champion_version)
    return replace(found, metric="recall" if on_anomalies else "specificity")


def judge(
    old: Images,
    new: Images,
    champion_version: int,
    *,
    min_gain: float,
    objection: str | None,
    override: str,
    is_recalibrated: bool,
) -> Verdict:
    """`override` says how to promote it by hand, where the images cannot decide."""
    comparison = compare(old, new, champion_version)
    good = _compare_alarms(old, new, champion_version, on_anomalies=False)
    found = _compare_alarms(old, new, champion_version, on_anomalies=True)
    # Fewer false alarms than a threshold is set for are no merit: they may come from blindness.
    mends_alarms = bool(
        good
        and refutes(good.champion, good.groups or 0, 1 - FALSE_ALARM_RATE)
        and good.gain > ACCEPT_Z * good.noise
    )
    promoted = False
    if objection:
        lead = f"{objection} It has"
    elif is_recalibrated:
        promoted, lead = True, "It has the champion's weights, calibrated on more images:"
    elif not good:
        lead = "No good test image is new to both models, so the champion stays:"
    elif good.is_far_worse and refutes(good.candidate, good.groups or 0, 1 - FALSE_ALARM_RATE):
        lead = "Far more false alarms than the champion:"
    elif mends_alarms and min_gain <= 0 and (not found or comparison.is_as_good):
        promoted, lead = True, "The champion raises too many false alarms, and it has fewer:"
    elif not found and min_gain >= 0:
        lead = "Without anomalies, it cannot be shown to be better, so the champion stays:"
    elif found and found.is_far_worse and not mends_alarms and -found.gain > Z_95 * found.noise:
        lead = "It misses far more anomalies than the champion:"
    else:
        verdict = gate.judge(comparison, min_gain=min_gain)
        return replace(verdict, reason=f"{verdict.reason} It has {_describe(good, found)}")
    if comparison.metric == "auroc":
        lead += f" AUROC {comparison.candidate:.2%} against {comparison.champion:.2%},"
    reason = f"{lead} {_describe(good, found)}"
    if not (promoted or objection or (good and found)):
        reason += f" {override}"
    return Verdict(promoted=promoted, reason=reason, comparison=comparison)


def _describe(good: Comparison | None, found: Comparison | None) -> str:
    figures = [
        f"{1 - each.candidate:.1%} {mistakes} against {1 - each.champion:.1%} on "
        f"{gate.describe_images(each.count, each.groups, images)}"
        for each, mistakes, images in (
            (good, "false alarms", "good test images"),
            (found, "missed", "anomalies"),
        )
        if each
    ]
    return f"{', and '.join(figures)}.{'' if found else f' {NO_ANOMALIES}'}"
