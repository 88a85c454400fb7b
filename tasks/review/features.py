"""A frozen backbone's features, computed on this machine into the cache that probes use too."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pixkiln.model_zoo.cpu import cpu_prefers_bfloat16, keep_freed_memory
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.job import CACHED_FEATURES_FILE, TrainingPlan
from pixkiln.model_zoo.model.end_to_end import Normalize, scoring_batch_size
from pixkiln.model_zoo.networks.heads import linear_heads
from pixkiln.model_zoo.probe.features import Features
from pixkiln.model_zoo.trainer.batches import head_inputs
from pixkiln.tasks.embeddings.store import FeatureCache
from pixkiln.tasks.evaluation.network_check import checked_network
from pixkiln.tasks.runtime.progress import progress

log = logging.getLogger(__name__)

_MIN_ENTRY_IMAGES = 512
_MAX_ENTRIES = 100
"""The features reach the cache in parts, so a run that is killed loses only the last part."""
_FLOAT16_MAX = 65504


class Backbone:
    def __init__(self, plan: TrainingPlan, device: str) -> None:
        self.device = torch.device(device)
        self._cache = FeatureCache.for_training(plan)
        self._network = checked_network(plan.card, plan.start).to(self.device)
        self._heads = linear_heads(self._network, plan.card.network)
        self._normalize = Normalize(plan.card.preprocessing).to(self.device)
        self._uses_bfloat16 = cpu_prefers_bfloat16(plan.card.network)
        self._width = sum(head.in_features for head in self._heads)
        self.embedding_width = int(getattr(self._network, "embedding_width", self._width))
        """The features start with an embedding of this width."""

    def features(self, images: PackedImages, digests: Sequence[bytes], scratch: Path) -> Features:
        """They are memory-mapped from files in `scratch`."""
        is_cached = self._cache.export(digests, scratch / CACHED_FEATURES_FILE)
        log.info(f"The cache has the features of {is_cached.sum():,} of {len(digests):,} images.")
        features = Features(scratch, is_cached, self._width)
        missing = np.flatnonzero(~is_cached)
        entry_images = max(_MIN_ENTRY_IMAGES, len(missing) // _MAX_ENTRIES)
        batch_size = scoring_batch_size(images.size, self.device)
        keep_freed_memory(unlimited=False)
        with progress("Computing features", len(missing), "images") as report:
            for first in range(0, len(missing), entry_images):
                end = min(first + entry_images, len(missing))
                for start in range(first, end, batch_size):
                    report(start)
                    batch = slice(start, min(start + batch_size, end))
                    features.new[batch] = self._compute(images.take(missing[batch]))
                np.save(scratch / "part.npy", features.new[first:end])
                self._cache.add([digests[i] for i in missing[first:end]], scratch / "part.npy")
        return features

    @torch.no_grad()
    def _compute(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        images = self._normalize(torch.from_numpy(pixels).to(self.device))
        with torch.autocast("cpu", torch.bfloat16, enabled=self._uses_bfloat16):
            rows = head_inputs(self._network, self._heads, images).float()
        if not rows.isfinite().all():
            raise PixkilnError("The backbone's features are not finite. Check its weights.")
        return rows.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).cpu().numpy()
