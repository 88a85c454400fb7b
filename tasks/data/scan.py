"""Scanning a dataset: list its files, decode the new images, and assign the splits."""

import re
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from pixkiln.model_zoo.card import ANOMALY, Preprocessing, ValueRange
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data import normal_class as detection
from pixkiln.tasks.data.formats import roboflow
from pixkiln.tasks.data.formats.fetch import Source
from pixkiln.tasks.data.formats.records import Findings
from pixkiln.tasks.data.joining import (
    Joined,
    Relatives,
    StoredLabels,
    describe_extra,
    describe_stored,
    find_relatives,
    join,
    selected_in_store,
)
from pixkiln.tasks.data.manifest import Entry, class_names, used, version_digest
from pixkiln.tasks.data.near_duplicates import SEARCH_VERSION, find_near_duplicates
from pixkiln.tasks.data.pixel_cache import PixelCache, typical_side
from pixkiln.tasks.data.pixels import DatasetPixels
from pixkiln.tasks.data.reading import read_dataset
from pixkiln.tasks.data.splits import assign_splits, remove_leaks_and_duplicates
from pixkiln.tasks.runtime.home import cached_folder, fingerprint
from pixkiln.tasks.runtime.text import format_list


@dataclass(frozen=True, kw_only=True)
class DatasetScan:
    """Every file of a dataset, each with its label, split and status."""

    title: str
    entries: list[Entry]
    classes: list[str]
    multi_label: bool
    format: str
    """Where the labels came from, in words."""
    findings: Findings
    user_splits: dict[str, set[str]]
    """The classes in each split that the user defined, with folders or in a table."""
    digest: str
    """Identifies the dataset by content, labels and splits, with all near-duplicates left in."""
    near_duplicates: dict[bytes, int]
    """By digest, a group's number for each image that has near-duplicates."""
    side: int
    """The typical longer side of the original images, in pixels."""
    preprocessing: Preprocessing
    pixels: PixelCache
    decoded: int
    """How many images this scan decoded. The others were already in the cache."""
    stored: Set[bytes] = frozenset()
    """The digests of the images that have a label in the model's store."""
    from_store: Joined = field(default_factory=Joined)
    selected: Set[bytes] = frozenset()
    """The digests of the images that are kept for training, because a prediction selected them."""
    is_for_detector: bool = False
    """Whether the classes are a normal one and `anomaly`, which may have no images."""

    @property
    def has_test_split(self) -> bool:
        """Whether it came from the user, whose only held-out split is always the test split."""
        return any(split != "train" for split in self.user_splits)

    @property
    def has_val_split(self) -> bool:
        return {"val", "test"} <= self.user_splits.keys()


