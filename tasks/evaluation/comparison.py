"""Two models on the same images, which neither was trained on."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from pixkiln.model_zoo.card import read_card, read_seen
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.tasks.config.analysis_parameters import CompareParameters
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import manifest
from pixkiln.tasks.data.formats.fetch import check_dataset
from pixkiln.tasks.data.prepared import Dataset, split_digests, split_groups, used_entries
from pixkiln.tasks.evaluation import detector_gate, gate
from pixkiln.tasks.evaluation.evaluation import (
    TEST_SPLIT,
    Predictions,
    count_left_out,
    predict_unseen,
)
from pixkiln.tasks.evaluation.scores import ScoredImage, Scores, compute_scores
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.runtime.text import format_list, write_csv
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.outputs import check_output, writing_output

_REPORT_FILE = "comparison.html"
_TABLE_FILE = "differences.csv"
_COLUMNS = ("path", "label", "baseline", "candidate", "baseline_confidence", "candidate_confidence")


@dataclass(frozen=True, kw_only=True)
class CompareResult:
    """Two models' scores on the same images. The gain is the candidate's less the baseline's."""

    baseline: str
    candidate: str
    metric: str
    count: int
    left_out: int
    """Images that were not scored, because either model was trained on them."""
    near_duplicates: int
    """Images that were not scored, because they are near-duplicates of those or in their group."""
    duplicates: int = 0
    """Files that repeat another one. Each image counts once."""
    groups: int | None = None
    """How many independent groups the scored images form."""
    baseline_score: float
    candidate_score: float
    gain: float
    interval: tuple[float, float]
    """A paired 95% confidence interval for the gain, with groups as the unit."""
    fixed: int
    """Images that only the candidate gets right."""
    broken: int
    """Images that only the baseline gets right."""
    per_class: dict[str, dict[str, float]]
    """`count`, and for `recall` and `f1` the `baseline_`, `candidate_` and `_gain` values."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    entry: manifest.Entry
    baseline: ScoredImage
    candidate: ScoredImage

    @property
    def is_fixed(self) -> bool:
        return self.candidate.predicted == self.candidate.label

    @property
    def is_broken(self) -> bool:
        return self.baseline.predicted == self.baseline.label


def check_comparison(params: CompareParameters) -> None:
    check_dataset(params.dataset)
    if params.output:
        check_output(local_path(params.output) / _REPORT_FILE)
        check_output(local_path(params.output) / _TABLE_FILE)


def check_comparable(baseline: ResolvedModel, candidate: ResolvedModel) -> None:
    old, new = read_card(baseline.folder), read_card(candidate.folder)
    if label_kind(old) is not label_kind(new):
        raise InputError(
            f"{baseline.title} is {label_kind(old).name}, but {candidate.title} is "
            f"{label_kind(new).name}."
        )
    if other_labels := detector_gate.check_same_labels(old, new):
        raise InputError(f"{other_labels} Evaluate each of them.")
    if set(old.classes).isdisjoint(new.classes):
        raise InputError(
            f"The models have no class in common: {baseline.title} knows "
            f"{format_list(old.classes)}, and {candidate.title} knows {format_list(new.classes)}."
        )


def paired_outcomes(
    old: Predictions, new: Predictions, seen: Set[bytes], data: Dataset, splits: tuple[str, ...]
) -> dict[bytes, gate.Outcome]:
    """Both models' answers by digest, without the groups in which either has `seen` an image.

    A model has seen a part of a group if it was trained before `group_by` was set.
    """
    groups = split_groups(data, *splits).tolist()
    group_of = dict(zip(split_digests(data, *splits), groups, strict=True))
    seen_groups = {group for digest, group in group_of.items() if digest in seen}
    return {
        key: gate.Outcome(new[key].label, old[key].predicted, new[key].predicted, new[key].group)
        for key in sorted(old.keys() & new.keys())
        if group_of[key] not in seen_groups
    }


def compare(
    baseline: ResolvedModel, candidate: ResolvedModel, data: Dataset, metric: str, limits: Limits
) -> tuple[CompareResult, list[Difference]]:
    """The differences come with the candidate's most confident first."""
    splits = TEST_SPLIT if data.has_test_split else manifest.SPLITS
    seen = read_seen(baseline.folder) | read_seen(candidate.folder)
    old = predict_unseen(baseline.folder, data, splits, limits, seen)
    new = predict_unseen(candidate.folder, data, splits, limits, seen)
    outcomes = paired_outcomes(old, new, seen, data, splits)
    digests = list(outcomes)
    if not digests:
        listed = len(set(split_digests(data, *splits)))
        raise InputError(
            f"None of the {listed:,} images is new to both models. Give a dataset that neither "
            "was trained on."
        )

    paired = gate.compare(
        list(outcomes.values()), metric, champion_version=0, kind=label_kind(data)
    )
    if read_card(baseline.folder).normal_class or read_card(candidate.folder).normal_class:
        paired = detector_gate.compare([old[key] for key in digests], [new[key] for key in digests])
    left_out = count_left_out(seen, data, splits)
    in_seen_groups = len(old.keys() & new.keys()) - len(digests)
    entries = used_entries(data)
    entry_of = {entry.digest: entry for entry in reversed(entries)}
    differences = [
        Difference(entry=entry_of[key], baseline=old[key], candidate=new[key])
        for key in digests
        if old[key].predicted != new[key].predicted
    ]
    old_scores, new_scores = (
        compute_scores([images[key] for key in digests], data.classes) for images in (old, new)
    )
    result = CompareResult(
        baseline=baseline.title,
        candidate=candidate.title,
        metric=paired.metric,
        count=len(digests),
        left_out=left_out.trained_on,
        near_duplicates=left_out.near_duplicates + in_seen_groups,
        duplicates=left_out.duplicates,
        groups=paired.groups,
        baseline_score=paired.champion,
        candidate_score=paired.candidate,
        gain=paired.candidate - paired.champion,
        interval=(paired.gain_low, paired.gain_high),
        fixed=sum(difference.is_fixed for difference in differences),
        broken=sum(difference.is_broken for difference in differences),
        per_class=_class_changes(old_scores, new_scores),
    )
    return result, sorted(differences, key=lambda difference: -difference.candidate.certainty)


def _class_changes(old: Scores, new: Scores) -> dict[str, dict[str, float]]:
    """The classes that have images, with the largest loss of recall first."""
    changes = {}
    for name, before in old.per_class.items():
        if not before["count"]:
            continue
        after = new.per_class[name]
        changes[name] = {"count": before["count"]}
        for metric in ("recall", "f1"):
            changes[name] |= {
                f"baseline_{metric}": before[metric],
                f"candidate_{metric}": after[metric],
                f"{metric}_gain": after[metric] - before[metric],
            }
    return dict(sorted(changes.items(), key=lambda item: item[1]["recall_gain"]))


def write_comparison(folder: Path, differences: list[Difference], html: str) -> None:
    rows = []
    for item in differences:
        predicted = (item.baseline.predicted, item.candidate.predicted)
        confidences = (round(item.baseline.certainty, 6), round(item.candidate.certainty, 6))
        rows.append((item.entry.file.name, item.baseline.label, *predicted, *confidences))
    with writing_output(folder / _TABLE_FILE) as draft:
        write_csv(draft.path, _COLUMNS, rows)
    with writing_output(folder / _REPORT_FILE) as draft:
        draft.path.write_text(html, encoding="utf-8")
