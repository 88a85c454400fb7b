"""A snapshot of a dataset for one run: its manifest, and where each split's pixels are cached."""

import hashlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import DIGEST_BYTES, Preprocessing
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.labels import MULTI_LABEL
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import manifest
from pixkiln.tasks.data.manifest import Entry, ReasonKind
from pixkiln.tasks.data.near_duplicates import SEARCH_VERSION
from pixkiln.tasks.data.pixel_cache import PixelCache
from pixkiln.tasks.data.scan import DatasetScan
from pixkiln.tasks.data.splits import group_numbers
from pixkiln.tasks.runtime.home import cached_folder, fingerprint

log = logging.getLogger(__name__)
_LAYOUT_VERSION = 3
"""Increase this whenever the files in a dataset's cache folder change."""


_STORED_FILE = "stored_labels.json"


@dataclass(frozen=True, kw_only=True)
class StoredLabelCounts:
    """How many of the images in a dataset's splits have their label from the model's store."""

    used: int = 0
    added: int = 0
    """Images that only the store has."""
    relabelled: int = 0
    tested: int = 0
    left_out: int = 0
    """Images that are in no split, such as the near-duplicates of a test image."""
    new_classes: tuple[str, ...] = ()
    """The classes that only the store has."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A small record of a prepared dataset. The manifest and the pixels are in the cache."""

    title: str
    digest: str
    """Identifies this version of the dataset by content, labels and splits."""
    classes: tuple[str, ...]
    counts: dict[str, int]
    """The number of images in train, val and test, and of ignored and skipped files."""
    preprocessing: Preprocessing
    """How the cached pixels were decoded. A model adds normalization and test-time augmentation."""
    side: int
    """The typical longer side of the original images, in pixels."""
    has_test_split: bool
    """Whether the test split came from the user."""
    has_val_split: bool = False
    """Whether the validation split came from the user."""
    source_digest: str = ""
    """What `digest` would be with all near-duplicates left in. Only the user's changes alter it."""
    folder: Path
    """The cache folder with the manifest, the list of packs, and each split's rows and digests."""
    multi_label: bool = False
    """Whether an image has any number of labels. `label_sets` says what its row then holds."""
    stored_labels: StoredLabelCounts = StoredLabelCounts()


def build_dataset(scan: DatasetScan) -> Dataset:
    """Write the scan to the cache, unless an identical one is already there."""
    # Sorted by content, so that renaming a file does not change the order of training.
    images = sorted(manifest.used(scan.entries), key=lambda entry: entry.digest)
    packs, rows = scan.pixels.locate([entry.digest for entry in images])
    class_indices = {name: index for index, name in enumerate(scan.classes)}
    if scan.multi_label:
        label_sets = sorted({entry.labels for entry in images})
    else:
        label_sets = [(name,) for name in scan.classes]
    set_indices = {labels: index for index, labels in enumerate(label_sets)}
    rows["label"] = [set_indices[entry.labels] for entry in images]

    kinds = {
        "added": scan.from_store.added,
        "relabelled": scan.from_store.relabelled,
        "selected": scan.selected,
    }
    from_store = {kind: sorted(each.hex() for each in digests) for kind, digests in kinds.items()}

    def fill(folder: Path) -> None:
        (folder / _STORED_FILE).write_text(json.dumps(from_store))
        manifest.write_manifest(folder / manifest.MANIFEST_FILE, scan.entries)
        (folder / "packs.json").write_text(json.dumps(packs))
        indexed_sets = [sorted(class_indices[name] for name in labels) for labels in label_sets]
        (folder / "label_sets.json").write_text(json.dumps(indexed_sets))
        near_duplicates = {digest.hex(): group for digest, group in scan.near_duplicates.items()}
        (folder / "near_duplicates.json").write_text(json.dumps(near_duplicates))
        groups = group_numbers(images, scan.near_duplicates)
        for split in manifest.SPLITS:
            in_split = np.array([entry.split == split for entry in images], bool)
            np.save(folder / f"{split}.npy", rows[in_split])
            np.save(folder / f"{split}.groups.npy", groups[in_split])
            digests = b"".join(entry.digest for entry in images if entry.split == split)
            (folder / f"{split}.digests").write_bytes(digests)

    causes = {entry.cause.kind for entry in scan.entries if entry.cause}
    has_left_out_more = ReasonKind.NEAR_DUPLICATE in causes  # That comes after the scan.
    digest = manifest.version_digest(scan.entries) if has_left_out_more else scan.digest
    listing = _listing_digest(scan.entries)
    versions = (scan.preprocessing.decoding, SEARCH_VERSION, _LAYOUT_VERSION)
    cache_key = fingerprint(digest, scan.digest, packs, listing, versions, from_store)
    return Dataset(
        title=scan.title,
        digest=digest,
        classes=tuple(scan.classes),
        counts=_count_entries(scan.entries),
        preprocessing=scan.preprocessing,
        side=scan.side,
        has_test_split=scan.has_test_split,
        has_val_split=scan.has_val_split,
        source_digest=scan.digest,
        folder=cached_folder("datasets", cache_key, fill),
        multi_label=scan.multi_label,
        stored_labels=_count_stored(scan, images),
    )


