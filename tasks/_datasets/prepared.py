"""A data set frozen for one run: its manifest, and where each split's pixels lie."""

import hashlib
import json
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._card import DIGEST_BYTES, Preprocessing
from pixkiln.model_zoo._packs import PackedImages
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets import manifest
from pixkiln.tasks._datasets.pixel_cache import PixelCache
from pixkiln.tasks._datasets.scan import DatasetScan
from pixkiln.tasks._system.home import cached_folder, fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A small record of a prepared data set. The bulk is in the cache."""

    title: str
    digest: str
    classes: tuple[str, ...]
    counts: dict[str, int]
    """Images in train, val and test, and files ignored and skipped."""
    preprocessing: Preprocessing
    """How the cached pixels were decoded. A model adds its own mean, std and views."""
    side: int
    """The typical longer side of the originals."""
    has_test_split: bool
    """Whether the user gave the test split."""
    folder: Path


def build_dataset(scan: DatasetScan) -> Dataset:
    entries = scan.entries
    images = sorted(manifest.used(entries), key=lambda entry: entry.digest)  # Names do not matter.
    packs, rows = scan.pixels.locate([entry.digest for entry in images])
    numbers = {name: number for number, name in enumerate(scan.classes)}
    rows["label"] = [numbers[entry.label] for entry in images]

    def fill(folder: Path) -> None:
        manifest.write_manifest(folder / manifest.MANIFEST_FILE, entries)
        (folder / "packs.json").write_text(json.dumps(packs))
        for split in manifest.SPLITS:
            here = np.array([entry.split == split for entry in images], bool)
            np.save(folder / f"{split}.npy", rows[here])
            digests = b"".join(entry.digest for entry in images if entry.split == split)
            (folder / f"{split}.digests").write_bytes(digests)

    digest, listing = manifest.version_digest(entries), hashlib.sha256()
    for e in entries:
        listing.update(
            ascii((e.file.location, e.file.name, e.file.stamp, e.group, e.reason)).encode()
        )
    counts = Counter(entry.split if entry.status == "used" else entry.status for entry in entries)
    return Dataset(
        title=scan.title,
        digest=digest,
        classes=tuple(scan.classes),
        counts={key: counts[key] for key in (*manifest.SPLITS, "ignored", "skipped")},
        preprocessing=scan.preprocessing,
        side=scan.side,
        has_test_split=bool(scan.given.keys() - {"train"}),
        folder=cached_folder("datasets", fingerprint(digest, packs, listing.hexdigest()), fill),
    )


def pack_paths(dataset: Dataset) -> list[str]:
    return list(json.loads((dataset.folder / "packs.json").read_bytes()))


def split_rows(dataset: Dataset, *splits: str) -> NDArray[np.void]:
    return np.concatenate([np.load(dataset.folder / f"{split}.npy") for split in splits])


def split_digests(dataset: Dataset, *splits: str) -> list[bytes]:
    packed = b"".join((dataset.folder / f"{split}.digests").read_bytes() for split in splits)
    return [packed[at : at + DIGEST_BYTES] for at in range(0, len(packed), DIGEST_BYTES)]


def load_images(
    dataset: Dataset, splits: tuple[str, ...], preprocessing: Preprocessing, limits: Limits
) -> tuple[PackedImages, list[bytes]]:
    """These splits at any size, with their digests. A file that has since changed is left out."""
    rows, digests = split_rows(dataset, *splits), split_digests(dataset, *splits)
    if preprocessing.size == dataset.preprocessing.size:
        return PackedImages(pack_paths(dataset), rows, preprocessing), digests
    stored = manifest.read_manifest(dataset.folder / manifest.MANIFEST_FILE)
    pixels = PixelCache(preprocessing)
    pixels.fill([e for e in stored if e.status == "used" and e.split in splits], limits)
    packs, resized = pixels.locate(digests)
    resized["label"] = rows["label"]
    found = resized["pack"] >= 0
    if not found.all():
        log.warning(f"{(~found).sum()} file(s) changed or vanished since the run began.")
    kept = [digest for digest, here in zip(digests, found, strict=True) if here]
    return PackedImages(packs, resized[found], preprocessing), kept