def scan_dataset(
    source: Source,
    spec: DatasetSpec,
    preprocessing_for: Callable[[int, int], Preprocessing],
    limits: Limits,
    *,
    for_trained_model: bool = False,
    start_range: ValueRange | None = None,
    stored: StoredLabels | None = None,
    known_classes: Collection[str] = (),
    normal_class: str | None = None,
) -> DatasetScan:
    """`preprocessing_for` picks the images' size from their typical longer side and number.

    `DatasetPixels` explains `for_trained_model` and `start_range`. With `normal_class`, all other
    classes become `anomaly`.
    """
    stored_images = stored.entries() if stored and stored.entries else []
    declared = sorted(stored.new_classes) if stored else []
    spellings = [*known_classes, *declared]
    flat_label = None if for_trained_model else normal_class
    main, *extras = read_dataset(source, spec, limits, stored_images, spellings, flat_label)
    entries = [entry for listing in (main, *extras) for entry in listing.entries]
    if normal_class:
        if not for_trained_model:
            normal_class = detection.find_normal_class(normal_class, class_names(used(entries)))
        detection.describe_others(entries, normal_class, main.findings)
        detection.relabel(entries, normal_class)
    main_images = used(main.entries)
    images = used(entries)
    _check_class_count(source, images, limits)

    side = typical_side(images, limits)
    preprocessing = preprocessing_for(side, len(images))
    pixels = DatasetPixels(
        preprocessing, spec.value_range, limits, for_trained_model=for_trained_model
    )
    pixels.read_files(images)
    roboflow.keep_photos_in_place(used(images))
    earlier = list(main.entries)
    relatives: list[Relatives] = []
    store_listing = extras.pop() if stored_images else None
    doubted: set[bytes] = set()
    for extra in extras:
        relatives += find_relatives(earlier, extra)
        joined = join(earlier, extra)
        describe_extra(extra, joined)
        # If they are the only labels, some must be tested on.
        if extra.is_selected and main_images and not for_trained_model:
            doubted |= joined.added
        earlier += extra.entries
        main.findings.add(extra.findings)
    given_held_out = {entry.digest for entry in used(earlier) if entry.split in ("val", "test")}
    from_store = Joined()
    if stored:
        listing = store_listing or stored.corrections(earlier)
        if normal_class:
            detection.relabel(listing.entries, normal_class)
            stored = replace(stored, new_classes={*stored.new_classes, ANOMALY})
        known = class_names(earlier)
        relatives += find_relatives(earlier, listing)
        from_store = join(earlier, listing)
        describe_stored(listing, from_store, stored, known)
        main.findings.add(listing.findings)
    extra_images = used(entries[len(main.entries) :])
    user_splits = _classes_by_split(main_images, extra_images)
    assign_splits(main.entries, extra_images)
    for each in relatives:
        each.keep_together()
    trains_detector = bool(normal_class) and not for_trained_model
    if trains_detector:
        user_splits.get("train", set()).add(ANOMALY)
        has_test_split = bool(user_splits.keys() - {"train"})
        detection.move_few_anomalies_to_test(entries, has_test_split=has_test_split)
    selected = doubted - given_held_out
    if stored:
        selected |= selected_in_store(entries, given_held_out, from_store.added, stored)
    for entry in used(entries):
        if entry.digest in selected:
            entry.split = "train"
    remove_leaks_and_duplicates(entries)
    if trains_detector:
        detection.ignore_surplus(entries, preprocessing.size)
    main.findings.add(pixels.finish(entries, start_range))
    digest = version_digest(entries)
    near_duplicates = _group_near_duplicates(used(entries), pixels, digest, main.findings)
    classes = sorted(class_names(used(entries)), key=_natural_sort_key)
    return DatasetScan(
        title=source.title,
        entries=entries,
        classes=[normal_class, ANOMALY] if normal_class else classes,
        multi_label=images[0].multi_label,
        format=main.format,
        findings=main.findings,
        user_splits=user_splits,
        digest=digest,
        near_duplicates=near_duplicates,
        side=side,
        preprocessing=pixels.preprocessing,
        pixels=pixels.cache,
        decoded=pixels.decoded,
        stored=stored.labels.keys() if stored else frozenset(),
        from_store=from_store,
        selected=frozenset(selected),
        is_for_detector=bool(normal_class),
    )


def _group_near_duplicates(
    images: Sequence[Entry], pixels: DatasetPixels, dataset_digest: str, findings: Findings
) -> dict[bytes, int]:
    entry_of = {entry.digest: entry for entry in images}
    digests = sorted(entry_of)

    def fill(folder: Path) -> None:
        packs, rows = pixels.cache.locate(digests)
        labels = [entry_of[digest].label for digest in digests]
        number_of = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        rows["label"] = [number_of[label] for label in labels]
        sides = np.array([pixels.cache.sides[digest] for digest in digests])
        found = find_near_duplicates(PackedImages(packs, rows, pixels.preprocessing), sides)
        np.save(folder / "found.npy", found)

    key = fingerprint(dataset_digest, pixels.preprocessing.decoding, SEARCH_VERSION)
    groups, look_alikes = np.load(cached_folder("duplicates", key, fill) / "found.npy")
    ungrouped = [entry_of[digest] for digest in compress(digests, look_alikes)]
    names = sorted(entry.file.name for entry in ungrouped if not entry.group)
    if names:
        (findings.warnings if 2 * len(names) > len(digests) else findings.notes).append(
            f"{len(names):,} images look the same, and count as photos of identical parts: "
            f"{format_list(names)}. If they are frames of one scene, the test score says nothing "
            "about other scenes: add more, and name each with group_by."
        )
    in_groups = np.flatnonzero(np.bincount(groups)[groups] > 1)
    return {digests[index]: int(groups[index]) for index in in_groups}


def _check_class_count(source: Source, images: Sequence[Entry], limits: Limits) -> None:
    count = len(class_names(images))
    if count > limits.classes:
        raise InputError(
            f"{source.title} has {count} classes; limits.classes is {limits.classes}. Check the "
            "labels, or raise that limit in pixkiln.toml."
        )


def _classes_by_split(images: Sequence[Entry], extra: Sequence[Entry]) -> dict[str, set[str]]:
    classes: dict[str, set[str]] = {}
    for entry in images:
        if entry.split:
            classes.setdefault(entry.split, set()).update(entry.labels)
    if "train" in classes:
        classes["train"] |= class_names([entry for entry in extra if entry.split in ("", "train")])
    return classes


def _natural_sort_key(name: str) -> list[tuple[str, int]]:
    """Compare numbers by value, so that "2" comes before "10"."""
    parts = re.findall(r"(\D*)(\d{0,18})", name)
    key = [(text, int(digits) if digits else -1) for text, digits in parts]
    return [*key, (name, 0)]  # The name itself breaks a tie, as between "01" and "1".
