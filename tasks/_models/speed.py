"""Measuring how fast this machine's CPU runs a network."""

import time
from pathlib import Path
from typing import NamedTuple

from pixkiln.model_zoo._card import ModelCard
from pixkiln.tasks._system.home import cached_folder, fingerprint

_MIN_TIMED_SECONDS = 1.0
_SPEED_FILE = "seconds"


class Speeds(NamedTuple):
    """Images per second."""

    candidate: float
    champion: float | None


def seconds_per_image(card: ModelCard) -> float:
    """The time that this model takes to score one image."""
    import torch

    from pixkiln.model_zoo._inputs import scoring_batch_size, tta_logits
    from pixkiln.model_zoo._networks.build import build_network
    from pixkiln.model_zoo._networks.folding import fold_batch_norm

    size = card.preprocessing.size
    batch_size = scoring_batch_size(size, torch.device("cpu"))
    images = torch.zeros(batch_size, size, size, 3).permute(0, 3, 1, 2)
    network = build_network(card).eval()
    fold_batch_norm(network)
    with torch.inference_mode():
        network(images[:1])  # The first call is slow.
        start_time = time.monotonic()
        batches = 0
        while time.monotonic() - start_time < _MIN_TIMED_SECONDS:
            tta_logits(network, images, card.preprocessing.views)
            batches += 1
    return (time.monotonic() - start_time) / (batches * batch_size)


def remembered_seconds_per_image(card: ModelCard, run_key: object) -> float:
    """Like `seconds_per_image`, but measured once for each `run_key`.

    A run that resumes a job must choose what the job's first run chose, however busy the machine.
    """

    def measure(folder: Path) -> None:
        (folder / _SPEED_FILE).write_text(repr(seconds_per_image(card)))

    entry = cached_folder("speeds", fingerprint(card.network, run_key), measure)
    return float((entry / _SPEED_FILE).read_text())


def has_gpu_for_scoring() -> bool:
    import torch

    return torch.cuda.is_available()