def _count_stored(scan: DatasetScan, images: Iterable[Entry]) -> StoredLabelCounts:
    splits = {entry.digest: entry.split for entry in images if entry.digest in scan.stored}
    listed = {entry.digest for entry in scan.entries if entry.digest in scan.stored}
    return StoredLabelCounts(
        used=len(splits),
        added=len(splits.keys() & scan.from_store.added),
        relabelled=len(splits.keys() & scan.from_store.relabelled),
        tested=sum(split == "test" for split in splits.values()),
        left_out=len(listed) - len(splits),
        new_classes=tuple(sorted(scan.from_store.new_classes)),
    )


def stored_digests(
    dataset: Dataset, kind: Literal["added", "relabelled", "selected"]
) -> set[bytes]:
    """The images that the model's label store has added or relabelled, or keeps for training."""
    return set(map(bytes.fromhex, json.loads((dataset.folder / _STORED_FILE).read_bytes())[kind]))


def _listing_digest(entries: Iterable[Entry]) -> str:
    """A digest of the manifest's other fields, which `version_digest` leaves out."""
    digest = hashlib.sha256()
    for entry in entries:
        file = entry.file
        fields = (file.location, file.name, file.stamp, entry.labels, entry.group, entry.reason)
        digest.update(ascii(fields).encode())
    return digest.hexdigest()


def _count_entries(entries: Iterable[Entry]) -> dict[str, int]:
    counts = Counter(entry.split if entry.status == "used" else entry.status for entry in entries)
    return {key: counts[key] for key in (*manifest.SPLITS, "ignored", "skipped")}


def pack_paths(dataset: Dataset) -> list[str]:
    return list(json.loads((dataset.folder / "packs.json").read_bytes()))


def split_rows(dataset: Dataset, *splits: str) -> NDArray[np.void]:
    """The pack, row and label of each image in these splits."""
    return np.concatenate([np.load(dataset.folder / f"{split}.npy") for split in splits])


def split_images(dataset: Dataset, *splits: str) -> PackedImages:
    """The cached pixels of these splits, in the order of `split_rows`."""
    return PackedImages(pack_paths(dataset), split_rows(dataset, *splits), dataset.preprocessing)


def used_entries(dataset: Dataset) -> list[Entry]:
    """The manifest's entry for each image that is in a split."""
    return manifest.used(manifest.read_manifest(dataset.folder / manifest.MANIFEST_FILE))


def label_sets(dataset: Dataset) -> list[tuple[int, ...]]:
    """The class indices that each value of a row's `label` stands for.

    In a multi-label dataset, `label` numbers the distinct sets of classes, of which one may be
    empty. In a single-label dataset, set `i` holds only class `i`.
    """
    stored = json.loads((dataset.folder / "label_sets.json").read_bytes())
    return [tuple(indices) for indices in stored]


def label_matrix(dataset: Dataset) -> NDArray[np.bool_]:
    """`label_sets` as sets x classes. Indexing it with the rows' labels gives multi-hot targets."""
    return MULTI_LABEL.targets(label_sets(dataset), len(dataset.classes))


def split_groups(dataset: Dataset, *splits: str) -> NDArray[np.int64]:
    """A number for each image, in the order of `split_rows`.

    Copies, near-duplicates and the images of one group share a number. They must stay in one fold,
    and count as one sample in an interval.
    """
    return np.concatenate([np.load(dataset.folder / f"{split}.groups.npy") for split in splits])


