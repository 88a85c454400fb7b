"""The cache of a frozen backbone's features, by image content.

Each job or evaluation adds one entry, with the features that it computed. An entry's name starts
with its backbone's key. Any entry may be deleted or damaged: its features are then computed again.
"""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._card import DIGEST_BYTES, ModelCard
from pixkiln.model_zoo._job import TrainingPlan
from pixkiln.tasks._system.home import cache, cached_folder, fingerprint, is_cached

_FORMAT_VERSION = 1
_KIND = "features"
_DIGESTS_FILE = "digests.bin"
_FEATURES_FILE = "features.npy"
_KEY_LENGTH = 16
_COPY_CHUNK_IMAGES = 4096


class FeatureCache:
    def __init__(self, card: ModelCard, backbone_digest: str, use: object, dtype: type) -> None:
        preprocessing = asdict(card.preprocessing)
        del preprocessing["views"]
        network = (card.network, card.code, backbone_digest)
        self._key = fingerprint(_FORMAT_VERSION, network, preprocessing, use)[:_KEY_LENGTH]
        self._dtype = dtype

    @classmethod
    def for_training(cls, plan: TrainingPlan) -> "FeatureCache":
        return cls(plan.card, plan.backbone_digest, (plan.recipe.precision, plan.gpu), np.float16)

    @classmethod
    def for_scoring(cls, card: ModelCard, backbone_digest: str) -> "FeatureCache":
        """These are not rounded, so a model is scored exactly as it will predict."""
        return cls(card, backbone_digest, "scoring", np.float32)

    def export(self, digests: Sequence[bytes], path: Path) -> NDArray[np.bool_]:
        """Write the cached features of these images, in their order. Returns which are cached.

        If none is, no file is written.
        """
        sources = []
        is_found = np.zeros(len(digests), bool)
        for rows_by_digest, features in self._entries():
            rows = np.array([rows_by_digest.get(digest, -1) for digest in digests])
            images = np.flatnonzero((rows >= 0) & ~is_found)
            is_found[images] = True
            sources.append((features, rows[images], images))
        if not is_found.any():
            return is_found

        shape = (int(is_found.sum()), sources[0][0].shape[1])
        exported = np.lib.format.open_memmap(path, "w+", self._dtype, shape)
        positions = is_found.cumsum() - 1
        for features, rows, images in sources:
            for start in range(0, len(rows), _COPY_CHUNK_IMAGES):
                chunk = slice(start, start + _COPY_CHUNK_IMAGES)
                exported[positions[images[chunk]]] = features[rows[chunk]]
        exported.flush()
        return is_found

    def add(self, digests: Sequence[bytes], features_file: Path) -> None:
        """Store a job's file, which has one row for each digest. Any other file is ignored."""
        try:
            features = np.load(features_file, mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return
        is_table = features.ndim == 2 and features.dtype == self._dtype
        if not digests or not is_table or len(features) != len(digests):
            return
        if not features[-1].any():  # An interrupted attempt left its last rows empty.
            return
        joined_digests = b"".join(digests)

        def fill(folder: Path) -> None:
            (folder / _DIGESTS_FILE).write_bytes(joined_digests)
            shutil.copyfile(features_file, folder / _FEATURES_FILE)

        cached_folder(_KIND, self._key + hashlib.sha256(joined_digests).hexdigest(), fill)

    def _entries(self) -> Iterator[tuple[dict[bytes, int], NDArray[np.floating]]]:
        for entry in sorted((cache() / _KIND).glob(f"{self._key}*")):
            if not is_cached(entry):
                continue
            joined = (entry / _DIGESTS_FILE).read_bytes()
            starts = range(0, len(joined), DIGEST_BYTES)
            rows = {joined[start : start + DIGEST_BYTES]: row for row, start in enumerate(starts)}
            yield rows, np.load(entry / _FEATURES_FILE, mmap_mode="r")
