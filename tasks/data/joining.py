"""Joining an extra dataset, or a model's stored labels, to the images before it.

None of those changes its split.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache

from pixkiln.tasks.data.formats import roboflow
from pixkiln.tasks.data.formats.records import Listing, place_of, split_named
from pixkiln.tasks.data.manifest import SPLITS, Entry, Reason, ReasonKind, class_names, used
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage import archives

_MIN_LIKENESS_OF_TYPO = 0.8


@dataclass(frozen=True, kw_only=True)
class StoredLabels:
    """What a model's label store has, by each image's digest."""

    labels: Mapping[bytes, tuple[str, ...]]
    entries: Callable[[], list[Entry]] | None = None
    """Gives the stored images. Without it, the labels only correct those of the dataset."""
    selected: Set[bytes] = frozenset()
    """The images that may have been labelled because of a prediction."""
    held_out_before: Callable[[], Set[bytes] | None] = lambda: None
    """Gives the validation and test images of the model's versions. None if it has no version."""
    new_classes: Set[str] = frozenset()
    """Those that the user has declared to be new."""

    def corrections(self, earlier: Sequence[Entry]) -> Listing:
        """For `join`: the labels of the earlier images."""
        entries = [
            Entry(each.file, labels, digest=each.digest, multi_label=each.multi_label)
            for each in used(earlier)
            if (labels := self.labels.get(each.digest)) is not None
            and (each.multi_label or len(labels) == 1)
        ]
        return Listing(format="label store", entries=entries)


@dataclass(frozen=True, kw_only=True)
class Joined:
    """What a listing did to the images before it. The images are given by their digests."""

    added: Set[bytes] = frozenset()
    relabelled: Set[bytes] = frozenset()
    new_classes: Set[str] = frozenset()


@dataclass
class Relatives:
    """Images of one object or photo, of which only the extra dataset shows that they are."""

    group: str
    earlier: list[Entry] = field(default_factory=list)
    new: list[Entry] = field(default_factory=list)

    def keep_together(self) -> None:
        """Call this once the splits are assigned, because a new group would change them."""
        first = max(self.earlier, key=lambda entry: SPLITS.index(entry.split))
        group = first.group or self.group
        for entry in self.new:
            entry.split = first.split
        for entry in (*self.earlier, *self.new):
            entry.group = group


def find_relatives(earlier: Sequence[Entry], extra: Listing) -> list[Relatives]:
    """New images that share a group, or a photo in Roboflow, with an earlier image."""
    earlier_by_digest = {entry.digest: entry for entry in used(earlier)}
    by_group: dict[str, Relatives] = {}
    by_photo: dict[str, Relatives] = {}
    for entry in used(earlier):
        photo = roboflow.photo_in_class(entry)
        if photo:
            by_photo.setdefault(photo, Relatives(photo)).earlier.append(entry)
    for entry in used(extra.entries):
        copy = earlier_by_digest.get(entry.digest)
        photo = roboflow.photo_in_class(entry)
        if not copy and photo in by_photo:
            by_photo[photo].new.append(entry)
        elif entry.group:
            relatives = by_group.setdefault(entry.group, Relatives(entry.group))
            if copy:
                relatives.earlier.append(copy)
            else:
                relatives.new.append(entry)
    return [each for each in (*by_group.values(), *by_photo.values()) if each.earlier and each.new]


def join(earlier: Sequence[Entry], extra: Listing) -> Joined:
    """Relabel the earlier images that `extra` also has. Both must have their digests."""
    known = class_names(earlier)
    new_classes = class_names(used(extra.entries)) - known if known else set()
    _inherit_split_folders(earlier, extra)
    copies_by_digest = defaultdict(list)
    split_by_group = {}
    for entry in used(earlier):
        copies_by_digest[entry.digest].append(entry)
        if entry.group:
            split_by_group[entry.group] = entry.split
    left_out = {place_of(entry): entry for entry in earlier if entry.cause and entry.file.stamp}

    later_labels: dict[bytes, tuple[str, ...]] = {}
    relabelled = set()
    added = set()
    for entry in used(extra.entries):
        copies = copies_by_digest.get(entry.digest)
        if not copies:
            if _add(entry, left_out.get(place_of(entry)), split_by_group):
                added.add(entry.digest)
            continue
        entry.split = copies[0].split
        entry.group = copies[0].group
        # If `extra` disagrees with itself, this entry stays, and is resolved like any other copy.
        if later_labels.setdefault(entry.digest, entry.labels) == entry.labels:
            entry.ignore(Reason(ReasonKind.RELABELS, {"name": copies[0].file.name}))
            for copy in copies:
                if copy.labels != entry.labels:
                    relabelled.add(entry.digest)
                copy.labels = entry.labels
    return Joined(added=added, relabelled=relabelled, new_classes=new_classes)


