"""Checks on a scanned dataset: the errors that stop a run, and the warnings."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import ANOMALY
from pixkiln.model_zoo.errors import suggest
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.tasks.data.manifest import (
    IDENTITY_REMEDIES,
    SPLITS,
    Entry,
    ReasonKind,
    class_names,
    used,
)
from pixkiln.tasks.data.scan import DatasetScan
from pixkiln.tasks.runtime.text import format_list

_MIN_TEST_IMAGES = 5
_MAX_HINTS = 5
_MAX_NOTES = 12
_MULTI_LABEL_HINT = "If an image can have several labels, give --multi-label."
_HELD_OUT_KINDS = (ReasonKind.GROUP_HELD_OUT, ReasonKind.IMAGE_HELD_OUT)
_LEAKAGE_KINDS = (*_HELD_OUT_KINDS, ReasonKind.NEAR_DUPLICATE)
_MISPLACED_KINDS = (ReasonKind.OUTSIDE_SPLIT_FOLDERS, ReasonKind.OUTSIDE_CLASS_FOLDERS)

# A dash or a dot beside a digit is not a separator, so that "1.5" and "15" stay different.
_SEPARATORS = re.compile(r"[\s_]|(?<=\D)[-.](?=\D)")
_PLURAL_ENDING = re.compile(r"(?<=\w\w\w)(es|e|s)$")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
_PLACEHOLDERS = ("n/a", "na", "nan", "null", "?", "-", "unlabeled", "unlabelled")

_MASK_NAME = re.compile(r"(^|[\W_])(masks?|seg|segmentation|gt|ground.?truth)([\W_]|$)", re.I)
_SAMPLES_PER_SIDE = 32
_FLAT_COLOURS = 4
_MIN_FLAT_PIXEL_SHARE = 0.85
_MAX_FLAT_IMAGE_SHARE = 0.75


def counts_by_class(scan: DatasetScan) -> dict[str, dict[str, int]]:
    """The number of used images, by class and then by split."""
    counts = Counter((name, entry.split) for entry in used(scan.entries) for name in entry.labels)
    return {name: {split: counts[name, split] for split in SPLITS} for name in scan.classes}


def describe(scan: DatasetScan) -> list[str]:
    """What was understood: the format, the kind of labels, and the columns."""
    kind = "one label for each image"
    if scan.multi_label:
        negatives = sum(not entry.labels for entry in used(scan.entries))
        kind = f"multi-label, with {negatives:,} image(s) to which no class applies"
    notes = list(dict.fromkeys(scan.findings.notes))
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:-1] = ["..."]
    return [f"Format: {scan.format}; {kind}.", *notes]


def bad_files(scan: DatasetScan) -> list[Entry]:
    """The skipped files, except those that are skipped only to prevent data leakage."""
    skipped = (entry for entry in scan.entries if entry.status == "skipped")
    return [entry for entry in skipped if not _has_cause(entry, _LEAKAGE_KINDS)]


def too_many_bad(scan: DatasetScan, max_skipped: float) -> list[str]:
    """An error for the whole dataset, and for each class, whose share of bad files is too high."""
    bad = bad_files(scan)
    meant = [entry for entry in scan.entries if entry.status != "ignored"]
    totals = Counter(name for entry in meant for name in entry.labels)
    bad_by_class = defaultdict(list)
    for entry in bad:
        for name in entry.labels:
            bad_by_class[name].append(entry)

    subsets = [(scan.title, bad, len(meant))]
    subsets += [(f'class "{name}"', files, totals[name]) for name, files in bad_by_class.items()]
    errors = []
    for title, files, total in subsets:
        if len(files) > max_skipped * total:
            errors.append(
                f"{len(files)} of {total} files in {title} are bad, and max_skipped is "
                f"{max_skipped:g}: {_names_with_reasons(files)}. {_remedy(files)}"
            )
    return errors


def _remedy(files: Sequence[Entry]) -> str:
    """What to do about these bad files, by the most common cause."""
    kinds = Counter(entry.cause.kind for entry in files if entry.cause)
    kind, _ = kinds.most_common(1)[0]
    if kind is ReasonKind.CONFLICTING_LABELS:
        return f"{_MULTI_LABEL_HINT} Otherwise correct their labels."
    if kind is ReasonKind.SEVERAL_FILES:
        return "Name the images' folder with --image-folder."
    if kind in IDENTITY_REMEDIES:
        return IDENTITY_REMEDIES[kind]
    if kind is ReasonKind.UNCERTAIN:
        return "Change each -1 to 0 or 1, or raise max_skipped to leave those images out."
    if kind is ReasonKind.NO_LABEL:
        return "Label them, or raise max_skipped. If no class applies to them, give --multi-label."
    return "Fix them, or raise max_skipped."


def cannot_train(scan: DatasetScan) -> list[str]:
    """The errors that would make training on this dataset fail."""
    errors = scan.findings.errors + _classes_missing_from_train(scan)
    errors += _classes_with_only_held_out_scenes(scan)
    if len(scan.classes) < 2:
        found = f'only "{scan.classes[0]}"' if scan.classes else "none"
        hint = (
            " To detect defects from good images alone, set normal_class." if scan.classes else ""
        )
        errors.append(f"Training needs two classes, and {scan.title} has {found}.{hint}")
    sizes = Counter(entry.split for entry in used(scan.entries))
    if sizes["train"] < 2 or not sizes["test"]:
        errors.append(
            f"{scan.title} has too few images: {sizes['train']} to train on and {sizes['test']} "
            "to test on. Add images or groups, or give train and test folders."
        )
    return errors


def _classes_missing_from_train(scan: DatasetScan) -> list[str]:
    train_classes = scan.user_splits.get("train")
    if not train_classes:
        return []
    errors: list[str] = []
    for split, classes in scan.user_splits.items():
        for name in sorted(classes - train_classes):
            # A hint compares the name with every class, so only the first errors get one.
            hint = suggest(name, sorted(train_classes)) if len(errors) < _MAX_HINTS else ""
            errors.append(f'{split} has class "{name}", but train does not.{hint}')
    return errors


def _classes_with_only_held_out_scenes(scan: DatasetScan) -> list[str]:
    left_out = (entry for entry in scan.entries if _has_cause(entry, (ReasonKind.NEAR_DUPLICATE,)))
    trained = class_names(entry for entry in used(scan.entries) if entry.split == "train")
    lost = class_names(entry for entry in left_out if entry.split == "train") - trained
    if scan.is_for_detector:
        lost.discard(ANOMALY)
    if not lost:
        return []
    advice = "Add images of other scenes."
    if scan.has_test_split:
        advice = "Put whole scenes in each split, or give the images without splits."
    return [
        f"Every training image of {format_list(sorted(lost))} is a near-duplicate of a validation "
        f"or test image, so none is left to train on. {advice}"
    ]


def file_warnings(scan: DatasetScan) -> list[str]:
    warnings = list(dict.fromkeys(scan.findings.warnings))
    unlabelled = [entry for entry in scan.entries if entry.is_unlabelled]
    if unlabelled:
        names = _names_with_reasons(unlabelled)
        warnings.append(f"Ignored {len(unlabelled)} image(s) without a label: {names}.")
    bad = bad_files(scan)
    if bad:
        has_conflicts = any(_has_cause(entry, (ReasonKind.CONFLICTING_LABELS,)) for entry in bad)
        hint = f" {_MULTI_LABEL_HINT}" if has_conflicts else ""
        warnings.append(f"Skipped {len(bad)} file(s): {_names_with_reasons(bad)}.{hint}")
    leaked = [entry.file.name for entry in scan.entries if _has_cause(entry, _HELD_OUT_KINDS)]
    if leaked:
        warnings.append(
            f"Left out {len(leaked)} image(s) to prevent data leakage, because a copy or an image "
            f"of the same group is in val or test: {format_list(leaked)}."
        )
    siblings = [entry for entry in scan.entries if _has_cause(entry, (ReasonKind.NEAR_DUPLICATE,))]
    if siblings:
        warnings.append(
            f"Left out {len(siblings):,} resized copies or frames of a burst or video, to prevent "
            f"data leakage: {_names_with_reasons(siblings)}. If their paths show which belong "
            "together, group_by keeps them all."
        )
    misplaced = [entry.file.name for entry in scan.entries if _has_cause(entry, _MISPLACED_KINDS)]
    if misplaced:
        warnings.append(
            f"Ignored {len(misplaced)} image(s) outside the class folders: "
            f"{format_list(misplaced)}."
        )
    return warnings


def class_warnings(scan: DatasetScan) -> list[str]:
    warnings = []
    for names in similar_names(scan.classes):
        warnings.append(f"These names may mean the same class: {format_list(map(repr, names))}.")
    placeholders = [name for name in scan.classes if name.lower() in _PLACEHOLDERS]
    if placeholders:
        warnings.append(
            f"These classes may stand for a missing label: {format_list(map(repr, placeholders))}. "
            "If so, empty those cells or leave those files out."
        )
    counts = counts_by_class(scan)
    barely_tested = classes_with_few_test_images(counts)
    if barely_tested:
        warnings.append(
            f"These classes have under {_MIN_TEST_IMAGES} test images, so their scores are "
            f"unreliable: {format_list(barely_tested)}."
        )
    untrained = [name for name in counts if not counts[name]["train"]]
    if untrained and not scan.is_for_detector:
        warnings.append(f"No training image for: {format_list(untrained)}.")
    return warnings


def classes_with_few_test_images(counts: dict[str, dict[str, int]]) -> list[str]:
    return [name for name in counts if counts[name]["test"] < _MIN_TEST_IMAGES]


def similar_names(classes: Iterable[str]) -> list[list[str]]:
    """Groups of names that differ only in case, spacing, punctuation or a plural ending.

    Invisible characters do not count either, and neither does how a number is written.
    """
    names_by_stem: dict[str | Decimal, list[str]] = defaultdict(list)
    for name in classes:
        folded = unicodedata.normalize("NFKC", name).casefold()
        visible = "".join(char for char in folded if unicodedata.category(char) != "Cf").strip()
        letters = _SEPARATORS.sub("", visible)
        is_number = _NUMBER.fullmatch(visible)
        stem = Decimal(visible.replace(",", ".")) if is_number else _PLURAL_ENDING.sub("", letters)
        names_by_stem[stem].append(name)
    return [names for names in names_by_stem.values() if len(names) > 1]


def duplicates(scan: DatasetScan) -> list[list[Entry]]:
    """Groups of files that have the same content."""
    entries_by_digest = defaultdict(list)
    for entry in scan.entries:
        if entry.digest:
            entries_by_digest[entry.digest].append(entry)
    return [copies for copies in entries_by_digest.values() if len(copies) > 1]


def likely_masks(scan: DatasetScan) -> list[str]:
    """The names of files that look like segmentation masks, by their name or by their pixels."""
    entries = used(scan.entries)
    packs, rows = scan.pixels.locate([entry.digest for entry in entries])
    images = PackedImages(packs, rows, scan.preprocessing)
    flat_flags = [_is_flat(images.take(np.array([index]))[0]) for index in range(len(entries))]
    # In a dataset of drawings or scanned text, nearly all images are flat, and none is a mask.
    has_photos = sum(flat_flags) <= _MAX_FLAT_IMAGE_SHARE * len(entries)
    return [
        entry.file.name
        for entry, is_flat in zip(entries, flat_flags, strict=True)
        if (is_flat and has_photos) or _is_named_like_a_mask(entry)
    ]


def _is_flat(image: NDArray[np.uint8]) -> bool:
    """Whether a few colours cover nearly all of the image."""
    stride = max(1, len(image) // _SAMPLES_PER_SIDE)
    brightness = image[::stride, ::stride].sum(axis=2, dtype=np.int64)
    pixel_counts = np.sort(np.bincount(brightness.ravel()))
    return bool(pixel_counts[-_FLAT_COLOURS:].sum() > _MIN_FLAT_PIXEL_SHARE * brightness.size)


def _is_named_like_a_mask(entry: Entry) -> bool:
    """The word does not count if it is in the class's name, as in "face_mask"."""
    return bool(_MASK_NAME.search(entry.file.name)) and not _MASK_NAME.search(entry.label)


def _has_cause(entry: Entry, kinds: tuple[ReasonKind, ...]) -> bool:
    return entry.cause is not None and entry.cause.kind in kinds


def _names_with_reasons(entries: Iterable[Entry]) -> str:
    return format_list(f"{entry.file.name} ({entry.reason})" for entry in entries)
