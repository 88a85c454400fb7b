"""Keeping near-duplicates from crossing a split or a fold, where they would inflate the scores."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set

from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS, Entry, Reason, ReasonKind, used
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.scan import DatasetScan

_MIN_BURST = 3
_MAX_SIDE_RATIO_IN_BURST = 1.15

Splits = Mapping[bytes, str]
"""By the image's digest."""


def leave_out_near_duplicates(
    scan: DatasetScan, earlier_splits: Callable[[], Splits] = dict
) -> None:
    """Use each group of near-duplicates in one split, and skip its images in the others.

    So no image changes its split. `earlier_splits` gives those of the model that is retrained. It
    is called only if some group lies in several splits.
    """
    members = defaultdict(list)
    for entry in used(scan.entries):
        if entry.digest in scan.near_duplicates:
            members[scan.near_duplicates[entry.digest]].append(entry)
    crossing = [group for group in members.values() if len({each.split for each in group}) > 1]
    earlier = earlier_splits() if crossing else {}
    for group in crossing:
        lead = _lead(group, scan, earlier)
        for entry in group:
            if entry.split != lead.split:
                details: dict[str, object] = {"split": lead.split, "name": lead.file.name}
                entry.skip(Reason(ReasonKind.NEAR_DUPLICATE, details))


def _lead(group: Sequence[Entry], scan: DatasetScan, earlier: Splits) -> Entry:
    """The image whose split the group is used in."""
    most_held_out = max(group, key=lambda entry: SPLITS.index(entry.split))
    if scan.has_test_split and most_held_out.split == "test":
        return most_held_out
    if scan.has_val_split:
        return most_held_out

    # A frame that arrives later must not turn a test scene into a training scene, or the reverse.
    known = [entry for entry in group if earlier.get(entry.digest) == entry.split]
    if len({entry.split for entry in known}) == 1:
        return known[0]

    # Nearly every video has a frame in the test split, so if that always won, nothing would be left
    # to train on. One frame decides instead, chosen by bytes of its hash that its split ignores.
    if _is_burst([scan.pixels.sides[digest] for digest in {entry.digest for entry in group}]):
        return min(group, key=lambda entry: entry.digest[8:])
    return most_held_out


def _is_burst(sides: Sequence[int]) -> bool:
    """Whether several images have about the same size, unlike resized copies."""
    in_order = sorted(sides)
    spans = zip(in_order, in_order[_MIN_BURST - 1 :], strict=False)
    return any(largest <= _MAX_SIDE_RATIO_IN_BURST * smallest for smallest, largest in spans)


def near_duplicates_of(seen: Set[bytes], data: Dataset) -> set[bytes]:
    """The digests of the dataset's other images that are near-duplicates of those in `seen`.

    The images that `leave_out_near_duplicates` skipped count too.
    """
    groups = prepared.near_duplicate_groups(data)
    seen_groups = {group for digest, group in groups.items() if digest in seen}
    return {digest for digest, group in groups.items() if group in seen_groups} - seen
