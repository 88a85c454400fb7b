"""The pixel cache: each distinct image is decoded once for each size, into memory-mapped packs.

A pack is a folder with two files: `pixels` holds the raw images one after another, and
`digests.npy` holds their keys in the same order. A pack never changes, so reading takes no lock. If
one is deleted or damaged, its images are decoded again when they are next needed. An image that is
in several packs is read from the newest.

An ordinary image's key is the digest of its file. For a TIFF or a deep image, the key also covers
the decoder's version and the value range. So a new range decodes only the images that it changes.
"""

import fcntl
import os
import shutil
import statistics
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import atomic_folder, remove_temporary_files
from pixkiln.model_zoo.card import DIGEST_BYTES, Preprocessing
from pixkiln.model_zoo.images.decoder import longer_side
from pixkiln.model_zoo.images.packs import ROW
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.decoding import PixelDecoder, decode_files
from pixkiln.tasks.data.digest_cache import DigestCache, ImageRecord, open_digest_cache
from pixkiln.tasks.data.manifest import Entry, Reason
from pixkiln.tasks.runtime.home import (
    announced_lock,
    cache,
    fingerprint,
    is_intact,
    protect_from_pruning,
    record_checksums,
)
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.storage.archives import is_packed
from pixkiln.tasks.storage.base import StoredFile, is_s3
from pixkiln.tasks.storage.store import describe_file

_MAX_PACK_BYTES = 2**30
_MAX_SMALL_PACKS = 32
"""A run keeps each of its packs open, and a growing folder adds a pack every night."""
_SIDE_SAMPLES = 31
_DIGEST_DTYPE = np.dtype(f"S{DIGEST_BYTES}")

_KeyAndPixels = tuple[bytes, bytes]