def near_duplicate_groups(dataset: Dataset) -> dict[bytes, int]:
    """By digest, a group's number for each image that has near-duplicates, used or left out."""
    stored = json.loads((dataset.folder / "near_duplicates.json").read_bytes())
    return {bytes.fromhex(digest): group for digest, group in stored.items()}


def split_digests(dataset: Dataset, *splits: str) -> list[bytes]:
    """The digest of each image in these splits, in the order of `split_rows`."""
    joined = b"".join((dataset.folder / f"{split}.digests").read_bytes() for split in splits)
    return [joined[start : start + DIGEST_BYTES] for start in range(0, len(joined), DIGEST_BYTES)]


def load_images(
    dataset: Dataset, splits: tuple[str, ...], preprocessing: Preprocessing, limits: Limits
) -> tuple[PackedImages, list[bytes]]:
    """The images of these splits, and their digests.

    With another size, decoder or value range than the dataset's, the images may have to be decoded
    again. A file that has changed since the dataset was prepared is then left out.
    """
    rows = split_rows(dataset, *splits)
    digests = split_digests(dataset, *splits)
    if preprocessing.decoding == dataset.preprocessing.decoding:
        return PackedImages(pack_paths(dataset), rows, preprocessing), digests

    wanted = [entry for entry in used_entries(dataset) if entry.split in splits]
    pixels = PixelCache(preprocessing)
    pixels.fill(wanted, limits)
    packs, resized_rows = pixels.locate(digests)
    resized_rows["label"] = rows["label"]
    is_cached = resized_rows["pack"] >= 0
    if not is_cached.all():
        log.warning(f"{(~is_cached).sum()} file(s) changed or vanished since the run began.")
    images = PackedImages(packs, resized_rows[is_cached], preprocessing)
    return images, list(compress(digests, is_cached))


def resized(dataset: Dataset, size: int, limits: Limits) -> Dataset:
    """The same images and splits at another size. The source is not listed again."""
    preprocessing = replace(dataset.preprocessing, size=size)
    if preprocessing == dataset.preprocessing:
        return dataset
    pixels = PixelCache(preprocessing)
    digests = split_digests(dataset, *manifest.SPLITS)
    wanted = set(digests)
    pixels.fill([entry for entry in used_entries(dataset) if entry.digest in wanted], limits)
    packs, rows = pixels.locate(digests)
    if missing := (rows["pack"] < 0).sum():
        raise PixkilnError(f"{missing:,} file(s) changed or vanished since the run began.")
    rows["label"] = split_rows(dataset, *manifest.SPLITS)["label"]

    def fill(folder: Path) -> None:
        shutil.copytree(dataset.folder, folder, dirs_exist_ok=True)
        (folder / "packs.json").write_text(json.dumps(packs))
        ends = np.cumsum([dataset.counts[split] for split in manifest.SPLITS])
        for split, of_split in zip(manifest.SPLITS, np.split(rows, ends[:-1]), strict=True):
            np.save(folder / f"{split}.npy", of_split)

    folder = cached_folder("datasets", fingerprint(dataset.folder.name, size, packs), fill)
    return replace(dataset, preprocessing=preprocessing, folder=folder)


def resplit(dataset: Dataset, train: NDArray[np.int64], val: NDArray[np.int64]) -> Dataset:
    """A dataset to try a recipe on. It has no test split, and its manifest is the original's.

    `train` and `val` are indices into the dataset's training images and then validation images.
    """
    chosen = {"train": train, "val": val, "test": train[:0]}
    digest = fingerprint(dataset.digest, train.tolist(), val.tolist())

    def fill(folder: Path) -> None:
        shutil.copytree(dataset.folder, folder, dirs_exist_ok=True)
        rows, groups = split_rows(dataset, "train", "val"), split_groups(dataset, "train", "val")
        digests = split_digests(dataset, "train", "val")
        for split, indices in chosen.items():
            np.save(folder / f"{split}.npy", rows[indices])
            np.save(folder / f"{split}.groups.npy", groups[indices])
            (folder / f"{split}.digests").write_bytes(b"".join(digests[each] for each in indices))

    return replace(
        dataset,
        digest=digest,
        counts=dataset.counts | {split: len(indices) for split, indices in chosen.items()},
        has_val_split=False,
        folder=cached_folder("datasets", fingerprint(dataset.folder.name, digest), fill),
    )
