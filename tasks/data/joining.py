"""Joining an extra dataset to the images before it, so that none of those changes its split."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from pixkiln.tasks.data.formats import roboflow
from pixkiln.tasks.data.formats.records import Listing, place_of, split_named
from pixkiln.tasks.data.manifest import SPLITS, Entry, Reason, ReasonKind, class_names, used
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage import archives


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


def join(earlier: Sequence[Entry], extra: Listing) -> None:
    """Relabel the earlier images that `extra` also has. Both must have their digests."""
    _warn_of_new_classes(earlier, extra)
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
    added = 0
    for entry in used(extra.entries):
        copies = copies_by_digest.get(entry.digest)
        if not copies:
            added += _add(entry, left_out.get(place_of(entry)), split_by_group)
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
    extra.findings.notes.append(
        f"Extra dataset ({extra.format}): {added:,} new image(s), {len(relabelled):,} relabelled."
    )


def _warn_of_new_classes(earlier: Sequence[Entry], extra: Listing) -> None:
    known = class_names(earlier)
    new = class_names(used(extra.entries)) - known
    if known and new:
        extra.findings.warnings.append(
            f"An extra dataset has new classes: {format_list(sorted(new))}. Check their spelling."
        )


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
