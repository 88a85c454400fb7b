"""From a stream of listed files to a stream of rows: fetching, decoding and scoring them."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.images.decoder import looks_like_image
from pixkiln.model_zoo.model.top_k import TopK
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.filters import has_image_suffix, is_system_file, starts_like_an_image
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.prediction.decoding import EncodedImage, decode
from pixkiln.tasks.prediction.listing import ArchiveMemberReader
from pixkiln.tasks.prediction.rows import Decoded, Row, SkipReason, as_valid_utf8, row_key
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.runtime.helpers import Crash, helper_pool
from pixkiln.tasks.storage.base import RefusedError, StoredFile, UnreadableFileError, is_s3
from pixkiln.tasks.storage.store import read_file

DecodeBatch = Callable[[list[EncodedImage]], list[Decoded]]

BatchItem = EncodedImage | SkipReason
"""What to decode for one file, or the reason why it is skipped."""

FileBatch = list[tuple[StoredFile, BatchItem]]

Predict = Callable[[Iterable[StoredFile]], Iterator[Row]]

PARALLEL_DOWNLOADS = 32
_MAX_BATCH_BYTES = 2**25
_SIGNATURE_BYTES = 16
_IGNORED = SkipReason("ignored", "")
_UNREADABLE_MEMBER = SkipReason(
    "error", "damaged in its archive, over limits.file_mb, or a link to nothing"
)

LoadedFiles = list[tuple[StoredFile, str | None, SkipReason | None]]
"""Each file of a batch, with its SHA-256 and the reason why it has no pixels, if it has none."""


@contextmanager
def decoder_pool(preprocessing: Preprocessing, processes: int) -> Iterator[DecodeBatch]:
    """Yield a function that decodes a batch in an idle helper. Any thread may call it."""
    with helper_pool(partial(decode, preprocessing=preprocessing), processes) as map_batch:
        yield lambda images: [
            Decoded(SkipReason("retry", result.text)) if isinstance(result, Crash) else result
            for result in map_batch(images)
        ]


def batch_files(
    files: Iterable[StoredFile],
    batch_size: int,
    limits: Limits,
    members: ArchiveMemberReader | None = None,
) -> Iterator[FileBatch]:
    """Group files into batches. An archive's members are read here, since they come in order."""
    members = members or ArchiveMemberReader(limits)
    batch: FileBatch = []
    batch_bytes = 0
    for file in files:
        item = _batch_item(file, members, limits)
        batch.append((file, item))
        if not isinstance(item, SkipReason):
            batch_bytes += file.size
        if len(batch) >= batch_size or batch_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def is_ignored_by_name(file: StoredFile) -> bool:
    return _has_image_name(file) is False


def has_image(files: Iterable[StoredFile], limits: Limits) -> bool:
    """Whether any of the files would get a row in the output. It stops at the first that would."""
    members = ArchiveMemberReader(limits)
    for file in files:
        if _has_image_name(file) or download(_batch_item(file, members, limits)) != _IGNORED:
            return True
    return False


def _batch_item(file: StoredFile, members: ArchiveMemberReader, limits: Limits) -> BatchItem:
    has_image_name = _has_image_name(file)
    if has_image_name is False:
        return _IGNORED

    if file.size > limits.file_mb * 2**20:
        if has_image_name:
            return SkipReason("retry", f"over limits.file_mb = {limits.file_mb:g}")
        return _IGNORED

    if file.offset:  # It is a member of an archive.
        content = members.read(file)
        if not has_image_name and not looks_like_image(content or b""):
            return _IGNORED
        return _UNREADABLE_MEMBER if content is None else content

    # The first bytes of an object in S3 are checked later, by `download`, which runs in parallel.
    if has_image_name or is_s3(file.location) or starts_like_an_image(file):
        return file
    return _IGNORED


def _has_image_name(file: StoredFile) -> bool | None:
    """None if the name does not tell, so that the file's first bytes must decide."""
    if not file.name:  # The user named this very file.
        return True
    if is_system_file(file.name):
        return False
    return has_image_suffix(file.name)


def is_remote(item: BatchItem) -> TypeGuard[StoredFile]:
    return isinstance(item, StoredFile) and is_s3(item.location)


def download(item: BatchItem) -> BatchItem:
    """Replace an object in S3 with its content. Any other item is returned as it is."""
    if not is_remote(item):
        return item
    try:
        if _has_image_name(item) or looks_like_image(read_file(item, _SIGNATURE_BYTES)):
            return read_file(item)
    except UnreadableFileError as error:
        return SkipReason("retry", str(error))
    except RefusedError as error:
        return SkipReason("refused", str(error))
    return _IGNORED


class FilePredictor:
    """Fetches, decodes and scores files. `run` is the flow run that is recorded in each row."""

    def __init__(
        self, model: ResolvedModel, top_k: int, limits: Limits, run: str = "", max_cores: int = 0
    ) -> None:
        self._model = model
        self._top_k = top_k
        self._limits = limits
        self._run = run
        self._scorer = Scorer(model.folder, allows_onnx=True, max_cores=max_cores)
        self._preprocessing = self._scorer.card.preprocessing
        self._classes = self._scorer.card.classes
        self._json_classes = [json.dumps(name, ensure_ascii=False) for name in self._classes]

    def predict(self, files: Iterable[StoredFile]) -> Generator[Row, None, None]:
        """Yield one row for each file, in order. It reads a few batches ahead."""
        later_batches = batch_files(files, self._scorer.batch_size, self._limits)
        first_batches = list(islice(later_batches, 2))
        if not first_batches:
            return
        has_downloads = any(is_remote(item) for _, item in first_batches[0])
        threads = 1 if len(first_batches) == 1 else self._count_threads(has_downloads)
        # One printed label is not worth starting a helper. A flow run must survive a codec's crash.
        is_one_label = not self._run and sum(map(len, first_batches)) == 1
        with self._pipeline(threads, helpers=0 if is_one_label else threads) as score:
            yield from score(chain(first_batches, later_batches))

    @contextmanager
    def kept_running(self, *, has_downloads: bool) -> Iterator[Predict]:
        """Yield a `predict` whose calls share the helpers, the GPUs and the place in an archive."""
        threads = self._count_threads(has_downloads)
        members = ArchiveMemberReader(self._limits)
        batch_size = self._scorer.batch_size
        with self._pipeline(threads, helpers=threads) as score, self._scorer.keeping_gpus():
            yield lambda files: score(batch_files(files, batch_size, self._limits, members))

    def _count_threads(self, has_downloads: bool) -> int:
        # A thread that waits for a download leaves its core to another.
        return 2 * self._scorer.cores if has_downloads else self._scorer.cores

    @contextmanager
    def _pipeline(
        self, threads: int, *, helpers: int
    ) -> Iterator[Callable[[Iterable[FileBatch]], Iterator[Row]]]:
        def score(batches: Iterable[FileBatch]) -> Iterator[Row]:
            scored = self._scorer.score(batches, load, top_k=self._top_k, threads=threads)
            with closing(scored):
                for loaded, predictions in scored:
                    yield from self._rows(loaded, iter(predictions))

        with (
            ThreadPoolExecutor(PARALLEL_DOWNLOADS) as downloads,
            self._decoder(processes=helpers) as decode_batch,
        ):
            load = partial(self._load, downloads=downloads, decode_batch=decode_batch)
            yield score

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
