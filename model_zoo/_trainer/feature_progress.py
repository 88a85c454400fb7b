"""The events that show how far the features of `head_only` have been computed."""

import time

from .ranks import Ranks

_INTERVAL_SECONDS = 1.0


class FeatureProgress:
    """The first rank reports for all, since the ranks have equal shards and work at one pace."""

    def __init__(self, total_images: int, ranks: Ranks) -> None:
        self._total = total_images
        self._ranks = ranks
        self._done = 0
        self._emit()

    def add(self, images: int) -> None:
        """Count a batch that this rank has finished."""
        self._done = min(self._done + images * self._ranks.world_size, self._total)
        if time.monotonic() - self._last_time >= _INTERVAL_SECONDS:
            self._emit()

    def _emit(self) -> None:
        self._last_time = time.monotonic()
        self._ranks.emit_from_first("features", done=self._done, total=self._total)
