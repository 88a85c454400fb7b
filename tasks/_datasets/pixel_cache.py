"""The pixel cache: each distinct image is decoded once for each size, into memory-mapped packs.

A pack is a folder with two files: `pixels` holds the raw images one after another, and
`digests.npy` holds their keys in the same order. A pack never changes. If one is deleted
or damaged, its images are decoded again when they are next needed.

An ordinary image's key is the digest of its file. For a TIFF or a deep image, the key also covers
the decoder's version and the value range. So a new range decodes only the images that it changes.
"""

import hashlib
import shutil
import statistics
import uuid
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._atomic import atomic_folder, remove_temporary_files
from pixkiln.model_zoo._card import DIGEST_BYTES, Preprocessing
from pixkiln.model_zoo._images import OpenedImage, longer_side
from pixkiln.model_zoo._packs import ROW
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.decoding import decode_files
from pixkiln.tasks._datasets.digest_cache import DigestCache, ImageRecord, open_digest_cache
from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.reasons import Reason
from pixkiln.tasks._system.checksums import checksum_file, is_intact, record_checksums
from pixkiln.tasks._system.home import cache, lock, protect_from_pruning
from pixkiln.tasks._system.progress import progress

_MAX_PACK_BYTES = 2**30
_SIDE_SAMPLES = 31
_DIGEST_DTYPE = np.dtype(f"S{DIGEST_BYTES}")


