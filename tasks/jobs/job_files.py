"""The files that a job needs on a node, each with a digest of its content.

Everything that goes to a remote target is listed here. The cache's packs also hold test images and
other datasets, so the node gets packs with only the job's own images. Those are read from the cache
while they are sent, and take no space on the worker.
"""

import hashlib
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import CARD_FILE, SEEN_FILE, WEIGHTS_FILE, read_card
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import (
    JOB_FILE,
    LABEL_SETS_FILE,
    OPTIONAL_INPUTS,
    START_FOLDER,
    TRAIN_ROWS,
    VAL_ROWS,
    JobSpec,
)
from pixkiln.tasks.jobs.launcher import CODE_FILE
from pixkiln.tasks.storage.store import describe_file

_CHUNK_BYTES = 2**22
_SECTION_BYTES = 2**26
"""A node's pack comes from one section of a cache's pack, so a removed image changes only that."""
_MAX_SECTIONS = 128
"""A rank keeps each of its packs open. With more sections than this, the packs are not divided."""
_MAX_KNOWN_DIGESTS = 4096
_known_digests: dict[tuple[object, ...], str] = {}


@dataclass(frozen=True)
class JobFile:
    name: str
    """Its path in the job's folder on the node."""
    size: int
    digest: str
    chunks: Callable[[], Iterator[bytes]]
    """Reads the content, a few megabytes at a time."""


def job_files(folder: Path) -> tuple[list[JobFile], str]:
    """Returns the files, and the text of a `job.json` that has the packs' names on the node."""
    spec = JobSpec.read(folder)
    train_rows = np.load(folder / TRAIN_ROWS)
    packs, rows = _own_packs(
        [folder / pack for pack in spec.packs],
        np.concatenate([train_rows, np.load(folder / VAL_ROWS)]),
        spec.card.preprocessing.image_bytes,
    )
    files = [
        _from_disk(folder, CODE_FILE),
        _from_array(TRAIN_ROWS, rows[: len(train_rows)]),
        _from_array(VAL_ROWS, rows[len(train_rows) :]),
        _from_bytes(SEEN_FILE, b""),  # The worker gives the model its list when it comes back.
        *_optional_inputs(folder, rows["label"]),
        *_start_model(folder),
        *packs,
    ]
    stored = json.loads((folder / JOB_FILE).read_bytes()) | {"packs": [pack.name for pack in packs]}
    return files, json.dumps(stored, indent=1) + "\n"


def _own_packs(
    cache_packs: list[Path], rows: NDArray[np.void], image_bytes: int
) -> tuple[list[JobFile], NDArray[np.void]]:
    """Packs with only these images, and the rows that point into them.

    The images keep the cache's order. So a pack stays the same, and is not sent again, when images
    are added, relabelled or moved between training and validation. Copies still share one row.
    """
    pack_starts = rows["pack"].astype(np.int64) << 32
    sections = pack_starts + rows["row"] // max(1, _SECTION_BYTES // image_bytes)
    if len(np.unique(sections)) > _MAX_SECTIONS:
        sections = pack_starts

    packs = []
    node_rows = rows.copy()
    for number, section in enumerate(np.unique(sections)):
        members = np.flatnonzero(sections == section)
        cache_rows, positions = np.unique(rows["row"][members], return_inverse=True)
        node_rows["pack"][members] = number
        node_rows["row"][members] = positions
        packs.append(_pack(f"pack-{number}", cache_packs[section >> 32], cache_rows, image_bytes))
    return packs, node_rows


def _pack(name: str, path: Path, rows: NDArray[np.int32], image_bytes: int) -> JobFile:
    """These rows of a cache's pack. They are in ascending order."""

    def chunks() -> Iterator[bytes]:
        images_per_chunk = max(1, _CHUNK_BYTES // image_bytes)
        with path.open("rb") as file:
            for in_chunk in np.split(rows, np.flatnonzero(np.diff(rows // images_per_chunk)) + 1):
                first, last = int(in_chunk[0]), int(in_chunk[-1])
                images = np.empty((last - first + 1, image_bytes), np.uint8)
                file.seek(first * image_bytes)
                if file.readinto(images.data) != images.nbytes:
                    raise PixkilnError(f"{path} is damaged. Run again to decode its images anew.")
                yield images[in_chunk - first].tobytes()

    digest = _digest_once(chunks, path, hashlib.sha256(rows.tobytes()).digest())
    return JobFile(name, len(rows) * image_bytes, digest, chunks)


def _optional_inputs(folder: Path, labels: NDArray[np.int32]) -> Iterator[JobFile]:
    for name in OPTIONAL_INPUTS:
        if not (folder / name).exists():
            continue
        if name == LABEL_SETS_FILE:  # It also has the sets of labels that only test images have.
            label_sets = np.load(folder / name)
            label_sets[np.setdiff1d(np.arange(len(label_sets)), labels)] = False
            yield _from_array(name, label_sets)
        else:
            yield _from_disk(folder, name)


def _start_model(folder: Path) -> list[JobFile]:
    """Only its network and weights. The rest, such as embeddings, describes its own images."""
    if not (folder / START_FOLDER / CARD_FILE).exists():
        return []
    card = replace(read_card(folder / START_FOLDER), calibration=None, provenance={})
    return [
        _from_bytes(f"{START_FOLDER}/{CARD_FILE}", json.dumps(card.to_json()).encode()),
        _from_disk(folder, f"{START_FOLDER}/{WEIGHTS_FILE}"),
    ]


def _from_disk(folder: Path, name: str) -> JobFile:
    path = folder / name
    chunks = partial(file_chunks, path)
    return JobFile(name, path.stat().st_size, _digest_once(chunks, path), chunks)


def _from_array(name: str, array: NDArray[Any]) -> JobFile:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return _from_bytes(name, buffer.getvalue())


def _from_bytes(name: str, content: bytes) -> JobFile:
    return JobFile(name, len(content), _digest(iter([content])), lambda: iter([content]))


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _digest_once(chunks: Callable[[], Iterator[bytes]], path: Path, selection: bytes = b"") -> str:
    """A file is read again only if it has changed, or if another selection of it is asked for."""
    key = (path, describe_file(str(path), "").stamp, selection)
    digest = _known_digests.get(key)
    if digest is None:
        if len(_known_digests) >= _MAX_KNOWN_DIGESTS:
            _known_digests.clear()
        digest = _known_digests[key] = _digest(chunks())
    return digest


def _digest(chunks: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:32]
