"""What a prediction run sends to Ray's actors, what an actor does with it, and what comes back.

The worker cuts the pending chunks into tasks, and writes a chunk's part once all of its tasks have
answered. So a node needs neither the registry nor the output, and a task that Ray repeats writes
nothing. Nothing here imports Ray.
"""

import hashlib
import logging
import os
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import chain
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.formats import max_pixels
from pixkiln.model_zoo.networks.custom import check_trusted, code_digest, trust
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.prediction.output import DamagedSidecarError
from pixkiln.tasks.prediction.pending import (
    PendingChunk,
    files_to_score,
    finish_chunk,
    pending_by_shard,
)
from pixkiln.tasks.prediction.planning import PredictionPlan, hash_files
from pixkiln.tasks.prediction.predictor import FilePredictor, Predict
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.runtime.failures import expected_failures
from pixkiln.tasks.runtime.home import cached_folder, fingerprint
from pixkiln.tasks.runtime.machine import may_have_gpu
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.storage.base import StoredFile, is_s3
from pixkiln.tasks.storage.store import describe_file

log = logging.getLogger(__name__)

_CPU_TASK_PIXELS = 2**21
"""For each core: 41 images of 224 px. Small tasks let the actors finish together."""
_GPU_TASK_PIXELS = 2**28
"""A GPU idles while a task's first batch is decoded, so its tasks are long."""
_MANY_TASKS = 20_000
"""Ray keeps a record of each task in the worker's memory, so a huge run gets longer tasks."""
_SHARE_IMAGES = "Every node needs the images: mount them at the same path, or read them from S3."


class ActorSize(NamedTuple):
    cpus: int
    gpus: int


@dataclass(frozen=True, kw_only=True)
class ActorSetup:
    """All that an actor needs to know, apart from the model's files."""

    model: ResolvedModel
    model_digest: str
    """Of those files. It names their copy in the node's cache."""
    top_k: int
    limits: Limits
    run: str
    size: ActorSize
    env: dict[str, str]


class Answer(NamedTuple):
    rows: list[Row]
    doubts: list[tuple[StoredFile, str | None]]
    """Each file that the node may not see as the worker does, with the SHA-256 that it has there,
    or None if the node cannot read an image from it."""
    warnings: list[str]


ModelFiles = Mapping[str, bytes]
RunTasks = Callable[
    [ActorSetup, ModelFiles, list[bytes]], Generator[tuple[int, str, bytes], None, None]
]
"""Runs each task in an `Actor`. Yields the task's index, the node's name and the answer, in any
order."""


