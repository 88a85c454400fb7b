"""Assigning images to train, val and test, and preventing data leakage between those splits.

An image's split depends only on a hash of its group or content, so adding other images to a
dataset never moves it.
"""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from pixkiln.tasks._datasets.components import connected_groups
from pixkiln.tasks._datasets.manifest import SPLITS, Entry, used
from pixkiln.tasks._datasets.reasons import Reason, ReasonKind

# Registered models were tested on the splits that these thresholds give, so they must never change.
_TEST_BELOW = 0.2
_VAL_BELOW = 0.3


def assign_splits(entries: Sequence[Entry], extra: Sequence[Entry] = ()) -> None:
    """Keep the user's splits, and take any that are missing out of the training images.

    The `extra` images follow the same rule, but have no say in it, so they move no other image.
    """
    images = used(entries)
    user_splits = {entry.split for entry in images}
    has_val = "val" in user_splits
    has_test = "test" in user_splits
    if has_val and not has_test:  # The user's only held-out split becomes the test split.
        for entry in (*entries, *extra):
            if entry.split == "val":
                entry.split = "test"
        has_val = False
        has_test = True

    for entry in (*images, *extra):
        if entry.split in ("", "train"):
            fraction = int.from_bytes(split_key(entry)[:8]) / 2**64
            if fraction < _TEST_BELOW and not has_test:
                entry.split = "test"
            elif _TEST_BELOW <= fraction < _VAL_BELOW and not has_val:
                entry.split = "val"
            else:
                entry.split = "train"


def split_key(entry: Entry) -> bytes:
    """The hash that decides the image's split: of its group if it has one, else of its content."""
    if entry.split_key:
        return entry.split_key
    return hashlib.sha256(ascii(entry.group).encode()).digest() if entry.group else entry.digest


def remove_leaks_and_duplicates(entries: Sequence[Entry]) -> None:
    """Use each image and each group in only one split: test before val, and val before train."""
    _keep_groups_in_one_split(entries)
    by_digest = sorted(used(entries), key=lambda entry: entry.digest)
    for _, same_digest in groupby(by_digest, key=lambda entry: entry.digest):
        copies = list(same_digest)
        if len(copies) > 1:
            _resolve_copies(copies)


def _keep_groups_in_one_split(entries: Sequence[Entry]) -> None:
    grouped = [entry for entry in used(entries) if entry.group]
    first_by_group: dict[str, Entry] = {}
    for entry in sorted(grouped, key=_test_first):
        kept = first_by_group.setdefault(entry.group, entry)
        if kept.split != entry.split:
            entry.skip(_leak_reason(ReasonKind.GROUP_HELD_OUT, kept))


def _resolve_copies(copies: Sequence[Entry]) -> None:
    """Decide which of several files with the same content are used."""
    if copies[0].multi_label:  # As when an image with two tags is exported to two class folders.
        all_labels = tuple(sorted({name for copy in copies for name in copy.labels}))
        for copy in copies:
            copy.labels = all_labels
    quoted_labels = sorted({f'"{copy.label}"' for copy in copies})
    if len(quoted_labels) > 1:
        conflict = Reason(ReasonKind.CONFLICTING_LABELS, {"labels": " and ".join(quoted_labels)})
        for copy in copies:
            copy.skip(conflict)
        return
    kept, *others = sorted(copies, key=_test_first)
    for other in others:
        if other.split != kept.split:
            other.skip(_leak_reason(ReasonKind.IMAGE_HELD_OUT, kept))
        elif other.split != "train" or other.multi_label:
            # A score must count each image once, and so must an image with a row for each label.
            other.ignore(Reason(ReasonKind.DUPLICATE, {"name": kept.file.name}))


def group_numbers(
    images: Sequence[Entry], near_duplicates: Mapping[bytes, int]
) -> NDArray[np.int64]:
    """A number for each image. Copies, near-duplicates and the images of one group share theirs."""
    first_with: dict[str | bytes | int, int] = {}
    pairs = []
    for index, entry in enumerate(images):
        for key in (near_duplicates.get(entry.digest, entry.digest), entry.group):
            first = index if key == "" else first_with.setdefault(key, index)
            if first != index:
                pairs.append((first, index))
    return connected_groups(len(images), pairs)


def _test_first(entry: Entry) -> int:
    """A sort key for the order test, val, train."""
    return -SPLITS.index(entry.split)


def _leak_reason(kind: ReasonKind, kept: Entry) -> Reason:
    return Reason(kind, {"split": kept.split, "name": kept.file.name})
