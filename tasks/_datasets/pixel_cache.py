"""The pixel cache: each distinct image is decoded once for each size, into memory-mapped packs.

A pack is a folder with `pixels` and `digests.npy`. Packs are never changed, and any of them may
be deleted: what it held is decoded again when it is next needed.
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

from pixkiln.model_zoo._atomic import atomic_folder, remove_drafts
from pixkiln.model_zoo._card import DIGEST_BYTES, Preprocessing
from pixkiln.model_zoo._images import longer_side, read_pixels_and_side
from pixkiln.model_zoo._packs import ROW
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.decoding import read_each
from pixkiln.tasks._datasets.digest_cache import DigestCache
from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._system.home import cache, lock, protect_from_pruning
from pixkiln.tasks._system.progress import progress

_DECODER_VERSION = 1
"""Raise it when a file would decode to other pixels."""
_PACK_BYTES = 2**30
_SIDE_SAMPLES = 31
DIGEST = np.dtype(f"S{DIGEST_BYTES}")


def content_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def _memo() -> closing[DigestCache]:
    return closing(DigestCache(cache() / "files.db"))


def typical_side(entries: Sequence[Entry], limits: Limits) -> int:
    """The median longer side, over files spread through the list."""
    files = [entry.file for entry in entries[:: max(1, len(entries) // _SIDE_SAMPLES)]]
    with _memo() as memo:
        known = list(memo.recall(files))
    unknown = [file for file, facts in zip(files, known, strict=True) if not facts]
    sides = [side for side in read_each(unknown, longer_side, limits) if isinstance(side, int)]
    return statistics.median_high(sides + [facts[1] for facts in known if facts] or [0])


class PixelCache:
    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._name = f"{preprocessing.size}px-v{_DECODER_VERSION}"
        self._folder = cache() / "pixels"

    def fill(self, entries: Sequence[Entry], limits: Limits) -> int:
        """Give each entry its digest and its pixels, or skip it. Returns how many were decoded."""
        with lock(self._name), _memo() as memo:
            for entry, facts in zip(entries, memo.recall(e.file for e in entries), strict=True):
                entry.digest = facts[0] if facts else b""
            self._read_index()
            _, rows = self.locate([entry.digest for entry in entries])
            missing = [entries[i] for i in np.flatnonzero(rows["pack"] < 0).tolist()]
            per_pack, decoded = max(1, _PACK_BYTES // self._preprocessing.image_bytes), 0
            remove_drafts(self._folder / self._name)
            with progress("Decoding", len(missing), "images") as report:
                for start in range(0, len(missing), per_pack):
                    part = missing[start : start + per_pack]
                    decoded += self._write_pack(part, memo, limits, lambda n: report(start + n))  # noqa: B023
                    self._read_index()
        return decoded

    def locate(self, digests: Sequence[bytes]) -> tuple[list[str], NDArray[np.void]]:
        """After `fill`: the packs that hold these images, and their rows. Pack -1 is missing."""
        rows = np.full(len(digests), -1, ROW)
        wanted = np.array(digests, DIGEST)
        at = np.searchsorted(self._digests[:-1], wanted)
        found = (self._digests[at] == wanted) & (self._rows["pack"][at] >= 0)
        rows[found] = self._rows[at[found]]
        numbers, rows["pack"][found] = np.unique(rows["pack"][found], return_inverse=True)
        packs = [self._packs[number] for number in numbers]
        if not all(map(protect_from_pruning, packs)):  # Pruned in this very moment.
            self._read_index()
            return self.locate(digests)
        return [str(pack / "pixels") for pack in packs], rows

    def _read_index(self) -> None:
        self._packs: list[Path] = []
        digests, rows = [], []
        for pack in sorted((self._folder / self._name).glob("[!.]*")):
            try:
                names = np.load(pack / "digests.npy")
                if (pack / "pixels").stat().st_size != len(names) * self._preprocessing.image_bytes:
                    continue
            except (OSError, ValueError, EOFError):
                continue
            places = np.zeros(len(names), ROW)
            places["pack"], places["row"] = len(self._packs), np.arange(len(names))
            self._packs.append(pack)
            digests.append(names)
            rows.append(places)
        every = np.concatenate([*digests, np.zeros(1, DIGEST)])
        # The last item is a stop for searches that run off the end.
        order = np.append(np.argsort(every[:-1], kind="stable"), -1)
        self._digests = every[order]
        self._rows = np.concatenate([*rows, np.full(1, -1, ROW)])[order]

    def _has(self, digest: bytes) -> bool:
        at = np.searchsorted(self._digests[:-1], digest)
        return bool(self._digests[at] == digest.rstrip(b"\0"))

    def _write_pack(
        self,
        entries: Sequence[Entry],
        memo: DigestCache,
        limits: Limits,
        report: Callable[[int], None],
    ) -> int:
        def decode(content: bytes) -> tuple[bytes, int, bytes | None]:
            digest = content_digest(content)
            if self._has(digest):  # Renamed, moved or copied.
                return digest, longer_side(content), None
            pixels, side = read_pixels_and_side(content, self._preprocessing)
            return digest, side, pixels.tobytes()

        written: dict[bytes, None] = {}
        sides = np.zeros(len(entries), np.int64)
        pack = self._folder / self._name / uuid.uuid4().hex
        with atomic_folder(pack) as draft, (draft / "pixels").open("wb") as out:
            results = read_each([entry.file for entry in entries], decode, limits)
            for index, (entry, result) in enumerate(zip(entries, results, strict=True)):
                report(index)
                if isinstance(result, str):
                    entry.digest = b""
                    entry.skip(result)
                    continue
                entry.digest, sides[index], pixels = result
                if pixels is not None and entry.digest not in written:
                    written[entry.digest] = None
                    out.write(pixels)
            np.save(draft / "digests.npy", np.array(list(written), DIGEST))
        if written:
            protect_from_pruning(pack)
        else:
            shutil.rmtree(pack)
        memo.remember(
            (e.file, e.digest, int(side))
            for e, side in zip(entries, sides, strict=True)
            if e.digest
        )
        return len(written)