def score_in_actors(
    plan: PredictionPlan, size: ActorSize, env: dict[str, str], run_tasks: RunTasks
) -> None:
    """Write a part for each pending chunk. A damaged one is left for publishing to plan again."""
    card = read_card(plan.model.folder)
    if card.code:  # The nodes run whatever they are sent.
        check_trusted(card)
    model = _read_folder(plan.model.folder)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in model.items()}
    setup = ActorSetup(
        model=plan.model,
        model_digest=fingerprint(digests),
        top_k=plan.params.top_k,
        limits=plan.limits,
        run=plan.output.require_attempt(plan.attempt).run,
        size=size,
        env={"PIXKILN_MAX_PIXELS": str(max_pixels()), "ORT_DISABLE_TELEMETRY": "1"} | env,
    )
    task_pixels = _GPU_TASK_PIXELS if size.gpus else _CPU_TASK_PIXELS * size.cpus
    task_files = max(1, task_pixels // card.preprocessing.size**2, plan.waiting // _MANY_TASKS)
    tasks, tasks_by_chunk = _cut_into_tasks(plan, task_files)
    if not tasks:
        return
    chunk_of = {index: chunk for chunk, indices in tasks_by_chunk.items() for index in indices}
    unsaved: dict[PendingChunk, dict[int, list[Row]]] = defaultdict(dict)
    warned: set[str] = set()
    scored = 0

    with (
        closing(run_tasks(setup, model, tasks)) as answers,
        progress("Scored on Ray", plan.waiting, "files") as report,
    ):
        for index, node, packed in answers:
            answer: Answer = _unpack(packed)
            _check_doubts(node, answer, plan.limits)
            for warning in {f"Ray node {node}: {text}" for text in answer.warnings} - warned:
                log.warning(warning)
                warned.add(warning)
            chunk = chunk_of[index]
            unsaved[chunk][index] = answer.rows
            if len(unsaved[chunk]) == len(tasks_by_chunk[chunk]):
                rows = chain.from_iterable(map(unsaved.pop(chunk).pop, tasks_by_chunk[chunk]))
                with suppress(DamagedSidecarError):
                    finish_chunk(plan.output, chunk, rows)
            scored += len(answer.rows)
            report(scored)


def _cut_into_tasks(
    plan: PredictionPlan, task_files: int
) -> tuple[list[bytes], dict[PendingChunk, range]]:
    tasks: list[bytes] = []
    tasks_by_chunk = {}
    for chunk in chain.from_iterable(pending_by_shard(plan.output, plan.attempt).values()):
        with suppress(DamagedSidecarError):
            files = list(files_to_score(plan.output, [chunk]))
            first = len(tasks)
            starts = range(0, len(files), task_files)
            tasks += [_pack(files[start : start + task_files]) for start in starts]
            tasks_by_chunk[chunk] = range(first, len(tasks))
    return tasks, tasks_by_chunk


def _check_doubts(node: str, answer: Answer, limits: Limits) -> None:
    """Fail if the node has missed a file that is here as it was listed, or has read other bytes.

    A file that is unreadable here too, or has changed since, keeps its row, as in a local run.
    """
    if not answer.doubts:
        return
    with closing(hash_files((file for file, _ in answer.doubts), limits)) as hashed:
        for (file, here), (_, there) in zip(hashed, answer.doubts, strict=True):
            if not here or here == there or _has_other_stamp(file):
                continue
            problem = "has other content in" if there else "cannot read"
            advice = _SHARE_IMAGES
            if is_s3(file.location):
                advice = "Give every node the AWS_* variables and the credentials for it."
            raise PixkilnError(f"Ray node {node} {problem} {file.location}. {advice}")


def _has_other_stamp(file: StoredFile) -> bool:
    """S3 checks the stamp at each read, and so does the reader of an archive's members."""
    if file.offset or is_s3(file.location):
        return False
    found = describe_file(file.location, file.name)
    return (found.size, found.stamp) != (file.size, file.stamp)


class Actor:
    """Scores tasks in a process of its own, which keeps the model loaded until it is closed."""

    def __init__(self, setup: ActorSetup, fetch_model: Callable[[], ModelFiles]) -> None:
        self._setup = setup
        self._fetch_model = fetch_model
        self._resources = ExitStack()
        self._predict: Predict | None = None
        self._warnings = BufferingHandler(capacity=100)
        self._warnings.setLevel(logging.WARNING)
        logging.getLogger("pixkiln").addHandler(self._warnings)
        self._resources.callback(logging.getLogger("pixkiln").removeHandler, self._warnings)
        os.environ.update(setup.env)
        if not setup.size.gpus:  # Ray leaves the node's GPUs visible, but they are other actors'.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def score(self, task: bytes) -> bytes:
        """Returns a packed `Answer`. Raises `PixkilnError` if the node lacks something."""
        files: list[StoredFile] = _unpack(task)
        with expected_failures():
            for archive in {file.location for file in files if file.offset}:
                if not describe_file(archive, "").stamp:
                    raise PixkilnError(f"{archive} is missing there. {_SHARE_IMAGES}")
            self._predict = self._predict or self._load(files)
            rows = list(self._predict(files))
            doubts = self._doubts(files, rows)
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return _pack(Answer(rows, doubts, warnings))

    def close(self) -> None:
        self._resources.close()

    def _load(self, files: list[StoredFile]) -> Predict:
        setup = self._setup
        if setup.size.gpus and not may_have_gpu():
            log.warning("Ray counts a GPU there, but it has no NVIDIA driver, so the CPU scores.")
        folder = cached_folder(
            "models", setup.model_digest, lambda draft: _write_folder(draft, self._fetch_model())
        )
        trust([code_digest(read_card(folder).code)])
        model = replace(setup.model, folder=folder)
        predictor = FilePredictor(model, setup.top_k, setup.limits, setup.run, setup.size.cpus)
        has_downloads = any(is_s3(file.location) and not file.offset for file in files)
        return self._resources.enter_context(predictor.kept_running(has_downloads=has_downloads))

    def _doubts(
        self, files: list[StoredFile], rows: list[Row]
    ) -> list[tuple[StoredFile, str | None]]:
        pairs = [(file, row) for file, row in zip(files, rows, strict=True) if not file.offset]
        copies = [
            (file, row.sha256) for file, row in pairs if row.sha256 and _has_other_stamp(file)
        ]
        if len(copies) > len(files) / 2:
            log.warning(
                "Its images have other times than the worker's, so the worker reads each one to "
                "compare them. A shared disk or S3 is faster."
            )
        # These are read again, because a file that crashes the decoder has no digest either.
        unread = (file for file, row in pairs if not row.sha256)
        return [*copies, *hash_files(unread, self._setup.limits)]


def _pack(value: Iterable[Any]) -> bytes:
    return zlib.compress(pickle.dumps(value), level=1)


def _unpack(packed: bytes) -> Any:
    return pickle.loads(zlib.decompress(packed))


def _read_folder(folder: Path) -> ModelFiles:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def _write_folder(folder: Path, files: ModelFiles) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
