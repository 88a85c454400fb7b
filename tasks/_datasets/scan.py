"""Scanning a dataset: list its files, decode the new images, and assign the splits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import DatasetSelection
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.filters import GlobFilter
from pixkiln.tasks._datasets.manifest import Entry, used
from pixkiln.tasks._datasets.pixel_cache import PixelCache, typical_side
from pixkiln.tasks._datasets.sources.fetch import Source
from pixkiln.tasks._datasets.sources.formats import FORMATS
from pixkiln.tasks._datasets.splits import assign_splits, remove_leaks_and_duplicates

_MAX_REASONS_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class DatasetScan:
    """Every file of a dataset, each with its label, split and status."""

    title: str
    entries: list[Entry]
    classes: list[str]
    multi_label: bool
    user_splits: dict[str, set[str]]
    """The classes in each split that the user defined, with folders or in a table."""
    side: int
    """The typical longer side of the original images, in pixels."""
    preprocessing: Preprocessing
    pixels: PixelCache
    decoded: int
    """How many images this scan decoded. The others were already in the cache."""


def scan_dataset(
    source: Source,
    params: DatasetSelection,
    preprocessing_for: Callable[[int], Preprocessing],
    limits: Limits,
) -> DatasetScan:
    """`preprocessing_for` takes the typical longer side of the images, and picks their size."""
    entries = FORMATS[source.kind].read(source.location)
    # The globs come after the labels, so that they cannot change how the folder layout is read.
    _apply_globs(entries, GlobFilter(params.include, params.exclude))
    multi_label = bool(params.multi_label)
    for entry in entries:
        entry.multi_label = multi_label
    images = used(entries)
    if not images:
        raise _no_images_error(source, entries)
    if params.group_by:
        _assign_groups(images, params.group_by)
    _check_class_count(source, images, limits)
    user_splits = _classes_by_split(images)

    side = typical_side(images, limits)
    preprocessing = preprocessing_for(side)
    pixels = PixelCache(preprocessing)
    decoded = pixels.fill(images, limits)
    assign_splits(entries)
    remove_leaks_and_duplicates(entries)
    return DatasetScan(
        title=source.title,
        entries=entries,
        classes=sorted(_class_names(used(entries)), key=_natural_sort_key),
        multi_label=multi_label,
        user_splits=user_splits,
        side=side,
        preprocessing=preprocessing,
        pixels=pixels,
        decoded=decoded,
    )


def _apply_globs(entries: Sequence[Entry], globs: GlobFilter) -> None:
    for entry in entries:
        if entry.labels:
            reason = globs.why_rejected(entry.file.name)
            if reason:
                entry.ignore(reason)


def _no_images_error(source: Source, entries: Sequence[Entry]) -> InputError:
    if entries:
        reasons = sorted({entry.reason for entry in entries})[:_MAX_REASONS_SHOWN]
        detail = f"its {len(entries)} file(s) are: {'; '.join(reasons)}"
    else:
        detail = "it is empty"
    return InputError(
        f"{source.title} has no labelled images: {detail}. "
        "Put the images of each class in a folder named after it."
    )


def _assign_groups(images: Sequence[Entry], group_by: str) -> None:
    """An image's group is what the pattern's first capture group matches in its path."""
    pattern = re.compile(group_by)
    any_matched = False
    for entry in images:
        match = pattern.search(entry.file.name)
        if match and match[1]:
            entry.group = match[1]
            any_matched = True
    if not any_matched:
        raise InputError(f'group_by matches no path; one is "{images[0].file.name}".')


def _class_names(images: Sequence[Entry]) -> set[str]:
    return {name for entry in images for name in entry.labels}


def _check_class_count(source: Source, images: Sequence[Entry], limits: Limits) -> None:
    count = len(_class_names(images))
    if count > limits.classes:
        raise InputError(f"{source.title} has {count} classes; limits.classes is {limits.classes}.")


def _classes_by_split(images: Sequence[Entry]) -> dict[str, set[str]]:
    classes: dict[str, set[str]] = {}
    for entry in images:
        if entry.split:
            classes.setdefault(entry.split, set()).update(entry.labels)
    return classes


def _natural_sort_key(name: str) -> list[tuple[str, int]]:
    """Compare numbers by value, so that "2" comes before "10"."""
    parts = re.findall(r"(\D*)(\d{0,18})", name)
    key = [(text, int(digits) if digits else -1) for text, digits in parts]
    return [*key, (name, 0)]  # The name itself breaks a tie, as between "01" and "1".
