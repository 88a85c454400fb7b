"""Adding labels to a model's store: checking their images and classes, and what is new."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.errors import InputError, PixkilnError, suggest
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.checks import similar_names
from pixkiln.tasks.data.decoding import decode_files, sha256_of_image
from pixkiln.tasks.data.formats.records import Origin, class_name, label_set
from pixkiln.tasks.data.manifest import Reason, ReasonKind
from pixkiln.tasks.data.spelling import known_spellings
from pixkiln.tasks.labels.store import (
    Batch,
    History,
    Label,
    LabelStore,
    digest_of,
    next_id,
    now,
)
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks.storage.store import read_file

log = logging.getLogger(__name__)

_THREADS = 8
_FILES_PER_STEP = 32


class NewLabel(NamedTuple):
    """`Label` explains the last fields."""

    file: StoredFile
    labels: tuple[str, ...]
    sha256: str = ""
    """The hash of the image that was labelled, if known. The label is never put on other bytes. If
    the store has that image, `file` only gives it a name."""
    by: str = ""
    """If not the batch's author."""
    problem: Reason | None = None
    """Why the label cannot be used, if its reader knows that."""
    group: str = ""
    split: str = ""
    is_selected: bool = True
    ref: str = ""
    """A label whose `ref` was ever stored is passed over, even if it was replaced or withdrawn."""
    time: str = ""
    """When it was given, if that was before it is added."""


@dataclass(frozen=True, kw_only=True)
class AddLabelsResult:
    """What a source of labels did to a model's store."""

    name: str
    batch: str | None
    """None if the store had all of it already."""
    added: int
    """Images that had no label in the store."""
    changed: int
    """Images that had another label in the store."""
    unchanged: int
    skipped: int
    audit: str | None = None
    """The sample that the labels answer, if any."""

    @property
    def summary(self) -> str:
        counts = (
            f"{self.added:,} added, {self.changed:,} changed, {self.unchanged:,} unchanged, "
            f"{self.skipped:,} skipped."
        )
        outcome = f"Batch {self.batch}" if self.batch else "Nothing new"
        audit = f" They answer the audit {self.audit}." if self.audit else ""
        return f"{outcome} for {self.name}: {counts}{audit}"


def model_cards(name: str) -> list[ModelCard]:
    """Those of the champion and of the newest version. A model may have neither."""
    registry = Registry()
    versions = (registry.find(name, which) for which in ("champion", "latest"))
    return [registry.card(version) for version in versions if version]


def known_classes(cards: Sequence[ModelCard], history: History) -> set[str]:
    """With a version, a stored class counts only if it was declared, or a typo would stay known."""
    known = {name for batch in history.valid for name in batch.new_classes}
    if cards:
        return known.union(*(card.classes for card in cards))
    return known.union(*(label.labels for label in history.current.values()))


def add_labels(
    name: str,
    labels: Sequence[NewLabel],
    *,
    by: str,
    source: str,
    new_classes: Collection[str] = (),
    max_skipped: float = 0.1,
    origin: Origin = Origin.TO_LABEL,
    history: History | None = None,
) -> AddLabelsResult:
    """Store as one batch those labels that the store does not have, or else store nothing.

    `origin` tells whether they can answer an audit, for which no prediction may have been shown.
    """
    store = LabelStore(name)
    history = history or store.read()
    stored_refs = {label.ref for label in history.labels if label.ref}
    unseen = [label for label in labels if label.ref not in stored_refs]
    cards = model_cards(name)
    if not cards:
        others = get_close_matches(name, set(Registry().model_names()) - {name}, n=1)
        hint = suggest(name, others)
        log.warning(f'"{name}" has no version yet, so its classes are not known.{hint}')
    declared = {class_name(each) for each in new_classes}
    given = {each for label in unseen for each in label.labels} - declared
    spelt = known_spellings(given, known_classes(cards, history) | declared)
    if spelt:
        log.info(f"Read {format_list(f'{old!r} as {new!r}' for old, new in spelt.items())}.")
        unseen = [
            label._replace(labels=label_set(*(spelt.get(each, each) for each in label.labels)))
            for label in unseen
        ]
    usable = [label for label in unseen if not label.problem]
    multi_label = _check_classes(name, usable, cards, history, declared)
    by_hash, skipped = _identify(unseen, history, multi_label)
    _report_skipped(source, skipped, len(labels), max_skipped)

    sample = _answered_sample(by_hash.keys(), origin, history)
    asked = {image.sha256 for image in sample.sampled} if sample else set()
    sample_id = sample.id if sample else ""
    answers = {
        each.sha256: each.labels for each in history.valid_labels if each.sample == sample_id
    }
    current = history.current
    added = by_hash.keys() - current.keys()
    changed = {key for key in by_hash.keys() - added if current[key].labels != by_hash[key].labels}
    news = {
        key: label
        for key, label in by_hash.items()
        if key in added
        or key in changed
        or label.ref
        or (key in asked and answers.get(key) != label.labels)
    }
    declared -= {each for batch in history.valid for each in batch.new_classes}

    batch = None
    if news or declared:
        copies = {each.sha256: each.copy for each in history.images.values()}
        copies |= store.add_copies(_contents({k: news[k].file for k in news if k not in copies}))
        batch, time = next_id(history), now()
        rows = [
            Label(
                sha256=key,
                labels=label.labels,
                path=label.file.name,
                copy=copies[key],
                by=label.by or by,
                group=label.group,
                split=label.split,
                is_selected=label.is_selected and key not in asked,
                sample=sample_id if key in asked else "",
                ref=label.ref,
                time=label.time or time,
                batch=batch,
            )
            for key, label in news.items()
        ]
        store.append(
            Batch(
                id=batch,
                kind="labels",
                by=by,
                time=time,
                source=source,
                multi_label=multi_label,
                new_classes=sorted(declared),
                labels=rows,
            )
        )
    return AddLabelsResult(
        name=name,
        batch=batch,
        added=len(added),
        changed=len(changed),
        unchanged=len(by_hash) - len(added) - len(changed) + len(labels) - len(unseen),
        skipped=len(skipped),
        audit=sample_id or None,
    )


