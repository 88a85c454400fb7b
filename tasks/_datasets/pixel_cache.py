"""The pixel cache: each distinct image is decoded once for each size, into memory-mapped packs.

A pack is a folder with two files: `pixels` holds the raw images one after another, and
`digests.npy` holds their digests in the same order. A pack never changes. If one is deleted
or damaged, its images are decoded again when they are next needed.
"""

import hashlib
import shutil
import statistics
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._atomic import atomic_folder, remove_temporary_files
from pixkiln.model_zoo._card import DIGEST_BYTES, Preprocessing
from pixkiln.model_zoo._images import longer_side, read_pixels_and_side
from pixkiln.model_zoo._packs import ROW
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.decoding import decode_files
from pixkiln.tasks._datasets.digest_cache import DigestCache
from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.reasons import Reason
from pixkiln.tasks._system.checksums import checksum_file, is_intact, record_checksums
from pixkiln.tasks._system.home import cache, lock, protect_from_pruning
from pixkiln.tasks._system.progress import progress

_DECODER_VERSION = 1
"""Increase this whenever the same file would decode to different pixels."""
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
    with _open_digest_cache() as digest_cache:
        for file, record in zip(files, digest_cache.lookup(files), strict=True):
            if record:
                _, side = record
                sides.append(side)
            else:
                uncached.append(file)
    results = decode_files(uncached, longer_side, limits)
    sides += [result for result in results if not isinstance(result, Reason)]
    return statistics.median_high(sides) if sides else 0


def _open_digest_cache() -> closing[DigestCache]:
    return closing(DigestCache(cache() / "files.db"))


class PixelCache:
    """The packs of one image size, with an index from an image's digest to its pack and row."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._name = f"{preprocessing.size}px-v{_DECODER_VERSION}"
        self._folder = cache() / "pixels" / self._name

    def fill(self, entries: Sequence[Entry], limits: Limits) -> int:
        """Set each entry's digest and cache its pixels, or mark it as skipped.

        Returns the number of images that had to be decoded.
        """
        with lock(self._name), _open_digest_cache() as digest_cache:
            records = digest_cache.lookup([entry.file for entry in entries])
            for entry, record in zip(entries, records, strict=True):
                entry.digest = record[0] if record else b""
            self._read_index()
            _, rows = self.locate([entry.digest for entry in entries])
            missing = [entries[index] for index in np.flatnonzero(rows["pack"] < 0).tolist()]
            remove_temporary_files(self._folder)
            return self._write_packs(missing, digest_cache, limits)

    def locate(self, digests: Sequence[bytes]) -> tuple[list[str], NDArray[np.void]]:
        """The paths of the packs that hold these images, and a `ROW` for each image.

        A row's `pack` is an index into those paths, or -1 if the image is not cached. Call `fill`
        first.
        """
        wanted = np.array(digests, _DIGEST_DTYPE)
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
        written: dict[bytes, None] = {}  # An ordered set of digests.
        sides = np.zeros(len(entries), np.int64)
        pack = self._folder / uuid.uuid4().hex
        with atomic_folder(pack) as draft, (draft / "pixels").open("wb") as out:
            results = decode_files([entry.file for entry in entries], self._decode, limits)
            for index, (entry, result) in enumerate(zip(entries, results, strict=True)):
                report(done_before + index)
                if isinstance(result, Reason):
                    entry.digest = b""
                    entry.skip(result)
                    continue
                digest, side, pixels = result
                entry.digest = digest
                sides[index] = side
                if pixels is not None and digest not in written:
                    written[digest] = None
                    out.write(pixels)
            np.save(draft / "digests.npy", np.array(list(written), _DIGEST_DTYPE))
            out.flush()
            if written:
                record_checksums(pack, draft)
        if written:
            protect_from_pruning(pack)
        else:
            shutil.rmtree(pack)
        digest_cache.update(
            (entry.file, entry.digest, int(side))
            for entry, side in zip(entries, sides, strict=True)
            if entry.digest
        )
        return len(written)

    def _decode(self, content: bytes) -> tuple[bytes, int, bytes | None]:
        """The digest, the longer side, and the pixels unless a pack already holds them."""
        digest = content_digest(content)
        if self._contains(digest):  # The file was renamed, moved or copied.
            return digest, longer_side(content), None
        pixels, side = read_pixels_and_side(content, self._preprocessing)
        return digest, side, pixels.tobytes()
