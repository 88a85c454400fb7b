"""Computing the features that are not cached, on all ranks. Only the first rank keeps them."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..images.packs import PackedImages
from ..probe.features import Extractor, Features
from .batches import eval_batch_size
from .session import Session, precision_to_store

_EVENT_SECONDS = 1.0
_MIN_SECONDS_PER_SAVE_SECOND = 20
"""A checkpoint holds all features so far. As it grows, checkpoints become less frequent."""


class SharedExtraction:
    """Every rank has one. In each round, each rank computes one batch."""

    def __init__(self, session: Session, extractor: Extractor, images: PackedImages) -> None:
        """`images` are those whose features are not cached."""
        self._session = session
        self._extractor = extractor
        self._images = images
        self._batch_size = eval_batch_size(session.job, len(images), session.ranks.device)
        self._next_event_time = 0.0
        self._next_save_time = time.monotonic() + session.job.checkpoint_seconds

    def run(self, features: Features | None, done: int) -> bool:
        """Fill `features.new` from row `done` on. Returns False if it stopped on request.

        `features` is None on all ranks but the first.
        """
        ranks = self._session.ranks
        total = len(self._images)
        while done < total:
            self._emit_progress(done, total)
            end = min(total, done + self._batch_size * ranks.world_size)
            rows = ranks.sum(self._own_rows(done, end))
            must_stop = ranks.any(self._session.stop.requested)
            if features is not None:
                features.write(done, rows)
                if must_stop or end == total or time.monotonic() >= self._next_save_time:
                    self._save_checkpoint(features, end)
            if must_stop:
                ranks.emit_from_first("stopped", step=end)
                return False
            done = end
        return True

    def _own_rows(self, start: int, end: int) -> Tensor:
        """The round's rows. Those of other ranks are zero, so that a sum gathers them all."""
        ranks = self._session.ranks
        rows = torch.zeros(end - start, self._extractor.width, device=ranks.device)
        first = ranks.rank * self._batch_size
        indices = np.arange(start, end)[first : first + self._batch_size]
        if len(indices):
            is_short_of_memory = self._session.job.batch_splits > 1
            extract = self._extractor if is_short_of_memory else self._extractor.in_full_batch
            rows[first : first + len(indices)] = extract(self._images.take(indices))
        return rows

    def _emit_progress(self, done: int, total: int) -> None:
        if time.monotonic() >= self._next_event_time:
            self._next_event_time = time.monotonic() + _EVENT_SECONDS
            self._session.ranks.emit_from_first(
                "features", done=done, total=total, step=done, micro_batch_size=self._batch_size
            )

    def _save_checkpoint(self, features: Features, done: int) -> None:
        session = self._session
        start_time = time.monotonic()
        rows = torch.from_numpy(features.new[:done])
        precision = precision_to_store(self._extractor.dtype, session.ranks.device)
        state = {"features": rows, "seconds": session.seconds(), "precision": precision}
        session.checkpointer.save(done, state)
        save_seconds = time.monotonic() - start_time
        pause = max(session.job.checkpoint_seconds, _MIN_SECONDS_PER_SAVE_SECOND * save_seconds)
        self._next_save_time = time.monotonic() + pause


def restore(features: Features, checkpoint: dict[str, Any] | None) -> int:
    """Copy a checkpoint's rows into `features`, and return their number."""
    if checkpoint is None or "features" not in checkpoint:
        return 0
    rows = checkpoint["features"].numpy()
    features.new[: len(rows)] = rows
    return len(rows)
