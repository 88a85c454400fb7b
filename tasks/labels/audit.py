"""How accurate a version is on live images, by the labels that were given to a random sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pixkiln.model_zoo.card import ANOMALY
from pixkiln.tasks.config.specs import DETECTOR
from pixkiln.tasks.evaluation.accept_bound import refutes
from pixkiln.tasks.labels.store import Batch, History, LabelStore, Sampled
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import RECIPE_TAG, TARGET_TAG, ModelVersion


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """People pass over the hard images, so one that was passed over never counts as right."""

    accuracy: float
    low: float
    high: float
    """The ends of the 95% interval. The upper one takes those that were passed over as right."""
    count: int
    right: int
    passed_over: int

    def __str__(self) -> str:
        return (
            f"{self.accuracy:.1%} ({100 * self.low:.1f} to {100 * self.high:.1f}) of {self.count:,}"
        )

    @property
    def best_case(self) -> float:
        return (self.right + self.passed_over) / self.count


@dataclass(frozen=True, kw_only=True)
class Audit:
    sample: str
    drawn: str
    """When the sample was drawn."""
    version: int
    size: int
    """How many of the sample's images this version scored. The last ones may have no label yet."""
    overall: Estimate
    accepted: Estimate | None
    """Of the images that were marked accept, if any was."""
    target_accuracy: float | None

    @property
    def summary(self) -> str:
        text = f"Audit of {self.drawn[:10]}: version {self.version} is right on {self.overall}"
        text += f" images, and on {self.accepted} accepted ones." if self.accepted else " images."
        if self.overall.passed_over:
            text += f" Passed over, and counted as wrong: {self.overall.passed_over:,}."
        return text

    @property
    def problem(self) -> str | None:
        """Set if the accepted images fall short of the target accuracy beyond chance."""
        accepted, target = self.accepted, self.target_accuracy
        if not (accepted and target and refutes(accepted.best_case, accepted.count, target)):
            return None
        return (
            f"The audit of {self.drawn[:10]} refutes version {self.version}'s promise of "
            f"{100 * target:g}%: it is right on {accepted} images marked accept. Do not trust "
            "accept until you have retrained it on newer labels."
        )


def latest_audit(version: ModelVersion, history: History | None = None) -> Audit | None:
    """From the newest sample that has a label for one of this version's predictions."""
    history = history or LabelStore(version.name).read()
    audits = (_audit(version, each, history.answers_to(each)) for each in reversed(history.samples))
    return next(filter(None, audits), None)


def _audit(
    version: ModelVersion, sample: Batch, answers: Mapping[str, tuple[str, ...]]
) -> Audit | None:
    """The rows are in random order, so those after the last label are simply not sampled."""
    labelled = [row for row, image in enumerate(sample.sampled, 1) if image.sha256 in answers]
    reached = sample.sampled[: max(labelled, default=0)]
    images = [image for image in reached if image.version == str(version.number)]
    if not any(image.sha256 in answers for image in images):
        return None
    if version.tags.get(RECIPE_TAG) == DETECTOR and (good := Registry().card(version).normal_class):
        answers = {key: each if each == (good,) else (ANOMALY,) for key, each in answers.items()}
    accepted = [image for image in images if image.decision == "accept"]
    target = version.tags.get(TARGET_TAG)
    return Audit(
        sample=sample.id,
        drawn=sample.time,
        version=version.number,
        size=sum(image.version == str(version.number) for image in sample.sampled),
        overall=_estimate(images, answers),
        accepted=_estimate(accepted, answers) if accepted else None,
        target_accuracy=float(target) if target else None,
    )


def _estimate(images: Sequence[Sampled], answers: Mapping[str, tuple[str, ...]]) -> Estimate:
    from scipy.stats import binomtest  # Slow to import.

    count = len(images)
    right = sum(answers.get(image.sha256) == tuple(sorted(image.labels)) for image in images)
    passed_over = sum(image.sha256 not in answers for image in images)
    return Estimate(
        accuracy=right / count,
        low=float(binomtest(right, count).proportion_ci(method="wilson").low),
        high=float(binomtest(right + passed_over, count).proportion_ci(method="wilson").high),
        count=count,
        right=right,
        passed_over=passed_over,
    )