def typical_side(entries: Sequence[Entry], limits: Limits) -> int:
    """The median longer side of an evenly spaced sample of the images. 0 if none is readable."""
    stride = max(1, len(entries) // _SIDE_SAMPLES)
    files = [entry.file for entry in entries[::stride]]
    sides = []
    uncached = []
    with open_digest_cache() as digest_cache:
        for file, record in zip(files, digest_cache.lookup(files), strict=True):
            if record:
                sides.append(record.side)
            else:
                uncached.append(file)
    results = decode_files(uncached, longer_side, limits)
    sides += [result for result in results if not isinstance(result, Reason)]
    return statistics.median_high(sides) if sides else 0


class PixelCache:
    """The packs of one image size, with an index from an image's key to its pack and row.

    With `only_measure_deep`, deep images are measured but not stored, since their value range is
    not known yet.
    """

    def __init__(self, preprocessing: Preprocessing, *, only_measure_deep: bool = False) -> None:
        self._preprocessing = preprocessing
        self._decoder = PixelDecoder(
            preprocessing=preprocessing,
            only_measure_deep=only_measure_deep,
            cached_keys=np.zeros(0, _DIGEST_DTYPE),
        )
        self._name = f"{preprocessing.size}px-v1"
        self._folder = cache() / "pixels" / self._name
        self._images_per_pack = max(1, _MAX_PACK_BYTES // preprocessing.image_bytes)
        self.unusual: dict[bytes, ImageRecord] = {}
        """By digest, the record of each TIFF or deep image that `fill` was given."""
        self.sides: dict[bytes, int] = {}
        """By digest, the original's longer side, for each image that `fill` was given."""

    def fill(self, entries: Sequence[Entry], limits: Limits) -> int:
        """Set each entry's digest and cache its pixels, or mark it as skipped.

        Returns the number of images that had to be decoded.
        """
        _restore_inodes(entry.file for entry in entries if entry.digest)
        with open_digest_cache() as digest_cache:
            missing = self._missing(entries, digest_cache)
            if not missing:
                return 0
            # Runs on one dataset take turns, so that each image is decoded once. Others go on.
            name = f"{self._name}-{fingerprint(entries[0].file.location)[:2]}"
            reason = f"another run is decoding images at {self._preprocessing.size} px"
            with announced_lock(name, reason):
                return self._decode(self._missing(missing, digest_cache), digest_cache, limits)

    def locate(self, digests: Sequence[bytes]) -> tuple[list[str], NDArray[np.void]]:
        """The paths of the packs that hold these images, and a `ROW` for each image.

        A row's `pack` is an index into those paths, or -1 if the image is not cached. Call `fill`
        first.
        """
        unusual, key = self.unusual, self._decoder.key
        keys = [key(unusual[digest]) if digest in unusual else digest for digest in digests]
        wanted = np.array(keys, _DIGEST_DTYPE)
        positions = self._find(wanted)
        if self._merge_small_packs(positions):
            positions = self._find(wanted)
        rows = self._rows[positions]

        # Keep only the packs that are needed, and number them from 0.
        is_cached = positions >= 0
        needed, renumbered = np.unique(rows["pack"][is_cached], return_inverse=True)
        rows["pack"][is_cached] = renumbered
        packs = [self._packs[number] for number in needed]
        if not all(map(protect_from_pruning, packs)):  # One was pruned after the index was read.
            self._read_index()
            return self.locate(digests)
        return [str(pack / "pixels") for pack in packs], rows

    def _missing(self, entries: Sequence[Entry], digest_cache: DigestCache) -> list[Entry]:
        """Set the digests that are known, and return the entries whose files must be read."""
        records = digest_cache.lookup([entry.file for entry in entries])
        needing_pixels = []
        for entry, record in zip(entries, records, strict=True):
            self._note(entry, record)
            if not record or self._decoder.stores(record):
                needing_pixels.append(entry)
        self._read_index()
        _, rows = self.locate([entry.digest for entry in needing_pixels])
        return list(compress(needing_pixels, rows["pack"] < 0))

    def _note(self, entry: Entry, record: ImageRecord | None) -> None:
        entry.digest = record.digest if record else b""
        if record:
            self.sides[record.digest] = record.side
            if record.traits:
                self.unusual[record.digest] = record

    def _find(self, keys: NDArray[np.bytes_]) -> NDArray[np.intp]:
        """Each key's position in the index. -1, the sentinel's, if it is not there."""
        positions = np.searchsorted(self._digests[:-1], keys)
        is_cached = (self._digests[positions] == keys) & (self._rows["pack"][positions] >= 0)
        return np.where(is_cached, positions, -1)

    def _read_index(self) -> None:
        """Set `_packs`, the sorted `_digests` of all their images, and the matching `_rows`."""
        self._packs: list[Path] = []
        digests_by_pack = []
        rows_by_pack = []
        for pack in newest_first(self._folder.glob("[!.]*"), "pixels"):
            digests = self._read_digests(pack)
            if digests is None:
                continue
            rows = np.zeros(len(digests), ROW)
            rows["pack"] = len(self._packs)
            rows["row"] = np.arange(len(digests))
            self._packs.append(pack)
            digests_by_pack.append(digests)
            rows_by_pack.append(rows)

        # Both arrays end in a sentinel, because `searchsorted` can return the index past the end.
        all_digests = np.concatenate([*digests_by_pack, np.zeros(1, _DIGEST_DTYPE)])
        all_rows = np.concatenate([*rows_by_pack, np.full(1, -1, ROW)])
        order = np.append(np.argsort(all_digests[:-1], kind="stable"), -1)
        self._digests = all_digests[order]
        self._rows = all_rows[order]

    def _read_digests(self, pack: Path) -> NDArray[np.bytes_] | None:
        """None if the pack is damaged, or has just been deleted."""
        if not is_intact(pack):
            return None
        try:
            digests: NDArray[np.bytes_] = np.load(pack / "digests.npy")
            size = (pack / "pixels").stat().st_size
        except (OSError, ValueError, EOFError):
            return None
        return digests if size == len(digests) * self._preprocessing.image_bytes else None

    def _decode(self, entries: Sequence[Entry], digest_cache: DigestCache, limits: Limits) -> int:
        """Decode the entries into as many new packs as they need. Returns the images written."""
        decoder = replace(self._decoder, cached_keys=self._digests[:-1])
        records: list[tuple[StoredFile, ImageRecord]] = []
        new_keys: set[bytes] = set()

        def new_images(start: int) -> Iterator[_KeyAndPixels]:
            chunk = entries[start : start + self._images_per_pack]
            for index, (entry, result) in enumerate(zip(chunk, results, strict=False), start):
                report(index)
                if isinstance(result, Reason):
                    self._note(entry, None)
                    entry.skip(result)
                    continue
                record, pixels = result
                self._note(entry, record)
                if not record.is_deep or decoder.measures:
                    records.append((entry.file, record))
                if pixels is not None and (key := decoder.key(record)) not in new_keys:
                    new_keys.add(key)
                    yield key, pixels

        with (
            progress("Decoding", len(entries), "images") as report,
            closing(decode_files([entry.file for entry in entries], decoder, limits)) as results,
        ):
            for start in range(0, len(entries), self._images_per_pack):
                self._write_pack(new_images(start))
                digest_cache.update(records)
                records.clear()
        self._read_index()
        return len(new_keys)

    def _merge_small_packs(self, positions: NDArray[np.intp]) -> bool:
        """Copy these images out of the smallest packs, if there are too many. Returns whether so.

        The old packs stay for whoever else needs them, until they are pruned.
        """
        positions = np.unique(positions[positions >= 0])
        packs = self._rows["pack"][positions]
        counts = np.bincount(packs)
        small = np.flatnonzero((counts > 0) & (counts < self._images_per_pack / 2))
        if len(small) <= _MAX_SMALL_PACKS:
            return False
        smallest = small[np.argsort(counts[small], kind="stable")][: -_MAX_SMALL_PACKS // 2]
        images = (
            image for pack in smallest for image in self._stored(pack, positions[packs == pack])
        )
        for _ in range(0, counts[smallest].sum(), self._images_per_pack):
            self._write_pack(islice(images, self._images_per_pack))
        self._read_index()
        return True

    def _stored(self, pack: int, positions: NDArray[np.intp]) -> Iterator[_KeyAndPixels]:
        size = self._preprocessing.image_bytes
        with suppress(FileNotFoundError), (self._packs[pack] / "pixels").open("rb") as file:
            for position in positions:
                file.seek(int(self._rows["row"][position]) * size)
                yield self._digests[position], file.read(size)

    def _write_pack(self, images: Iterable[_KeyAndPixels]) -> None:
        keys = []
        pack = self._folder / uuid.uuid4().hex
        with _writing_in(self._folder), atomic_folder(pack) as draft:
            with (draft / "pixels").open("wb") as out:
                for key, pixels in images:
                    keys.append(key)
                    out.write(pixels)
            np.save(draft / "digests.npy", np.array(keys, _DIGEST_DTYPE))
            if keys:
                record_checksums(pack, draft)
        if keys:
            protect_from_pruning(pack)
        else:
            shutil.rmtree(pack, ignore_errors=True)


def _restore_inodes(files: Iterable[StoredFile]) -> None:
    """A manifest does not store them, and the digest cache would take each file for a new one."""
    for file in files:
        if not (file.inode or is_s3(file.location) or is_packed(file)):
            file.inode = describe_file(file.location, file.name).inode


def newest_first(entries: Iterable[Path], file: str) -> list[Path]:
    """Cache entries by when their `file` was written. A folder's own time is its last use."""
    dated = []
    for entry in entries:
        with suppress(OSError):
            dated.append(((entry / file).stat().st_mtime_ns, entry))
    return [entry for _, entry in sorted(dated, reverse=True)]


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Writers share a lock on the folder. One that is alone removes the drafts of killed ones."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(BlockingIOError):  # Another writer is at work.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_temporary_files(folder)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
