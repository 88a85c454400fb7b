"""The promotion rule for a model with a target recall: fewer false alarms, and no more misses."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pixkiln.model_zoo.model.labels import LabelKind
from pixkiln.tasks.evaluation import gate
from pixkiln.tasks.evaluation.accept_bound import refutes
from pixkiln.tasks.evaluation.gate import Comparison, Outcome, Verdict
from pixkiln.tasks.evaluation.scores import RecallScores
from pixkiln.tasks.runtime.text import format_list

Targets = Mapping[str, float]
"""The target recall of each class that has one."""


def check_reaches(scores: Mapping[str, RecallScores]) -> str | None:
    """Returns an objection if the test images refute a target, or cannot check it."""
    for name, found in scores.items():
        if not found["cases"]:
            return f'No test image has the class "{name}", so its target recall cannot be checked.'
        if found["is_refuted"]:
            return (
                f'It misses {found["missed"]:,} of {found["cases"]:,} test images of "{name}", '
                f"which is too many for a recall of {100 * found['target']:g}% to be chance."
            )
    return None


def check_keeps_targets(old: Targets, new: Targets) -> str | None:
    """Without its threshold, a model has a higher accuracy and misses more cases."""
    lost = [f"{name}={recall:g}" for name, recall in old.items() if name not in new]
    return f"It would lose the champion's target recall {format_list(lost)}." if lost else None


class Contest:
    """Champion and candidate on the same test images, each with its own thresholds."""

    def __init__(
        self,
        outcomes: Sequence[Outcome],
        old: Targets,
        new: Targets,
        champion_version: int,
        kind: LabelKind,
    ) -> None:
        self._old, self._new = old, new
        self._champion_version = champion_version
        self._images = [
            ([set(kind.classes_in(text)) for text in outcome[:3]], outcome.group)
            for outcome in outcomes
        ]
        recalls = {name: self._recall(name) for name in new}
        self._recalls = {name: found for name, found in recalls.items() if found}
        self._specificity = self._without_false_alarm(new.keys())

    def _recall(self, name: str) -> Comparison | None:
        rows = [
            (name in champion, name in candidate, group)
            for (label, champion, candidate), group in self._images
            if name in label
        ]
        return self._compare("recall", rows)

    def _without_false_alarm(self, names: Collection[str]) -> Comparison | None:
        rows = []
        for (label, champion, candidate), group in self._images:
            if absent := set(names) - label:
                rows.append((absent.isdisjoint(champion), absent.isdisjoint(candidate), group))
        return self._compare("specificity", rows)

    def _compare(self, metric: str, rows: list[tuple[bool, bool, int | None]]) -> Comparison | None:
        """Each row says whether the champion and the candidate are right, and has a group."""
        outcomes = [Outcome(str(True), str(old), str(new), group) for old, new, group in rows]
        if not outcomes:
            return None
        return replace(gate.compare(outcomes, "accuracy", self._champion_version), metric=metric)

    def _is_refuted(self, name: str, recall: float) -> bool:
        return refutes(recall, self._recalls[name].groups or 0, self._new[name])

    def check_misses(self) -> str | None:
        """Returns an objection if the candidate falls short of a target, and is no step forward."""
        for name, target in self._new.items():
            found = self._recalls.get(name)
            if found is None:
                return f'No test image of "{name}" is new to both models, so its recall is unknown.'
            if found.candidate < target and found.gain < 0:
                return f'It misses more of "{name}" than the champion and than its target allows.'
            if self._is_refuted(name, found.candidate) and found.gain <= found.noise:
                return f'The test images refute its target recall for "{name}".'
        return None

    def judge(
        self, plain: Verdict, *, min_gain: float, objection: str | None, has_same_weights: bool
    ) -> Verdict:
        """`plain` is the usual verdict on the two models' most probable classes."""
        overall, alarms = plain.comparison, self._specificity
        assert overall
        is_champion_refuted = any(
            self._is_refuted(name, found.champion) for name, found in self._recalls.items()
        )
        promoted = False
        if objection:
            lead = f"{objection} It has"
        elif has_same_weights and self._old != self._new:
            promoted, lead = True, "It has the champion's weights, with a new target recall:"
        elif self._old != self._new or is_champion_refuted:
            # False alarms at different recalls cannot be compared.
            promoted = overall.is_as_good or plain.promoted
            why = "has another or no" if self._old != self._new else "does not reach its"
            outcome = "The candidate is as good" if promoted else "But the candidate is worse"
            lead = f"The champion {why} target recall. {outcome} on {overall.metric}:"
        elif overall.is_far_worse:
            lead = f"Far worse than the champion on {overall.metric}:"
        elif alarms and alarms.gain > alarms.noise and alarms.gain >= min_gain:
            promoted, lead = True, "Fewer false alarms than the champion:"
        elif alarms and min_gain < 0 and alarms.gain >= min_gain:
            promoted, lead = True, f"Good enough for min_gain ({100 * min_gain:g} points):"
        elif alarms and alarms.gain < 0:
            lead = "More false alarms than the champion:"
        elif plain.promoted:
            promoted, lead = True, f"No more false alarms, and it wins on {overall.metric}:"
        else:
            lead = "The false alarms fall too little, so the champion stays:"
        reason = f"{lead} {self._describe(overall)}"
        return Verdict(promoted=promoted, reason=reason, comparison=alarms or overall)

    def _describe(self, overall: Comparison) -> str:
        figures = [
            f'recall of "{name}" {found.candidate:.1%} against {found.champion:.1%} '
            f"(target {100 * self._new[name]:g}%)"
            for name, found in self._recalls.items()
        ]
        if alarms := self._specificity:
            figures.append(
                f"false alarms {1 - alarms.candidate:.1%} against {1 - alarms.champion:.1%} "
                f"(standard error {100 * alarms.noise:.1f} points)"
            )
        figures.append(
            f"{overall.metric} of the most probable class {overall.candidate:.1%} against "
            f"{overall.champion:.1%}"
        )
        tested = gate.describe_images(overall.count, overall.groups, "test images")
        return f"{', '.join(figures)}, for version {self._champion_version} on {tested}."
