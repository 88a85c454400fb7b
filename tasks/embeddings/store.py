"""The cache of a frozen backbone's features, by image content.

Each job, review or evaluation adds entries with the features that it computed. An entry's name
starts with its backbone's key. Any entry may be deleted or damaged: its features are then computed
again. So readers take no lock, and the store itself merges small entries and removes unused ones.
"""

import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import atomic_folder, reserve_space
from pixkiln.model_zoo.card import DIGEST_BYTES, ModelCard
from pixkiln.model_zoo.cpu import cpu_prefers_bfloat16
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import CACHED_FEATURES_FILE, TrainingPlan
from pixkiln.tasks.data.pixel_cache import newest_first
from pixkiln.tasks.runtime.home import (
    cache,
    checksum_file,
    fingerprint,
    is_intact,
    record_checksums,
)
from pixkiln.tasks.runtime.progress import progress

if TYPE_CHECKING:
    from torch import Tensor

    from pixkiln.model_zoo.probe.features import Features

log = logging.getLogger(__name__)

Compute = Callable[[NDArray[np.int64]], Iterable["Tensor"]]
"""From the indices of some images to their features, in that order and batch by batch."""

_FORMAT_VERSION = 1
_KIND = "features"
_DIGESTS_FILE = "digests.bin"
_FEATURES_FILE = "features.npy"
_DIGEST_DTYPE = np.dtype(f"S{DIGEST_BYTES}")
_KEY_LENGTH = 16
_COPY_CHUNK_IMAGES = 4096
_MIN_ENTRY_IMAGES = 512
_MAX_NEW_ENTRIES = 100
"""Computed features are added in parts, so a run that is killed loses only the last part."""
_MAX_SMALL_SOURCES = 16
_LARGE_SOURCE_IMAGES = 512
_MAX_UNUSED_SECONDS = 60 * 86400
"""Long enough for a model that is retrained once a month."""


class _Source(NamedTuple):
    """An entry, and what `get` takes from it."""

    entry: Path
    size: int
    rows: NDArray[np.intp]
    images: NDArray[np.intp]
    """For each of `rows`, the index of its digest among those that are wanted."""


