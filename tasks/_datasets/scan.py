"""Listing a source and deciding each file's fate."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import DatasetSelection
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.filters import Globs, why_not_an_image
from pixkiln.tasks._datasets.manifest import Entry, used
from pixkiln.tasks._datasets.pixel_cache import PixelCache, typical_side
from pixkiln.tasks._datasets.sources.fetch import Source
from pixkiln.tasks._datasets.sources.folders import label_by_folders
from pixkiln.tasks._datasets.sources.table import read_table
from pixkiln.tasks._datasets.splits import assign_splits, settle_copies
from pixkiln.tasks._storage.archives import list_unpacked
from pixkiln.tasks._storage.store import list_files


@dataclass(frozen=True, kw_only=True)
class DatasetScan:
    title: str
    entries: list[Entry]
    classes: list[str]
    given: dict[str, set[str]]
    """The classes in each split that the user gave."""
    side: int
    """The typical longer side of the originals."""
    preprocessing: Preprocessing
    pixels: PixelCache
    decoded: int


def scan_dataset(
    source: Source,
    data: DatasetSelection,
    preprocessing_for: Callable[[int], Preprocessing],
    limits: Limits,
) -> DatasetScan:
    """List once, decode what is new, and split. `preprocessing_for` takes the typical side."""
    entries = _list(source, data)
    if not (images := used(entries)):
        reasons = sorted({entry.reason for entry in entries})[:4]
        found = (
            f"its {len(entries)} file(s) are: {'; '.join(reasons)}" if entries else "it is empty"
        )
        raise InputError(
            f"{source.title} has no labelled images: {found}. "
            "Put the images of each class in a folder named after it."
        )
    given: dict[str, set[str]] = {}
    for entry in images:
        given.setdefault(entry.split, set()).add(entry.label)
    if (count := len(set().union(*given.values()))) > limits.classes:
        raise InputError(f"{source.title} has {count} classes; limits.classes is {limits.classes}.")
    given.pop("", None)

    side = typical_side(images, limits)
    preprocessing = preprocessing_for(side)
    pixels = PixelCache(preprocessing)
    decoded = pixels.fill(images, limits)
    assign_splits(entries)
    settle_copies(entries)
    return DatasetScan(
        title=source.title,
        entries=entries,
        classes=sorted({entry.label for entry in used(entries)}, key=_natural),
        given=given,
        side=side,
        preprocessing=preprocessing,
        pixels=pixels,
        decoded=decoded,
    )


def _list(source: Source, data: DatasetSelection) -> list[Entry]:
    if source.kind == "table":
        entries = read_table(source.location)
    else:
        unpacked = source.kind == "unpacked"
        files = list_unpacked(Path(source.location)) if unpacked else list_files(source.location)
        entries = [Entry(file) for file in files]
        for entry in entries:
            if reason := why_not_an_image(entry.file):
                entry.ignore(reason)
        label_by_folders(used(entries))  # Before the globs, which must not change the layout.
    globs = Globs(data.include, data.exclude)
    for entry in entries:
        if entry.label and (reason := globs.why_left_out(entry.file.name)):
            entry.ignore(reason)
    if data.group_by and (images := used(entries)):
        pattern, matched = re.compile(data.group_by), False
        for entry in images:
            if (found := pattern.search(entry.file.name)) and found[1]:
                entry.group, matched = found[1], True
        if not matched:
            raise InputError(f'group_by matches no path; one is "{images[0].file.name}".')
    return entries


def _natural(name: str) -> list[tuple[str, int]]:
    """2 before 10."""
    return [(text, int(n or -1)) for text, n in re.findall(r"(\D*)(\d{0,18})", name)] + [(name, 0)]
