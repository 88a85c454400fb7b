"""Near-duplicates on both sides of a split or of a fold, which inflate the scores."""

from collections.abc import Set
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.tasks._datasets import near_duplicates, prepared
from pixkiln.tasks._datasets.components import connected_groups
from pixkiln.tasks._datasets.manifest import SPLITS
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._system.home import cached_folder, fingerprint
from pixkiln.tasks._system.text import format_list

_GROUPS_FILE = "groups.npy"


def near_duplicates_of(seen: Set[bytes], data: Dataset) -> set[bytes]:
    """The digests of the dataset's other images that are near-duplicates of those in `seen`."""
    digests = prepared.split_digests(data, *SPLITS)
    is_seen = np.array([digest in seen for digest in digests], bool)
    if not is_seen.any():
        return set()
    groups = _groups(data)
    return set(compress(digests, np.isin(groups, groups[is_seen]) & ~is_seen))


def leakage_warning(data: Dataset) -> str | None:
    training = set(prepared.split_digests(data, "train", "val"))
    leaked = near_duplicates_of(training, data)
    if not leaked:
        return None
    entries = prepared.used_entries(data)
    names = format_list(entry.file.name for entry in entries if entry.digest in leaked)
    return (
        f"{len(leaked):,} of the {data.counts['test']:,} test images have a near-duplicate in "
        f"training, which inflates the scores: {names}. To see them, run pixkiln review."
    )


def joined_groups(data: Dataset, *splits: str) -> NDArray[np.int64]:
    """Like `prepared.split_groups`, and near-duplicates also share a number."""
    groups = prepared.split_groups(data, *SPLITS)
    originals = _groups(data)
    labels = prepared.split_rows(data, *SPLITS)["label"]
    # Most of a class may look the same, as blank images do. One fold must not take them all.
    is_most_of_class = 2 * np.bincount(originals)[originals] > np.bincount(labels)[labels]
    is_pair = (groups != groups[originals]) & ~is_most_of_class
    pairs = np.column_stack([groups, groups[originals]])[is_pair]
    joined = connected_groups(int(groups.max()) + 1, pairs.tolist())
    return joined[prepared.split_groups(data, *splits)]


def _groups(data: Dataset) -> NDArray[np.int64]:
    def fill(folder: Path) -> None:
        images = prepared.split_images(data, *SPLITS)
        np.save(folder / _GROUPS_FILE, near_duplicates.near_duplicate_groups(images, data.side))

    key = fingerprint(data.digest, data.preprocessing.decoding, data.side, near_duplicates.VERSION)
    groups: NDArray[np.int64] = np.load(cached_folder("duplicates", key, fill) / _GROUPS_FILE)
    return groups