class EmbeddingStore:
    """The features of one backbone, with one preprocessing, in one precision."""

    def __init__(self, card: ModelCard, backbone_digest: str, use: object, dtype: type) -> None:
        preprocessing = asdict(card.preprocessing)
        del preprocessing["views"]
        network = (card.network, card.code, backbone_digest)
        if card.bank_size:  # A detector's features are the patches.
            use = (use, "patches")
        self._key = fingerprint(_FORMAT_VERSION, network, preprocessing, use)[:_KEY_LENGTH]
        self._dtype = dtype

    @classmethod
    def for_training(cls, plan: TrainingPlan, precision: str = "") -> "EmbeddingStore":
        """`precision` is what the features are computed in, if that is not the recipe's.

        Two precisions never share features, or a model would depend on what happened to be cached.
        """
        precision = precision or plan.recipe.precision
        hardware: tuple[object, ...] = (plan.gpu,)
        if precision == "auto" and (plan.gpu or plan.remote_target):
            hardware += (plan.remote_target,)  # Only the node knows what that means there.
        elif precision == "auto":
            precision = "bf16" if cpu_prefers_bfloat16(plan.card.network) else "fp32"
        return cls(plan.card, plan.backbone_digest, (precision, *hardware), np.float16)

    @classmethod
    def for_scoring(cls, card: ModelCard, backbone_digest: str) -> "EmbeddingStore":
        """These are not rounded, so a model is scored exactly as it will predict."""
        return cls(card, backbone_digest, "scoring", np.float32)

    @classmethod
    def for_first_stage(
        cls, card: ModelCard, backbone_digest: str, size: int, on_gpu: bool
    ) -> "EmbeddingStore":
        """Of a cascade. A GPU computes them in half precision."""
        return cls(card, backbone_digest, ("first stage", size, on_gpu), np.float32)

    def get(self, digests: Sequence[bytes], path: Path) -> NDArray[np.bool_]:
        """Write the cached features of these images, in their order. Returns which are cached.

        If none is, no file is written.
        """
        wanted = np.array(digests, _DIGEST_DTYPE)
        is_found = np.zeros(len(wanted), bool)
        sources = list(self._sources(wanted, is_found))
        if sources:
            positions = is_found.cumsum() - 1
            copied = self._copy(sources, positions, path)
            if copied is None:  # Another process has merged or pruned an entry meanwhile.
                path.unlink(missing_ok=True)
                return self.get(digests, path)
            self._merge_small(sources, wanted, copied, positions)
        _remove_unused()
        log.info(f"The cache has the features of {is_found.sum():,} of {len(wanted):,} images.")
        return is_found

    def add(self, digests: Sequence[bytes], rows: NDArray[np.floating]) -> None:
        """Store one row for each digest. Any other array is ignored, since a node wrote it."""
        is_table = rows.ndim == 2 and rows.dtype == self._dtype
        if not digests or not is_table or len(rows) != len(digests):
            return
        if rows[-1].any():  # An interrupted attempt leaves its last rows empty.
            self._write(b"".join(digests), rows)

    def ensure(
        self, digests: Sequence[bytes], width: int, compute: Compute, scratch: Path
    ) -> "Features":
        """All these images' features, mapped from files in `scratch`. Missing ones are added."""
        from pixkiln.model_zoo.probe.features import Features  # Imports torch.

        is_cached = self.get(digests, scratch / CACHED_FEATURES_FILE)
        features = Features(scratch, is_cached, width, self._dtype)
        missing = np.flatnonzero(~is_cached)
        entry_images = max(_MIN_ENTRY_IMAGES, len(missing) // _MAX_NEW_ENTRIES)
        done = added = 0
        with progress("Computing features", len(missing), "images") as report:
            report(done)
            for rows in compute(missing):
                if not rows.isfinite().all():
                    raise PixkilnError("The backbone's features are not finite. Check its weights.")
                features.write(done, rows)
                done += len(rows)
                report(done)
                if done - added >= entry_images or done == len(missing):
                    self.add([digests[i] for i in missing[added:done]], features.new[added:done])
                    added = done
        return features

    def _write(self, joined_digests: bytes, rows: NDArray[np.floating]) -> None:
        entry = cache() / _KIND / (self._key + uuid.uuid4().hex[:_KEY_LENGTH])
        with atomic_folder(entry) as draft:
            (draft / _DIGESTS_FILE).write_bytes(joined_digests)
            np.save(draft / _FEATURES_FILE, rows)
            record_checksums(entry, draft)

    def _sources(
        self, wanted: NDArray[np.bytes_], is_found: NDArray[np.bool_]
    ) -> Iterator[_Source]:
        """The entries to read, of which the newest wins. This sets `is_found` as it goes."""
        images = np.argsort(wanted)
        ordered = wanted[images]
        for entry in newest_first((cache() / _KIND).glob(f"{self._key}*"), _FEATURES_FILE):
            try:
                stored = np.fromfile(entry / _DIGESTS_FILE, _DIGEST_DTYPE)
            except OSError:
                continue
            # A digest is wanted and stored several times if its image has copies.
            starts, ends = ordered.searchsorted(stored), ordered.searchsorted(stored, "right")
            is_repeat = np.ones(len(stored), bool)
            is_repeat[np.unique(stored, return_index=True)[1]] = False
            ends[is_repeat] = starts[is_repeat]
            rows = np.repeat(np.arange(len(stored)), ends - starts)
            matches = images[np.arange(len(rows)) + (ends - (ends - starts).cumsum())[rows]]
            is_new = ~is_found[matches]
            if is_new.any() and is_intact(entry):
                is_found[matches] = True
                with suppress(OSError):
                    os.utime(entry)  # This records its last use.
                yield _Source(entry, len(stored), rows[is_new], matches[is_new])

    def _copy(
        self, sources: Sequence[_Source], positions: NDArray[np.intp], path: Path
    ) -> NDArray[np.floating] | None:
        """Only one entry is open at a time. None if one is gone."""
        copied = None
        for source in sources:
            try:
                features = np.load(source.entry / _FEATURES_FILE, mmap_mode="r")
            except FileNotFoundError:
                return None
            if copied is None:
                shape = (int(positions[-1]) + 1, features.shape[1])
                copied = np.lib.format.open_memmap(path, "w+", self._dtype, shape)
                reserve_space(path)
            for start in range(0, len(source.rows), _COPY_CHUNK_IMAGES):
                chunk = slice(start, start + _COPY_CHUNK_IMAGES)
                copied[positions[source.images[chunk]]] = features[source.rows[chunk]]
        assert copied is not None
        copied.flush()
        return copied

    def _merge_small(
        self,
        sources: Sequence[_Source],
        wanted: NDArray[np.bytes_],
        copied: NDArray[np.floating],
        positions: NDArray[np.intp],
    ) -> None:
        """Nightly retraining adds an entry each night. The rows in use of the smallest become one.

        An entry with other rows stays for whoever needs those, until it has long been unused.
        """
        small = [source for source in sources if len(source.rows) < _LARGE_SOURCE_IMAGES]
        if len(small) <= _MAX_SMALL_SOURCES:
            return
        small.sort(key=lambda source: len(source.rows))
        smallest = small[: min(len(small) - _MAX_SMALL_SOURCES // 2, 2 * _MAX_SMALL_SOURCES)]
        images = np.concatenate([source.images for source in smallest])
        digests, first = np.unique(wanted[images], return_index=True)
        self._write(digests.tobytes(), copied[positions[images[first]]])
        for source in smallest:
            if len(np.unique(source.rows)) == source.size:
                _remove(source.entry)


def _remove_unused() -> None:
    """Those of all backbones, since nothing asks again for the entries of one that was replaced."""
    for entry in (cache() / _KIND).glob("[!.]*"):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _MAX_UNUSED_SECONDS:
                _remove(entry)


def _remove(entry: Path) -> None:
    checksum_file(entry).unlink(missing_ok=True)  # From here on, readers pass it over.
    shutil.rmtree(entry, ignore_errors=True)
