"""What a survey shows: faults that stop a run, and things worth a warning."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from pixkiln.model_zoo._errors import suggest
from pixkiln.model_zoo._packs import PackedImages
from pixkiln.tasks._datasets.manifest import SPLITS, Entry, used
from pixkiln.tasks._datasets.scan import DatasetScan
from pixkiln.tasks._datasets.splits import HELD_OUT_ELSEWHERE
from pixkiln.tasks._system.text import format_list

FEW_TEST_IMAGES = 5
_MASK_NAME = re.compile(r"(^|[\W_])(masks?|seg|segmentation|gt|ground.?truth)([\W_]|$)", re.I)


def counts_by_class(scan: DatasetScan) -> dict[str, dict[str, int]]:
    counts = Counter((entry.label, entry.split) for entry in used(scan.entries))
    return {name: {split: counts[name, split] for split in SPLITS} for name in scan.classes}


def bad_files(scan: DatasetScan) -> list[Entry]:
    skipped = (entry for entry in scan.entries if entry.status == "skipped")
    return [entry for entry in skipped if not entry.reason.startswith(HELD_OUT_ELSEWHERE)]


def too_many_bad(scan: DatasetScan, max_skipped: float) -> list[str]:
    bad = bad_files(scan)
    meant = Counter(entry.label for entry in scan.entries if entry.status != "ignored")
    by_class = defaultdict(list)
    for entry in bad:
        by_class[entry.label].append(entry)
    parts = [(scan.title, bad, meant.total())]
    parts += [(f'class "{name}"', files, meant[name]) for name, files in by_class.items() if name]
    return [
        f"{len(files)} of {total} files in {where} are bad, and max_skipped is {max_skipped:g}: "
        f"{format_list(f'{entry.file.name} ({entry.reason})' for entry in files)}. "
        "Mend them, or raise max_skipped."
        for where, files, total in parts
        if len(files) > max_skipped * total
    ]


def cannot_train(scan: DatasetScan) -> list[str]:
    faults = []
    trained = scan.given.get("train")
    for split, names in scan.given.items():
        for name in sorted(names - trained) if trained else ():
            hint = suggest(name, trained or ())
            faults.append(f'{split} has class "{name}", but train does not.{hint}')
    if len(scan.classes) < 2:
        faults.append(f"Training needs two classes, and {scan.title} has only {scan.classes}.")
    sizes = Counter(entry.split for entry in used(scan.entries))
    if sizes["train"] < 2 or not sizes["test"]:
        faults.append(
            f"{scan.title} has too few images: {sizes['train']} to train on and {sizes['test']} "
            "to test on. Add images or groups, or give train and test folders."
        )
    return faults


def file_warnings(scan: DatasetScan) -> list[str]:
    notes = []
    if bad := bad_files(scan):
        named = format_list(f"{entry.file.name} ({entry.reason})" for entry in bad)
        notes.append(f"Skipped {len(bad)} file(s): {named}.")
    if leaks := [e.file.name for e in scan.entries if e.reason.startswith(HELD_OUT_ELSEWHERE)]:
        notes.append(
            f"Left out {len(leaks)} image(s) that are also held out, or whose group is: "
            f"{format_list(leaks)}."
        )
    if stray := [e.file.name for e in scan.entries if e.reason.startswith(("outside", "not in"))]:
        notes.append(
            f"Ignored {len(stray)} image(s) outside the class folders: {format_list(stray)}."
        )
    return notes


def class_warnings(scan: DatasetScan) -> list[str]:
    counts, notes = counts_by_class(scan), []
    for names in similar_names(scan.classes):
        notes.append(f"These classes may be one: {format_list(f'{name!r}' for name in names)}.")
    if few := few_held_out(counts):
        notes.append(
            f"Under {FEW_TEST_IMAGES} test images, so rough scores, for: {format_list(few)}."
        )
    if untrained := [name for name in counts if not counts[name]["train"]]:
        notes.append(f"No training image for: {format_list(untrained)}.")
    return notes


def few_held_out(counts: dict[str, dict[str, int]]) -> list[str]:
    return [name for name in counts if counts[name]["test"] < FEW_TEST_IMAGES]


def similar_names(classes: Iterable[str]) -> list[list[str]]:
    """Names that differ only in case, spacing, punctuation or a plural ending."""
    alike = defaultdict(list)
    for name in classes:
        letters = re.sub(r"[\s_]|(?<=\D)[-.](?=\D)", "", name.casefold())
        alike[re.sub(r"(?<=\w\w\w)(es|e|s)$", "", letters)].append(name)
    return [names for names in alike.values() if len(names) > 1]


def duplicates(scan: DatasetScan) -> list[list[Entry]]:
    copies = defaultdict(list)
    for entry in scan.entries:
        if entry.digest:
            copies[entry.digest].append(entry)
    return [same for same in copies.values() if len(same) > 1]


def likely_masks(scan: DatasetScan) -> list[str]:
    """Files that are named like masks or hold a few flat colours, where the rest are photos."""
    entries = used(scan.entries)
    images = PackedImages(*scan.pixels.locate([e.digest for e in entries]), scan.preprocessing)
    step, flat = max(1, scan.preprocessing.size // 32), []
    for index in range(len(entries)):
        sample = images.take(np.array([index]))[0, ::step, ::step].sum(axis=2, dtype=np.int64)
        flat.append(np.sort(np.bincount(sample.ravel()))[-4:].sum() > 0.85 * sample.size)
    beside_photos = sum(flat) <= 0.75 * len(flat)
    return [
        entry.file.name
        for entry, is_flat in zip(entries, flat, strict=True)
        if (is_flat and beside_photos)
        or (_MASK_NAME.search(entry.file.name) and not _MASK_NAME.search(entry.label))
    ]
