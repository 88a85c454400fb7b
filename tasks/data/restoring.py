"""A dataset as an earlier run had it, from its manifest. Its images are found by their content."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pixkiln.model_zoo.card import ANOMALY, ModelCard
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.formats.discovery import SourceReader
from pixkiln.tasks.data.formats.fetch import Source, fetch_source
from pixkiln.tasks.data.formats.records import Findings, label_set
from pixkiln.tasks.data.joining import Joined
from pixkiln.tasks.data.manifest import Entry
from pixkiln.tasks.data.pixel_cache import PixelCache
from pixkiln.tasks.data.prepared import Dataset, build_dataset
from pixkiln.tasks.data.scan import DatasetScan
from pixkiln.tasks.data.spelling import spelling_key
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage import archives
from pixkiln.tasks.storage.base import StoredFile
from pixkiln.tasks.storage.store import find_file, list_files

log = logging.getLogger(__name__)

Copies = Callable[[Set[bytes]], Mapping[bytes, StoredFile]]
"""From some digests to the copies that the model's label store has."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a manifest does not say of its dataset."""

    sources: list[str]
    """Where to look for the images: the dataset, and then the extra datasets."""
    spec: DatasetSpec
    has_val_split: bool
    near_duplicates: dict[str, int]
    """By digest, a group's number for each image that has near-duplicates."""
    corrected: list[str] = field(default_factory=list)
    """The digests of the images that the model's label store added or relabelled."""


@dataclass(frozen=True, kw_only=True)
class FoundImages:
    pixels: PixelCache
    gone: list[Entry]
    """No file has their content any more."""
    lost: list[Entry]
    """Those of `gone` whose pixels are not in the cache either."""


def find_images(
    entries: Sequence[Entry], origin: Origin, card: ModelCard, settings: Settings, copies: Copies
) -> FoundImages:
    """Point each entry at a file that has its content today, and cache its pixels."""
    listed = {(file.location, file.offset): file for file in _list_sources(origin, settings)}
    pixels = PixelCache(card.preprocessing)
    found: dict[bytes, StoredFile] = {}

    def read(files: Iterable[StoredFile]) -> list[Entry]:
        candidates = [Entry(file) for file in files if file.stamp]
        pixels.fill(candidates, settings.limits)
        found.update((each.digest, each.file) for each in candidates if each.digest)
        return [entry for entry in entries if entry.digest not in found]

    def in_its_place(file: StoredFile) -> StoredFile:
        place = file.location, file.offset
        return listed.pop(place) if place in listed else _today(file)

    gone = read(in_its_place(entry.file) for entry in entries)
    if gone:
        sizes = {entry.file.size for entry in gone}
        gone = read(file for file in listed.values() if file.size in sizes)
    if gone:
        gone = read(copies({entry.digest for entry in gone}).values())
    for entry in entries:
        entry.file = found.get(entry.digest, entry.file)
    _, rows = pixels.locate([entry.digest for entry in gone])
    lost = [entry for entry, pack in zip(gone, rows["pack"], strict=True) if pack < 0]
    return FoundImages(pixels=pixels, gone=gone, lost=lost)


def _today(file: StoredFile) -> StoredFile:
    if archives.is_packed(file) and Path(file.location).exists():
        return file
    return find_file(file.location, file.name)


def _list_sources(origin: Origin, settings: Settings) -> Iterator[StoredFile]:
    for name in origin.sources:
        try:
            yield from _list_source(fetch_source(name, settings), origin.spec, settings)
        except PixkilnError as error:
            log.warning(f"A dataset cannot be searched for the version's images: {error}")


def _list_source(source: Source, spec: DatasetSpec, settings: Settings) -> Iterator[StoredFile]:
    """Its labels may no longer be readable. They only add the files that lie elsewhere."""
    if source.kind == "unpacked":
        yield from archives.list_unpacked(Path(source.location))
    elif source.kind == "folder":
        yield from list_files(source.location)
    with suppress(InputError):
        yield from (
            each.file for each in SourceReader(source, spec, settings.limits).read().entries
        )


def apply_corrections(
    entries: Sequence[Entry],
    origin: Origin,
    card: ModelCard,
    stored: Mapping[bytes, tuple[str, ...]],
) -> tuple[list[Entry], Origin]:
    """Give the entries the labels that the model's store has today, which are `stored`.

    An entry is left out if its label was withdrawn, or is now a class that the card lacks.
    """
    class_of = {spelling_key(name): name for name in card.classes}
    corrected = set(origin.corrected)
    kept = []
    for entry in entries:
        given = stored.get(entry.digest)
        if given is None and entry.digest.hex() in corrected:
            continue
        if given is None or not (entry.multi_label or len(given) == 1):
            kept.append(entry)
            continue
        labels = label_set(
            *(n if n in card.classes else class_of.get(spelling_key(n), n) for n in given)
        )
        if card.normal_class and labels != (card.normal_class,):
            labels = (ANOMALY,)
        if set(labels).issubset(card.classes):
            kept.append(replace(entry, labels=labels))
            if labels != entry.labels:
                corrected.add(entry.digest.hex())
    return kept, replace(origin, corrected=sorted(corrected))


def restored_dataset(
    entries: list[Entry], origin: Origin, card: ModelCard, pixels: PixelCache
) -> Dataset:
    """The entries keep their labels and splits. The row of a lost image is in no pack."""
    groups = {bytes.fromhex(digest): group for digest, group in origin.near_duplicates.items()}
    scan = DatasetScan(
        title=card.provenance["dataset"],
        entries=entries,
        classes=list(card.classes),
        multi_label=card.multi_label,
        format="a manifest",
        findings=Findings(),
        user_splits={"val": set(), "test": set()} if origin.has_val_split else {},
        digest=fingerprint("restored", origin.near_duplicates, card.classes),
        near_duplicates=groups,
        side=card.preprocessing.size,
        preprocessing=card.preprocessing,
        pixels=pixels,
        decoded=0,
        from_store=Joined(relabelled=set(map(bytes.fromhex, origin.corrected))),
    )
    return build_dataset(scan)