def content_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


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
        self._only_measure_deep = only_measure_deep
        # The first decoder misreads some deep images, so its records of them are not kept.
        self._measures = preprocessing.decoder_version > 1
        self._name = f"{preprocessing.size}px-v1"
        self._folder = cache() / "pixels" / self._name
        self.unusual: dict[bytes, ImageRecord] = {}
        """By digest, the record of each TIFF or deep image that `fill` was given."""
        self.sides: dict[bytes, int] = {}
        """By digest, the original's longer side, for each image that `fill` was given."""

    def fill(self, entries: Sequence[Entry], limits: Limits) -> int:
        """Set each entry's digest and cache its pixels, or mark it as skipped.

        Returns the number of images that had to be decoded.
        """
        with lock(self._name), open_digest_cache() as digest_cache:
            records = digest_cache.lookup([entry.file for entry in entries])
            needing_pixels = []
            for entry, record in zip(entries, records, strict=True):
                self._note(entry, record)
                if not record or self._is_stored(record):
                    needing_pixels.append(entry)
            self._read_index()
            _, rows = self.locate([entry.digest for entry in needing_pixels])
            missing = list(compress(needing_pixels, rows["pack"] < 0))
            remove_temporary_files(self._folder)
            return self._write_packs(missing, digest_cache, limits)

    def locate(self, digests: Sequence[bytes]) -> tuple[list[str], NDArray[np.void]]:
        """The paths of the packs that hold these images, and a `ROW` for each image.

        A row's `pack` is an index into those paths, or -1 if the image is not cached. Call `fill`
        first.
        """
        unusual = self.unusual
        keys = [self._key(unusual[digest]) if digest in unusual else digest for digest in digests]
        wanted = np.array(keys, _DIGEST_DTYPE)
        positions = np.searchsorted(self._digests[:-1], wanted)
        is_cached = (self._digests[positions] == wanted) & (self._rows["pack"][positions] >= 0)
        rows = np.full(len(digests), -1, ROW)
        rows[is_cached] = self._rows[positions[is_cached]]

        # Keep only the packs that are needed, and number them from 0.
        needed, renumbered = np.unique(rows["pack"][is_cached], return_inverse=True)
        rows["pack"][is_cached] = renumbered
        packs = [self._packs[number] for number in needed]
        if not all(map(protect_from_pruning, packs)):  # One was pruned after the index was read.
            self._read_index()
            return self.locate(digests)
        return [str(pack / "pixels") for pack in packs], rows

    def _read_index(self) -> None:
        """Set `_packs`, the sorted `_digests` of all their images, and the matching `_rows`."""
        self._packs: list[Path] = []
        digests_by_pack = []
        rows_by_pack = []
        for pack in sorted(self._folder.glob("[!.]*")):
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
        # A pack from release 0.1 has no checksums, so only its size can be checked.
        if checksum_file(pack).exists() and not is_intact(pack):
            return None
        try:
            digests: NDArray[np.bytes_] = np.load(pack / "digests.npy")
            size = (pack / "pixels").stat().st_size
        except (OSError, ValueError, EOFError):
            return None
        return digests if size == len(digests) * self._preprocessing.image_bytes else None

    def _contains(self, digest: bytes) -> bool:
        position = np.searchsorted(self._digests[:-1], digest)
        # numpy drops the trailing zero bytes of an item that it returns.
        return bool(self._digests[position] == digest.rstrip(b"\0"))

    def _write_packs(
        self, entries: Sequence[Entry], digest_cache: DigestCache, limits: Limits
    ) -> int:
        """Decode the entries into as many new packs as they need. Returns the images written."""
        images_per_pack = max(1, _MAX_PACK_BYTES // self._preprocessing.image_bytes)
        written = 0
        with progress("Decoding", len(entries), "images") as report:
            for start in range(0, len(entries), images_per_pack):
                chunk = entries[start : start + images_per_pack]
                written += self._write_pack(chunk, digest_cache, limits, report, done_before=start)
                self._read_index()
        return written

    def _write_pack(
        self,
        entries: Sequence[Entry],
        digest_cache: DigestCache,
        limits: Limits,
        report: Callable[[int], None],
        *,
        done_before: int,
    ) -> int:
        written: dict[bytes, None] = {}  # An ordered set of keys.
        records = []
        pack = self._folder / uuid.uuid4().hex
        with atomic_folder(pack) as draft, (draft / "pixels").open("wb") as out:
            results = decode_files([entry.file for entry in entries], self._decode, limits)
            for index, (entry, result) in enumerate(zip(entries, results, strict=True)):
                report(done_before + index)
                if isinstance(result, Reason):
                    self._note(entry, None)
                    entry.skip(result)
                    continue
                record, pixels = result
                self._note(entry, record)
                if not record.is_deep or self._measures:
                    records.append((entry.file, record))
                key = self._key(record)
                if pixels is not None and key not in written:
                    written[key] = None
                    out.write(pixels)
            np.save(draft / "digests.npy", np.array(list(written), _DIGEST_DTYPE))
            out.flush()
            if written:
                record_checksums(pack, draft)
        if written:
            protect_from_pruning(pack)
        else:
            shutil.rmtree(pack)
        digest_cache.update(records)
        return len(written)

    def _decode(self, content: bytes) -> tuple[ImageRecord, bytes | None]:
        """The image's record, and its pixels if they are to be written."""
        image = OpenedImage(content, self._preprocessing.decoder_version)
        record = ImageRecord(content_digest(content), image.side, int(image.traits))
        if record.is_deep and self._measures:
            record = record._replace(spread=image.samples().spread())
        # A pack may already hold a file that was renamed, moved or copied.
        if not self._is_stored(record) or self._contains(self._key(record)):
            return record, None
        return record, image.pixels(self._preprocessing).tobytes()

    def _note(self, entry: Entry, record: ImageRecord | None) -> None:
        entry.digest = record.digest if record else b""
        if record:
            self.sides[record.digest] = record.side
            if record.traits:
                self.unusual[record.digest] = record

    def _is_stored(self, record: ImageRecord) -> bool:
        return not (self._only_measure_deep and record.is_deep)

    def _key(self, record: ImageRecord) -> bytes:
        version = self._preprocessing.decoder_version
        if not record.traits or version == 1:
            return record.digest
        value_range = self._preprocessing.value_range if record.is_deep else None
        return content_digest(record.digest + repr((version, value_range)).encode())
