"""Reading any dataset as labels for a model's store, also after its images have been deleted."""

import logging
from contextlib import suppress
from dataclasses import replace

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.label_parameters import AddLabelsParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats.discovery import SourceReader
from pixkiln.tasks.data.formats.fetch import fetch_source
from pixkiln.tasks.data.formats.records import Listing, Origin
from pixkiln.tasks.data.manifest import Entry, ReasonKind
from pixkiln.tasks.data.reading import read_for_store
from pixkiln.tasks.labels.adding import (
    AddLabelsResult,
    NewLabel,
    add_labels,
    known_classes,
    model_cards,
)
from pixkiln.tasks.labels.store import History, LabelStore, digest_of
from pixkiln.tasks.registry.label_run import label_cache
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.storage.base import StoredFile

log = logging.getLogger(__name__)

_CHOSEN_BY_A_MODEL = (Origin.TO_LABEL, Origin.REVIEW)
_MAX_NOTES = 5
_SPOILT_LABELS = (
    ReasonKind.CONFLICTING_LABELS,
    ReasonKind.ANNOTATIONS_DISAGREE,
    ReasonKind.ERROR_VALUE,
)


def add_source(params: AddLabelsParameters) -> AddLabelsResult:
    settings = load_settings()
    source = fetch_source(params.source, settings)
    store = LabelStore(params.name)
    history = store.read()
    cards = model_cards(params.name)
    spec = params.dataset_spec()
    classes: frozenset[str] = frozenset()
    if cards:
        spec = spec.model_copy(update={"multi_label": cards[0].multi_label})
    if spec.multi_label:
        classes = frozenset(known_classes(cards, history))
    reader = SourceReader(source, spec, settings.limits, multi_label_classes=classes)

    listing, labels = _read(reader, store, history)
    if params.representative and listing.origin in _CHOSEN_BY_A_MODEL:
        raise InputError(
            f"A model chose the images in {source.title}, so they are not representative. Leave "
            "that setting out."
        )
    log.info(" ".join([f"Format: {listing.format}.", *listing.findings.notes[:_MAX_NOTES]]))
    for warning in dict.fromkeys(listing.findings.warnings):
        log.warning(warning)
    if params.representative:
        labels = [label._replace(is_selected=False) for label in labels]
    return add_labels(
        params.name,
        labels,
        by=params.by,
        source=source.title,
        new_classes=params.new_class or (),
        max_skipped=params.max_skipped,
        origin=listing.origin,
        history=history,
    )


def _read(
    reader: SourceReader, store: LabelStore, history: History
) -> tuple[Listing, list[NewLabel]]:
    """Only if an image is missing, it is looked for among those that the model knows."""
    with suppress(InputError):
        listing = read_for_store(reader)
        labels = _labels_in(listing, history, {})
        if all(label.file.stamp or label.sha256 for label in labels):
            return listing, labels

    known = _dataset_files(store.name)

    def read_with(files: list[tuple[StoredFile, bytes]]) -> tuple[Listing, list[NewLabel]]:
        earlier = [file for file, _ in files]
        listing = read_for_store(replace(reader, earlier=earlier, searches_earlier=False))
        return listing, _labels_in(listing, history, {id(file): digest for file, digest in files})

    sampled = _open_sample(store, history)
    listing, labels = read_with(known + sampled)
    # A table with other paths too is not the sample's, and may mean later images of those names.
    paths = {file.name for file, _ in sampled}
    if paths and not paths.issuperset(label.file.name for label in labels):
        return read_with(known)
    return listing, labels


def _dataset_files(name: str) -> list[tuple[StoredFile, bytes]]:
    """The newest version's files, which a correction may name as the dataset does."""
    registry = Registry()
    version = registry.find(name, "latest")
    stored = f"/{label_cache().parent.name}/{label_cache().name}/"
    entries = registry.manifest(version) if version else []
    return [(e.file, e.digest) for e in entries if e.digest and stored not in e.file.location]


def _open_sample(store: LabelStore, history: History) -> list[tuple[StoredFile, bytes]]:
    """The copies of the newest sample, if it has no answer yet. Its table may have lost columns."""
    if not history.samples:
        return []
    sample = history.samples[-1]
    if history.answers_to(sample):
        return []
    paths = {digest_of(image.sha256): image.path for image in sample.sampled}
    files = store.files(paths.keys(), history)
    return [(replace(file, name=paths[digest]), digest) for digest, file in files.items()]


def _labels_in(listing: Listing, history: History, digests: dict[int, bytes]) -> list[NewLabel]:
    """`digests` has what some files must contain, by their `id`."""
    labels = []
    for entry in filter(_is_labelled, listing.entries):
        problem = entry.cause
        digest = digests.get(id(entry.file), b"")
        wanted = problem.details.get("digest") if problem else None
        if isinstance(wanted, bytes) and wanted in history.images:
            problem, digest = None, wanted
        split = entry.split if listing.origin is Origin.USER else ""
        labels.append(
            NewLabel(
                entry.file,
                entry.labels,
                digest.hex(),
                problem=problem,
                group=entry.group,
                split=split,
            )
        )
    return labels


def _is_labelled(entry: Entry) -> bool:
    if entry.status == "ignored":
        return False
    is_spoilt = entry.cause is not None and entry.cause.kind in _SPOILT_LABELS
    return bool(entry.labels) or entry.multi_label or is_spoilt
