"""Making Label Studio tasks of the images that need review, or of an audit's sample.

The images are uploaded, so Label Studio needs no access to them. The label store gets the
originals, because the inbox may be gone by the next pull, and an upload may be a converted copy.
"""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.images.decoder import OpenedImage
from pixkiln.tasks.config.label_parameters import PushLabelsParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.formats.columns import plain
from pixkiln.tasks.data.formats.delimited import cell_at, read_records
from pixkiln.tasks.data.formats.header import find_delimiter, split_header
from pixkiln.tasks.data.formats.records import LIST_NAME, LabelFile
from pixkiln.tasks.labels.adding import known_classes, model_cards
from pixkiln.tasks.labels.sampling import check_model
from pixkiln.tasks.labels.store import Batch, History, LabelStore, Sampled, digest_of, next_id, now
from pixkiln.tasks.labels.studio_api import Project, Studio, connect
from pixkiln.tasks.prediction import labelling
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import read_predictions
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.runtime.home import fingerprint, lock
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import is_s3, local_path

_IMAGES_PER_STEP = 32
_HEADER_BYTES = 200
_BROWSER_FORMATS = {b"\xff\xd8\xff": "jpg", b"\x89PN": "png"}


@dataclass(frozen=True, kw_only=True)
class PushLabelsResult:
    """What became of the images that need a label."""

    name: str
    project: str
    """The project's address."""
    pushed: int
    present: int
    """Images that have a task or a label already, or that wait for an audit."""
    gone: int
    """Images that were deleted or replaced after they were scored."""
    deferred: int
    """Images that wait for a later push, because of `max_open`."""
    audit: str | None

    @property
    def summary(self) -> str:
        return (
            f"{self.project}: {self.pushed:,} pushed, {self.present:,} already there or labelled, "
            f"{self.gone:,} gone, {self.deferred:,} left for later."
        )


class _Image(NamedTuple):
    sha256: str
    """Empty in the rows of releases 0.1 and 0.2."""
    path: str
    labels: tuple[str, ...] = ()
    score: float | None = None
    decision: str = ""
    version: str = ""
    copy: str = ""


def push_labels(params: PushLabelsParameters) -> PushLabelsResult:
    name = params.name
    label_store = LabelStore(name)
    with connect() as studio, lock(f"label-studio-{fingerprint(name)}", "another push is running"):
        Registry().require(name, "latest")
        cards, history = model_cards(name), label_store.read()
        sample, images = _read_source(params, history)
        project = _prepare_project(studio, params, cards, history, is_audit=bool(sample))
        tasks = list(studio.tasks(project))
        audit = sample.id if sample else None
        done = {task.data.get("sha256") for task in tasks if task.data.get("audit") == audit}
        if sample:
            done |= {label.sha256 for label in history.valid_labels if label.sample == audit}
        else:  # To see its prediction would spoil an image for its audit.
            done |= {each.sha256 for batch in history.samples for each in batch.sampled}
            done |= history.current.keys()
        new = [image for image in images if image.sha256 not in done]
        room = len(new) if sample else params.max_open - sum(not t.annotations for t in tasks)
        kept, gone, tried = _keep_copies(label_store, history, new, done, max(room, 0), project)
        _add_tasks(studio, project, label_store, kept, cards[0], audit)
    return PushLabelsResult(
        name=name,
        project=project.url,
        pushed=len(kept),
        present=len(images) - len(new) + tried - len(kept) - gone,
        gone=gone,
        deferred=len(new) - tried,
        audit=audit,
    )


def _read_source(
    params: PushLabelsParameters, history: History
) -> tuple[Batch | None, list[_Image]]:
    """The audit, if the source is one, and the images in the order in which to label them."""
    samples = {sample.id: sample for sample in history.samples}
    rows = [] if params.source in samples else _rows_to_label(params.source)
    if not rows and params.source not in samples:
        return None, _needing_review(params)
    audit = rows[0].get("audit") if rows else params.source
    if audit in samples:
        return samples[audit], [_Image(each.sha256, each.path) for each in samples[audit].sampled]
    if audit:
        raise InputError(f'{params.source} is for the audit {audit}, which "{params.name}" lacks.')
    try:
        return None, list(map(_listed_image, rows))
    except (KeyError, ValueError):
        raise InputError(
            f"{params.source} is not a table as pixkiln writes it. Give a prediction output, a "
            "to-label table or an audit's table."
        ) from None


def _rows_to_label(source: str) -> list[dict[str, str]]:
    """Those of a table from `predict` or `labels sample`. Empty for any other source."""
    file = store.describe_file(source if is_s3(source) else str(local_path(source)), source)
    is_table = source.lower().endswith(".csv") and file.stamp and file.size
    if not is_table or b"model_version" in store.read_file(file, _HEADER_BYTES):
        return []
    spec = DatasetSpec()
    text = LabelFile(file, source, spec, load_settings().limits).read_text()
    table = split_header("", list(read_records(text, source, find_delimiter(text, spec))), spec)
    columns = list(enumerate(map(plain, table.header)))
    return [{name: cell_at(cells, i) for i, name in columns} for _, _, cells in table.records]


def _listed_image(row: Mapping[str, str]) -> _Image:
    guess = row["guess"]
    labels = json.loads(guess) if guess.startswith(('["', "[]")) else [guess]
    score = float(row["confidence"].replace(",", "."))
    return _Image(row["sha256"], row["path"], tuple(labels), score, copy=row["copy"])


