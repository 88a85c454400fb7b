"""Assigning images to train, val and test, and to folds. A group is never divided.

An image's split depends only on a hash of its group or content, so adding other images to a
dataset never moves it.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from pixkiln.tasks.data.manifest import SPLITS, Entry, Reason, ReasonKind, used

# Registered models were tested on the splits that these thresholds give, so they must never change.
_TEST_BELOW = 0.2
_VAL_BELOW = 0.3

NOT_HELD_OUT = -1
_FOLDS = 5
_MIN_GROUPS_FOR_ONE_FOLD = 5_000
"""From here on, one fold is enough to choose and calibrate by, at a fifth of the cost."""
_MAX_FOLD_IMAGES = 20_000


def connected_groups(count: int, pairs: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """For each of `count` items, the lowest item that a chain of pairs leads to."""
    if not pairs:
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    first, second = np.transpose(pairs)
    graph = coo_array((np.ones(len(pairs), bool), (first, second)), shape=(count, count))
    _, components = csgraph.connected_components(graph, directed=False)
    _, lowest_items = np.unique(components, return_index=True)
    groups: NDArray[np.int64] = lowest_items[components]
    return groups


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


def assign_folds(
    labels: NDArray[np.int32], groups: NDArray[np.int64], seed: int
) -> NDArray[np.int8]:
    """Each image's fold, or `NOT_HELD_OUT`."""
    _, sizes = np.unique(groups, return_counts=True)
    if len(sizes) < 2:
        return np.full(len(labels), NOT_HELD_OUT, np.int8)
    num_parts = max(_FOLDS, math.ceil(len(labels) / _MAX_FOLD_IMAGES))
    parts = deal_groups(labels, groups, num_parts, seed)
    # Kish's effective number. With a few large groups, one fold could miss whole classes.
    effective_groups = len(labels) ** 2 / (sizes**2).sum()
    num_folds = 1 if effective_groups >= _MIN_GROUPS_FOR_ONE_FOLD else _FOLDS
    parts[parts >= num_folds] = NOT_HELD_OUT
    return parts.astype(np.int8)


def deal_groups(
    labels: NDArray[np.integer], groups: NDArray[np.int64], num_parts: int, seed: int
) -> NDArray[np.int64]:
    """Each image's part. The groups of each class are dealt out to the parts in turn."""
    _, first_images, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    num_groups = len(first_images)
    shuffled = np.random.default_rng(seed).permutation(num_groups)
    by_class = shuffled[np.argsort(labels[first_images[shuffled]], kind="stable")]
    parts = np.empty(num_groups, np.int64)
    parts[by_class] = np.arange(num_groups) % num_parts
    return parts[group_indices]
