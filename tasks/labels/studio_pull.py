"""Adding the annotations of a model's Label Studio projects to its label store."""

import logging
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.label_parameters import PullLabelsParameters
from pixkiln.tasks.data.formats.cells import name_choices
from pixkiln.tasks.data.formats.label_studio import Annotation, Task, vote
from pixkiln.tasks.data.formats.records import Origin, label_set
from pixkiln.tasks.labels.adding import NewLabel, add_labels, model_cards
from pixkiln.tasks.labels.store import History, LabelStore, digest_of
from pixkiln.tasks.labels.studio_api import Project, Studio, connect
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.runtime.home import fingerprint, lock
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import StoredFile, is_s3

log = logging.getLogger(__name__)

_REF = "label-studio"
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True, kw_only=True)
class PullLabelsResult:
    """What the annotations did to a model's store. The numbers count images."""

    name: str
    batches: list[str] = field(default_factory=list)
    added: int = 0
    changed: int = 0
    unchanged: int = 0
    skipped: int = 0
    """The annotators disagree, or the image cannot be had."""
    waiting: int = 0
    """Nobody has labelled them yet."""
    audit: str | None = None
    """The newest sample that got answers, if any."""

    @property
    def summary(self) -> str:
        outcome = f"Batch {' and '.join(self.batches)}" if self.batches else "Nothing new"
        return (
            f"{outcome} for {self.name}: {self.added:,} added, {self.changed:,} changed, "
            f"{self.unchanged:,} unchanged, {self.skipped:,} skipped, {self.waiting:,} waiting."
        )


class _Answer(NamedTuple):
    """What all annotations of one image in one project come to."""

    task: Task
    labels: tuple[str, ...] | None
    """None if they disagree."""
    annotations: list[Annotation]
    """Those that count. Empty if the image waits for its label."""


def pull_labels(params: PullLabelsParameters) -> PullLabelsResult:
    name = params.name
    counts: Counter[str] = Counter()
    batches = []
    audit = None
    with (
        connect() as studio,
        lock(f"label-studio-{fingerprint(name)}", "another push or pull is running"),
        tempfile.TemporaryDirectory() as scratch,
    ):
        Registry().require(name, "latest")
        multi_label = model_cards(name)[0].multi_label
        for project in _projects(studio, params):
            history = LabelStore(name).read()
            answers = list(_answers(project, list(studio.tasks(project)), multi_label))
            by_audit = defaultdict(list)
            for answer, label in _news(project, answers, history, counts):
                if not (label.sha256 and digest_of(label.sha256) in history.images):
                    label = label._replace(file=_fetch(studio, project, answer.task, Path(scratch)))
                by_audit[str(answer.task.data.get("audit") or "")].append(label)
            for sample, labels in by_audit.items():
                given = {each for label in labels for each in label.labels}
                result = add_labels(
                    name,
                    labels,
                    by="Label Studio",
                    source=project.url,
                    new_classes=given.intersection(params.new_class or ()),
                    max_skipped=1,  # One bad task must not hold up all later pulls.
                    origin=Origin.SAMPLE if sample else Origin.TO_LABEL,
                )
                for key in ("added", "changed", "unchanged", "skipped"):
                    counts[key] += getattr(result, key)
                batches += [result.batch] if result.batch else []
                audit = result.audit or audit
    return PullLabelsResult(name=name, batches=batches, audit=audit, **counts)


def _projects(studio: Studio, params: PullLabelsParameters) -> list[Project]:
    if params.project:
        return [studio.project(params.project)]
    found = [studio.own_project(params.name, is_audit=is_audit) for is_audit in (True, False)]
    if not any(found):
        raise InputError(
            f'{studio.url} has no project for "{params.name}". Push some images first, or set '
            "project to the number of your own."
        )
    return [project for project in found if project]


def _answers(project: Project, tasks: Sequence[Task], multi_label: bool) -> Iterator[_Answer]:
    by_image = defaultdict(list)
    for task in tasks:
        image = task.data.get("sha256") or task.data.get(project.image_key)
        by_image[str(image), str(task.data.get("audit"))].append(task)
    choices = (each.choices(project.control) for task in tasks for each in task.valid_annotations)
    name_of = name_choices(choice for each in choices for choice in each)
    for same in by_image.values():
        valid = [each for task in same for each in task.valid_annotations]
        valid = [each for each in valid if multi_label or each.choices(project.control)]
        valid = [each for each in valid if each.ground_truth] or valid
        votes = [label_set(*(name_of[c] for c in each.choices(project.control))) for each in valid]
        labels = vote(votes)
        is_decided = labels is not None and (multi_label or len(labels) == 1)
        # Somebody who was outvoted did not give the label.
        agree = [each for each, own in zip(valid, votes, strict=True) if _agrees(own, labels or ())]
        yield _Answer(same[0], labels, agree) if is_decided else _Answer(same[0], None, valid)


def _agrees(own: Collection[str], labels: Collection[str]) -> bool:
    return not set(own).isdisjoint(labels) if labels else not own


def _news(
    project: Project, answers: Sequence[_Answer], history: History, counts: Counter[str]
) -> Iterator[tuple[_Answer, NewLabel]]:
    """The labels that were never pulled, without their files. The others are counted."""
    refs = {label.ref for label in history.labels}
    prefix = f"{_REF}:{project.id}:"
    undecided = []
    for answer in answers:
        task, labels, annotations = answer
        if not annotations:
            counts["waiting"] += 1
            continue
        if labels is None:
            undecided.append(str(task.id))
            continue
        sha256 = str(task.data.get("sha256"))
        edits = [(each.id, each.time) for each in annotations]
        latest = max(each.time or 0 for each in annotations)
        label = NewLabel(
            StoredFile(str(task.data.get("path")), "", 0, ""),
            labels,
            sha256 if _SHA256.fullmatch(sha256) else "",
            by=", ".join(sorted({each.annotator for each in annotations})),
            ref=f"{prefix}{task.id}:{fingerprint(edits, labels)[:16]}",
            time=datetime.fromtimestamp(latest, UTC).isoformat(timespec="seconds"),
        )
        current = history.current.get(label.sha256)
        is_outdated = current and current.time > label.time and not current.ref.startswith(prefix)
        if label.ref in refs or (is_outdated and not task.data.get("audit")):
            counts["unchanged"] += 1
        else:
            yield answer, label
    counts["skipped"] += len(undecided)
    if undecided:
        log.warning(
            f"The annotations of the task(s) {format_list(undecided, 20)} in {project.url} give no "
            "one label. Correct them, or mark one as ground truth."
        )


def _fetch(studio: Studio, project: Project, task: Task, scratch: Path) -> StoredFile:
    """The image of a task that was not pushed. The label store has those that were."""
    address = str(task.data.get(project.image_key) or "")
    name = str(task.data.get("path") or address)
    if is_s3(address):
        return store.find_file(address, name)
    path = scratch / str(task.id)
    content = studio.download(address)
    if content:
        path.write_bytes(content)
    return store.describe_file(str(path), name)