def _needing_review(params: PushLabelsParameters) -> list[_Image]:
    """Each image whose latest row is not accepted, the least certain first."""
    output = Output(params.source)
    check_model(output, params.name)
    first_day = params.since.isoformat() if params.since else ""
    latest: dict[str, tuple[str, _Image | None]] = {}
    for row in read_predictions(params.source):
        key, time = row.sha256 or row.path, row.scored_at or ""
        if row.status == "ok" and time >= latest.get(key, (first_day,))[0]:
            latest[key] = time, None if row.decision == "accept" else _scored_image(row)
    lists = [name for name in store.names_in(output.sidecar) if name.endswith(".csv")]
    copies: dict[str | None, str] = {}
    for name in filter(LIST_NAME.match, lists):
        with suppress(InputError):  # People edit these tables.
            rows = _rows_to_label(f"{output.sidecar}/{name}")
            copies |= {each.get("sha256"): each.get("copy", "") for each in rows}
    images = (image for _, image in latest.values() if image)
    images = (image._replace(copy=copies.get(image.sha256, "")) for image in images)
    return sorted(images, key=lambda image: image.score or 0)


def _scored_image(row: Row) -> _Image:
    labels = tuple(json.loads(row.labels or "[]"))
    decision = row.decision or ""
    return _Image(row.sha256 or "", row.path, labels, row.confidence, decision, row.model_version)


def _prepare_project(
    studio: Studio,
    params: PushLabelsParameters,
    cards: Sequence[ModelCard],
    history: History,
    *,
    is_audit: bool,
) -> Project:
    """It gains the classes that the model has gained, and keeps what people have changed."""
    classes = list(dict.fromkeys([*cards[0].classes, *sorted(known_classes(cards, history))]))
    if params.project:
        project: Project | None = studio.project(params.project)
    else:
        project = studio.own_project(params.name, is_audit=is_audit)
    if not project:
        interface = labelling.labelling_interface(classes, multi_label=cards[0].multi_label)
        return studio.create_project(params.name, interface, is_audit=is_audit)
    interface = labelling.with_classes(project.interface, project.control, classes)
    if interface != project.interface:
        studio.update_project(project, label_config=interface)
    return project


def _keep_copies(
    label_store: LabelStore,
    history: History,
    images: Sequence[_Image],
    done: set[Any],
    room: int,
    project: Project,
) -> tuple[list[_Image], int, int]:
    """The first `room` images that still exist; how many are gone; and how many were tried."""
    kept: dict[str, _Image] = {}
    gone = tried = 0

    def contents() -> Iterator[tuple[str, str, bytes]]:
        nonlocal gone, tried
        for image, content in _with_contents(images, history) if room else ():
            tried += 1
            if content is None:
                gone += 1
            elif image.sha256 not in done and image.sha256 not in kept:
                kept[image.sha256] = image
                if digest_of(image.sha256) not in history.images:
                    yield image.sha256, image.path, content
            if len(kept) == room:
                return

    copies = label_store.add_copies(contents())
    if copies:
        rows = [
            Sampled(key, each.labels, each.path, copies[key], each.decision, each.version)
            for key, each in kept.items()
            if key in copies
        ]
        label_store.append(
            Batch(id=next_id(history), kind="tasks", time=now(), source=project.url, sampled=rows)
        )
    return list(kept.values()), gone, tried


def _with_contents(
    images: Iterable[_Image], history: History
) -> Iterator[tuple[_Image, bytes | None]]:
    """The content is empty if the store has the image, and None if it is gone."""

    def is_stored(image: _Image) -> bool:
        return bool(image.sha256) and digest_of(image.sha256) in history.images

    remaining = iter(images)
    while step := list(islice(remaining, _IMAGES_PER_STEP)):
        contents: dict[str, bytes] = {}
        places = {place for each in step if not is_stored(each) for place in (each.path, each.copy)}
        labelling.read_images(sorted(places - {""}), contents.__setitem__)
        for image in step:
            found = b"" if is_stored(image) else None
            for content in filter(None, map(contents.get, (image.path, image.copy))):
                sha256 = hashlib.sha256(content).hexdigest()
                if image.sha256 in ("", sha256):
                    image, found = image._replace(sha256=sha256), content
            yield image, found


def _add_tasks(
    studio: Studio,
    project: Project,
    label_store: LabelStore,
    images: Sequence[_Image],
    card: ModelCard,
    audit: str | None,
) -> None:
    files = label_store.files({digest_of(image.sha256) for image in images})
    with progress("Pushing", len(images), "images") as report:
        for start in range(0, len(images), _IMAGES_PER_STEP):
            tasks: list[dict[str, Any]] = []
            for image in images[start : start + _IMAGES_PER_STEP]:
                suffix, content = _for_a_browser(
                    store.read_file(files[digest_of(image.sha256)]), card
                )
                address = studio.upload(project, f"{image.sha256[:16]}.{suffix}", content)
                data = {project.image_key: address, "path": image.path, "sha256": image.sha256}
                if audit:
                    tasks.append({"data": data | {"audit": audit}})
                    continue
                version = project.model_version or label_store.name
                prediction = labelling.prediction(
                    image.labels, image.score, version, project.control, project.image
                )
                tasks.append({"data": data, "predictions": [prediction]})
            studio.add_tasks(project, tasks)
            report(start + len(tasks))


def _for_a_browser(content: bytes, card: ModelCard) -> tuple[str, bytes]:
    """The suffix and the content. A TIFF, a HEIC or a deep image is shown as the model sees it."""
    image = OpenedImage(content)
    if content[:3] in _BROWSER_FORMATS and not image.traits:
        return _BROWSER_FORMATS[content[:3]], content
    converted = io.BytesIO()
    image.to_rgb(card.preprocessing.value_range).save(converted, "JPEG", quality=95, subsampling=0)
    return "jpg", converted.getvalue()