def describe_extra(extra: Listing, joined: Joined) -> None:
    extra.findings.notes.append(f"Extra dataset ({extra.format}): {_counts(joined)}.")
    if joined.new_classes:
        names = format_list(sorted(joined.new_classes))
        extra.findings.warnings.append(
            f"An extra dataset has new classes: {names}. Check their spelling."
        )


def describe_stored(
    listing: Listing, joined: Joined, stored: StoredLabels, known: set[str]
) -> None:
    """A class is not checked if it is stored before the first version, and it may be renamed later.

    `known` has the dataset's classes.
    """
    findings = listing.findings
    findings.notes.append(f"Stored labels: {len(stored.labels):,}; {_counts(joined)}.")
    undeclared = sorted(joined.new_classes - stored.new_classes)
    by_lowercase = {name.lower(): name for name in known}
    for name in undeclared if stored.entries else ():
        for match in get_close_matches(name.lower(), by_lowercase, 1, _MIN_LIKENESS_OF_TYPO):
            findings.errors.append(
                f'The stored labels have the class "{name}", but the dataset has '
                f'"{by_lowercase[match]}". Correct them with `pixkiln labels add`, or give it '
                "--new-class if the two differ."
            )
    if undeclared:
        findings.warnings.append(f"Only the stored labels have: {format_list(undeclared)}.")


def _counts(joined: Joined) -> str:
    return f"{len(joined.added):,} new image(s), {len(joined.relabelled):,} relabelled"


def selected_in_store(
    entries: Sequence[Entry], given: Set[bytes], added: Set[bytes], stored: StoredLabels
) -> set[bytes]:
    """The stored images that belong in the training split, because a prediction selected them.

    They are harder than others, so they would distort a score. One that the dataset has too stays
    held out if the user (`given`) or an earlier version had it so: its label is then a correction.
    """
    selected = [entry for entry in used(entries) if entry.digest in stored.selected]
    moved = stored.selected & added
    in_dataset = {e.digest for e in selected if e.split != "train"} - moved - given
    held_out = stored.held_out_before() if in_dataset else None
    if held_out is not None:
        moved |= in_dataset - held_out
    return set(moved)


def _inherit_split_folders(earlier: Sequence[Entry], extra: Listing) -> None:
    """A new image in a folder such as test/ has the split of the earlier images in it."""
    splits_below = defaultdict(set)
    on_disk = (entry for entry in used(earlier) if not archives.is_packed(entry.file))
    for folder, split in {(e.file.location.rpartition("/")[0], e.split) for e in on_disk}:
        for parent in _split_named_parents(folder):
            splits_below[parent].add(split)
    parents_of = cache(_split_named_parents)
    for entry in used(extra.entries):
        for parent in parents_of(entry.file.location.rpartition("/")[0]):
            split = split_named(posixpath.basename(parent))
            if not entry.split and splits_below.get(parent) == {split}:
                entry.split = split


def _split_named_parents(folder: str) -> list[str]:
    """The folder and those above it, as far as they have a split's name, innermost first."""
    parts = folder.split("/")
    ends = range(len(parts), 0, -1)
    return ["/".join(parts[:end]) for end in ends if split_named(parts[end - 1])]


def _add(entry: Entry, same_file: Entry | None, split_by_group: dict[str, str]) -> bool:
    """Place a new image with its group, or where the dataset had it without a label."""
    if same_file and same_file.cause and same_file.cause.is_by_choice:
        entry.ignore(same_file.cause)
        return False
    if same_file:
        entry.split = same_file.split or entry.split
        entry.group = same_file.group or entry.group
        same_file.ignore(Reason(ReasonKind.LABELLED_LATER))
    entry.split = split_by_group.get(entry.group, entry.split)
    return True