def _check_classes(
    model: str,
    labels: Sequence[NewLabel],
    cards: Sequence[ModelCard],
    history: History,
    declared: set[str],
) -> bool:
    """Returns whether the labels are multi-label."""
    given = {name for label in labels for name in label.labels}
    for name in sorted(declared - given - known_classes(cards, history)):
        raise InputError(f'new_class is "{name}", but no label is.{suggest(name, sorted(given))}')
    known = known_classes(cards, history) | declared
    unknown = given - known
    if not cards:  # The dataset may have any class, but hardly two spellings of one.
        alike = (names for names in similar_names(known | given) if known.intersection(names))
        unknown &= {name for names in alike for name in names}
    if unknown:
        first, *others = sorted(unknown)
        more = f" Also unknown: {format_list(others)}." if others else ""
        raise InputError(
            f'"{model}" has no class "{first}".{suggest(first, sorted(known))}{more} Nothing was '
            "added. Correct the labels, or name each class that is new with --new-class."
        )

    several = next((label for label in labels if len(label.labels) != 1), None)
    if not cards:
        return several is not None or any(batch.multi_label for batch in history.valid)
    if several and not cards[0].multi_label:
        raise InputError(
            f'"{model}" gives each image one label, but {several.file.name} has '
            f"{format_list(several.labels) or 'none'}. Nothing was added. Give it one label."
        )
    return cards[0].multi_label


def _identify(
    labels: Sequence[NewLabel], history: History, multi_label: bool
) -> tuple[dict[str, NewLabel], list[NewLabel]]:
    """The labels by their image's SHA-256, and those that have a problem."""

    def is_stored(label: NewLabel) -> bool:
        return bool(label.sha256) and digest_of(label.sha256) in history.images

    skipped = [label for label in labels if label.problem]
    usable = [label for label in labels if not label.problem]
    files = [label.file for label in usable if not is_stored(label)]
    hashes = iter(list(decode_files(files, sha256_of_image, load_settings().limits)))
    by_hash = defaultdict(list)
    for label in usable:
        found = history.images[digest_of(label.sha256)].sha256 if is_stored(label) else next(hashes)
        if isinstance(found, Reason):
            skipped.append(label._replace(problem=found))
        elif found.startswith(label.sha256.lower()):
            by_hash[found].append(label)
        else:
            skipped.append(label._replace(problem=Reason(ReasonKind.CONTENT_CHANGED)))

    unique = {}
    for sha256, copies in by_hash.items():
        names = tuple(sorted({name for copy in copies for name in copy.labels}))
        if multi_label or len(names) == 1:
            unique[sha256] = copies[0]._replace(labels=names)
        else:
            conflict = Reason(ReasonKind.CONFLICTING_LABELS, {"labels": " and ".join(names)})
            skipped += [copy._replace(problem=conflict) for copy in copies]
    return unique, skipped


def _report_skipped(source: str, skipped: Sequence[NewLabel], total: int, limit: float) -> None:
    names = format_list(
        f"{each.file.name} ({each.problem.text})" for each in skipped if each.problem
    )
    if len(skipped) > limit * total:
        raise InputError(
            f"{len(skipped):,} of the {total:,} labels in {source} cannot be used, and max_skipped "
            f"is {limit:g}: {names}. Nothing was added. Mend them, or raise max_skipped."
        )
    if skipped:
        log.warning(f"Skipped {len(skipped):,} label(s): {names}.")


def _answered_sample(hashes: Collection[str], origin: Origin, history: History) -> Batch | None:
    """The sample that has most of these images, and of several the newest."""

    def shared(sample: Batch) -> int:
        count = sum(image.sha256 in hashes for image in sample.sampled)
        # Any other source may be a list of mistakes, some of which happen to be in the sample.
        size = len(sample.sampled)
        is_made_from_it = count == size or (count == len(hashes) and 2 * count >= size)
        return count if origin is Origin.SAMPLE or is_made_from_it else 0

    samples = history.samples if origin in (Origin.SAMPLE, Origin.USER) else []
    best = max(reversed(samples), key=shared, default=None)
    return best if best and shared(best) else None


def _contents(files: Mapping[str, StoredFile]) -> Iterator[tuple[str, str, bytes]]:
    def read(sha256: str) -> tuple[str, str, bytes]:
        file = files[sha256]
        try:
            content = read_file(file)
        except UnreadableFileError:
            content = b""
        if hashlib.sha256(content).hexdigest() != sha256:
            raise PixkilnError(f"{file.name} has just changed, so nothing was added. Try again.")
        return sha256, file.name, content

    hashes = list(files)
    with ThreadPoolExecutor(_THREADS) as pool, progress("Copying", len(hashes), "images") as report:
        for start in range(0, len(hashes), _FILES_PER_STEP):
            yield from pool.map(read, hashes[start : start + _FILES_PER_STEP])
            report(start)
