"""From a stream of listed files to a stream of prediction rows."""

import json
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._top_k import TopK
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._inference.decoder import DecodeBatch, decode, decoder_pool
from pixkiln.tasks._inference.fetching import (
    PARALLEL_DOWNLOADS,
    FileBatch,
    batch_files,
    download,
    is_remote,
)
from pixkiln.tasks._inference.rows import Row, as_valid_utf8, row_key
from pixkiln.tasks._inference.scorer import Scorer
from pixkiln.tasks._inference.status import Decoded, SkipReason
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._system.cores import cores

LoadedFiles = list[tuple[StoredFile, str | None, SkipReason | None]]
"""Each file of a batch, with its SHA-256 and the reason why it has no pixels, if it has none."""


class FilePredictor:
    """Fetches, decodes and scores files. `run` is the flow run that is recorded in each row."""

    def __init__(self, model: ResolvedModel, top_k: int, limits: Limits, run: str = "") -> None:
        self._model = model
        self._top_k = top_k
        self._limits = limits
        self._run = run
        self._scorer = Scorer(model.folder, allows_onnx=True)
        self._preprocessing = self._scorer.card.preprocessing
        self._classes = self._scorer.card.classes
        self._json_classes = [json.dumps(name, ensure_ascii=False) for name in self._classes]

    def predict(self, files: Iterable[StoredFile]) -> Generator[Row, None, None]:
        """Yield one row for each file, in order. It reads a few batches ahead."""
        later_batches = batch_files(files, self._scorer.batch_size, self._limits)
        first_batches = list(islice(later_batches, 2))
        if not first_batches:
            return
        threads = _count_threads(first_batches)
        # One printed label is not worth starting a helper. A flow run must survive a codec's crash.
        is_one_label = not self._run and sum(map(len, first_batches)) == 1
        with (
            ThreadPoolExecutor(PARALLEL_DOWNLOADS) as downloads,
            self._decoder(processes=0 if is_one_label else threads) as decode_batch,
        ):
            load = partial(self._load, downloads=downloads, decode_batch=decode_batch)
            all_batches = chain(first_batches, later_batches)
            scored = self._scorer.score(all_batches, load, top_k=self._top_k, threads=threads)
            with closing(scored):
                for loaded, predictions in scored:
                    yield from self._rows(loaded, iter(predictions))

    @contextmanager
    def _decoder(self, *, processes: int) -> Iterator[DecodeBatch]:
        """Helper processes start while the model loads. With none, this process decodes."""
        if processes:
            with decoder_pool(self._preprocessing, processes) as decode_batch:
                yield decode_batch
        else:
            yield lambda images: [decode(image, self._preprocessing) for image in images]

    def _load(
        self, batch: FileBatch, *, downloads: ThreadPoolExecutor, decode_batch: DecodeBatch
    ) -> tuple[LoadedFiles, NDArray[np.uint8]]:
        """Download and decode a batch. The array holds only the images that were decoded."""
        items = [item for _, item in batch]
        if any(map(is_remote, items)):
            items = list(downloads.map(download, items))
        images = [item for item in items if not isinstance(item, SkipReason)]
        decoded = iter(decode_batch(images))

        loaded: LoadedFiles = []
        pixels = bytearray()
        for (file, _), item in zip(batch, items, strict=True):
            result, sha256 = Decoded(item) if isinstance(item, SkipReason) else next(decoded)
            if isinstance(result, SkipReason):
                loaded.append((file, sha256, result))
            else:
                loaded.append((file, sha256, None))
                pixels += result
        size = self._preprocessing.size
        return loaded, np.frombuffer(pixels, np.uint8).reshape(-1, size, size, 3)

    def _rows(self, loaded: LoadedFiles, predictions: Iterator[TopK]) -> Iterator[Row]:
        version = self._model.version
        scored_at = datetime.now(UTC).isoformat(timespec="milliseconds")
        for file, sha256, skipped in loaded:
            path, stamp = row_key(file)
            origin = (stamp, self._model.key, self._run)
            if skipped:
                error = as_valid_utf8(skipped.error)
                failure = (path, None, None, None, version, skipped.status, error)
                yield Row(*failure, *origin, sha256=sha256, scored_at=scored_at)
                continue
            top_k = next(predictions)
            label = self._classes[top_k.class_indices[0]]
            confidence = round(top_k.confidences[0], 6)
            labels = ", ".join(self._json_classes[index] for index in top_k.label_indices)
            cells = (path, label, confidence, self._as_json(top_k), version)
            for_labelling = (round(top_k.certainty, 6), top_k.sketch)
            outcome = (top_k.decision, f"[{labels}]")
            yield Row(*cells, "ok", None, *origin, *outcome, *for_labelling, sha256, scored_at)

    def _as_json(self, top_k: TopK) -> str:
        """Written by hand, because json.dumps would take longer than scoring a small image."""
        entries = ", ".join(
            f'{{"label": {self._json_classes[index]}, "confidence": {confidence:.6f}}}'
            for index, confidence in zip(top_k.class_indices, top_k.confidences, strict=True)
        )
        return f"[{entries}]"


def _count_threads(first_batches: list[FileBatch]) -> int:
    if len(first_batches) == 1:
        return 1
    # A thread that waits for a download leaves its core to another.
    has_downloads = any(is_remote(item) for _, item in first_batches[0])
    return 2 * cores() if has_downloads else cores()
