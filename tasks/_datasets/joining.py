"""Joining an extra dataset to the images before it, so that none of those changes its split."""

from collections import defaultdict
from collections.abc import Sequence

from pixkiln.tasks._datasets.manifest import Entry, used
from pixkiln.tasks._datasets.reasons import Reason, ReasonKind
from pixkiln.tasks._datasets.sources.records import Listing


def join(earlier: Sequence[Entry], extra: Listing) -> None:
    """Relabel the earlier images that `extra` also has. Both must have their digests."""
    copies_by_digest = defaultdict(list)
    split_by_group = {}
    for entry in used(earlier):
        copies_by_digest[entry.digest].append(entry)
        if entry.group:
            split_by_group[entry.group] = entry.split
    left_out = {_place(entry): entry for entry in earlier if entry.cause and entry.file.stamp}

    later_labels: dict[bytes, tuple[str, ...]] = {}
    relabelled = set()
    added = 0
    for entry in used(extra.entries):
        copies = copies_by_digest.get(entry.digest)
        if not copies:
            added += _add(entry, left_out.get(_place(entry)), split_by_group)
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


def _place(entry: Entry) -> tuple[str, int]:
    return entry.file.location, entry.file.offset
