"""Detecting drift: whether a run's predictions differ from earlier ones by more than chance."""

import json
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pixkiln.model_zoo.card import ANOMALY, SCORES_FILE

log = logging.getLogger(__name__)

_MAX_CLASS_SHIFT = 0.1
_MAX_CONFIDENCE_DROP = 0.05
_CONFIDENCE_NOISE = 0.6  # Three times the usual standard deviation of one confidence.
_MAX_UNKNOWN_RISE = 0.02
_MIN_UNKNOWN_IMAGES = 3  # Fewer are too easily chance, however small the run.


@dataclass(frozen=True, kw_only=True)
class ClassDistribution:
    """A summary of a model's predictions. The names of the fields are keys in `index.json`."""

    model: str
    """The model's key."""
    labels: dict[str, int]
    """How often each class was predicted."""
    confidence: float
    """The mean confidence."""
    decisions: dict[str, int] = field(default_factory=dict)
    """How often each decision was made. Empty for a model that makes none."""

    def __post_init__(self) -> None:
        if self.count <= 0 or min(self.labels.values()) < 0:
            raise ValueError("A distribution needs at least one image, and no negative count.")

    @property
    def count(self) -> int:
        return sum(self.labels.values())

    def share(self, label: str) -> float:
        return self.labels.get(label, 0) / self.count

    def decision_share(self, decision: str) -> float:
        return self.decisions.get(decision, 0) / self.count


def read_test_distribution(model_folder: Path, model_key: str) -> ClassDistribution | None:
    """The distribution of a model's predictions on its test split, if its folder has scores."""
    scores_file = model_folder / SCORES_FILE
    if not scores_file.exists():
        return None
    try:
        scores = json.loads(scores_file.read_bytes())
        # Rows are counted by `label`, which is the most confident of an image's labels.
        labels = {
            name: metrics.get("most_confident", metrics["predicted"])
            for name, metrics in scores["per_class"].items()
        }
        fields = {
            "model": model_key,
            "labels": labels,
            "confidence": scores["mean_confidence"],
            "decisions": _decision_counts(scores),
        }
        if scores.get("false_alarm_rate") is not None and scores.get("miss_rate") is not None:
            fields |= _of_good_images(scores)
        return TypeAdapter(ClassDistribution).validate_python(fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        log.warning(f"{scores_file} is damaged, so drift from the test split is not checked.")
        return None


def _of_good_images(scores: dict[str, Any]) -> dict[str, Any]:
    """A detector is tested on far more defects than it will meet. They have no part in a baseline.

    The good images' confidence is not stored, so no run's is lower than this one.
    """
    (good,) = scores["per_class"].keys() - {ANOMALY}
    count = scores["per_class"][good]["count"]
    alarms = round(count * scores["false_alarm_rate"])
    return {"labels": {good: count - alarms, ANOMALY: alarms}, "confidence": 0, "decisions": {}}


def _decision_counts(scores: dict[str, Any]) -> dict[str, int]:
    if scores.get("accepted_share") is None:
        return {}
    count = scores["count"]
    accepted = round(scores["accepted_share"] * count)
    unknown = round(scores["unknown_share"] * count)
    return {"accept": accepted, "review": count - accepted - unknown, "unknown": unknown}


def detect_drift(current: ClassDistribution, baseline: ClassDistribution, title: str) -> list[str]:
    """Return a sentence for each change that is too large to be chance at these sample sizes.

    `title` names the baseline in those sentences.
    """
    findings = (
        _check_class_shift(current, baseline, title),
        _check_confidence_drop(current, baseline, title),
        _check_unknown_rise(current, baseline, title),
    )
    return [finding for finding in findings if finding]


def _check_class_shift(
    current: ClassDistribution, baseline: ClassDistribution, title: str
) -> str | None:
    names = sorted(current.labels.keys() | baseline.labels.keys())
    changes = {name: abs(current.share(name) - baseline.share(name)) for name in names}
    distance = sum(changes.values()) / 2  # The total variation distance.
    if distance <= _MAX_CLASS_SHIFT + _distance_by_chance(current, baseline, names):
        return None
    most_changed = max(names, key=lambda name: changes[name])
    return (
        f"The class distribution has shifted by {distance:.0%} from that of {title}: "
        f'"{most_changed}" is {current.share(most_changed):.0%}, and was '
        f"{baseline.share(most_changed):.0%}."
    )


def _distance_by_chance(
    current: ClassDistribution, baseline: ClassDistribution, names: list[str]
) -> float:
    """A distance that two samples of these sizes seldom exceed if they have one distribution."""
    total = current.count + baseline.count
    pooled_counts = [current.labels.get(name, 0) + baseline.labels.get(name, 0) for name in names]
    pooled_shares = [count / total for count in pooled_counts]
    deviation_sum = sum(math.sqrt(share * (1 - share)) for share in pooled_shares)
    # In units of the sampling error, the distance averages 0.4 times this sum, and its standard
    # deviation is under 0.5. Adding 1 therefore allows for two standard deviations.
    return _sampling_error(current, baseline) * (0.4 * deviation_sum + 1)


def _check_confidence_drop(
    current: ClassDistribution, baseline: ClassDistribution, title: str
) -> str | None:
    if current.model != baseline.model:  # The confidences of two models cannot be compared.
        return None
    drop = baseline.confidence - current.confidence
    drop_by_chance = _CONFIDENCE_NOISE * _sampling_error(current, baseline)
    if drop > _MAX_CONFIDENCE_DROP + drop_by_chance:
        return (
            f"Mean confidence is {current.confidence:.0%}, "
            f"and was {baseline.confidence:.0%} in {title}."
        )
    return None


def _check_unknown_rise(
    current: ClassDistribution, baseline: ClassDistribution, title: str
) -> str | None:
    unknown = current.decisions.get("unknown", 0)
    if current.model != baseline.model or not baseline.decisions or unknown < _MIN_UNKNOWN_IMAGES:
        return None
    share = current.decision_share("unknown")
    share_before = baseline.decision_share("unknown")
    pooled = (unknown + baseline.decisions.get("unknown", 0)) / (current.count + baseline.count)
    deviation = math.sqrt(max(0, pooled * (1 - pooled)))
    rise_by_chance = 3 * deviation * _sampling_error(current, baseline)
    if share - share_before > _MAX_UNKNOWN_RISE + rise_by_chance:
        return (
            f"{share:.0%} of the images are unknown, which means unlike those in training. "
            f"That share was {share_before:.0%} in {title}."
        )
    return None


def _sampling_error(current: ClassDistribution, baseline: ClassDistribution) -> float:
    """The standard error of the difference of two means, for values with a variance of 1."""
    return math.sqrt(1 / current.count + 1 / baseline.count)
