"""The reader for labels in paths: `[wrapper/][split/]class/.../file`, or the user's pattern."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.filters import why_not_an_image
from pixkiln.tasks.data.formats.records import (
    ALL_SPLIT_NAMES,
    SPLIT_NAMES,
    Findings,
    Listing,
    label_set,
    splits_among,
    splits_in_paths,
)
from pixkiln.tasks.data.manifest import (
    NOT_ANNOTATED,
    UNTAGGED,
    Entry,
    Reason,
    ReasonKind,
    class_names,
    used,
)
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage import archives
from pixkiln.tasks.storage.base import StoredFile

FORMAT = "class folders"
_Folder = tuple[str, ...]
"""The parts of a folder's relative path."""
_UNTAGGED_FOLDER = "no_label"  # CVAT's name for it.


def list_entries(files: Iterable[StoredFile]) -> list[Entry]:
    """An entry for each file, with those that are not images ignored."""
    entries = [Entry(file) for file in files]
    for entry in entries:
        reason = why_not_an_image(entry.file)
        if reason:
            entry.ignore(reason)
    return entries


def label_by_folders(entries: list[Entry]) -> Listing:
    images = used(entries)
    image_folders = [_folder_of(entry) for entry in images]
    folders = set(image_folders)
    depth = _wrapper_depth(folders)
    splits = _split_folders(folders, depth)
    class_depths = _class_depths(folders, depth, splits)
    subfolders: dict[str, set[str]] = defaultdict(set)
    for entry, folder in zip(images, image_folders, strict=True):
        class_depth = depth
        if splits and len(folder) > depth:
            if folder[depth] not in splits:
                entry.ignore(Reason(ReasonKind.OUTSIDE_SPLIT_FOLDERS))
                continue
            entry.split = splits[folder[depth]]
            class_depth = class_depths[folder[depth]]
        if len(folder) <= class_depth:
            entry.ignore(Reason(ReasonKind.OUTSIDE_CLASS_FOLDERS))
        elif _is_unlabelled(folder[class_depth], entry):
            entry.ignore(NOT_ANNOTATED)
        else:
            entry.labels = label_set(entry.file.label or folder[class_depth])
            subfolders[entry.label].add("".join(folder[class_depth + 1 : class_depth + 2]))

    has_untagged = subfolders.pop(_UNTAGGED_FOLDER, None) is not None
    findings = _check_classes(subfolders)
    if has_untagged and len(subfolders) == 1:
        findings.warnings.append(
            f'"{_UNTAGGED_FOLDER}" counts as a class, because there is only one other class.'
        )
    elif has_untagged:
        for entry in images:
            if entry.label == _UNTAGGED_FOLDER:
                entry.labels = ()
                entry.ignore(UNTAGGED)
    if splits:
        findings.notes.append(f"Splits from the folders {format_list(sorted(splits))}.")
    elif not findings.errors:  # As in CLASS/train and CLASS/test.
        assign_split_folders(used(images), findings)
    return Listing(format=FORMAT, entries=entries, findings=findings)


def label_by_pattern(entries: Sequence[Entry], label_from: str) -> None:
    """An image's label is what the pattern's first capture group matches in its path."""
    pattern = re.compile(label_from)
    images = [entry for entry in entries if not entry.cause or entry.cause.allows_negative]
    for entry in images:
        match = pattern.search(entry.file.name)
        entry.labels = label_set(match[1] or "") if match else ()
        entry.use()
        if not entry.labels:
            entry.ignore(Reason(ReasonKind.NO_LABEL_IN_PATH))
    if images and not used(images):
        raise InputError(
            f'label_from matches no path. Check it against a path such as "{images[0].file.name}".'
        )


def assign_split_folders(
    images: Sequence[Entry], findings: Findings, *, one_is_enough: bool = False
) -> None:
    """Give each image without a split that of its folder. The images must have their labels.

    With `one_is_enough`, a source that is all in one split's folder is in that split.
    """
    if all(entry.split for entry in images):
        return
    # A table may mix relative and absolute paths, so a file's own location is what counts.
    is_packed = any(archives.is_packed(entry.file) for entry in images)
    paths = [(e.file.name if is_packed else e.file.location).rpartition("/")[0] for e in images]
    splits = splits_in_paths(set(paths), class_names(images))
    if not splits and one_is_enough and not any(entry.split for entry in images):
        paths = [posixpath.dirname(entry.file.name) for entry in images]
        splits = _outermost_splits(set(paths), class_names(images))
    assigned = set()
    for entry, path in zip(images, paths, strict=True):
        if not entry.split and path in splits:
            entry.split = splits[path]
            assigned.add(entry.split)
    if assigned:
        findings.notes.append(f"Splits from the images' folders: {format_list(sorted(assigned))}.")
    if "train" in assigned:
        for entry in images:
            entry.split = entry.split or "train"


def _outermost_splits(paths: set[str], classes: set[str]) -> dict[str, str]:
    """Only paths inside the source count, since any folder above it may be called "test"."""
    parts = {path: _folder_parts(path) for path in paths}
    if any(path.startswith(("/", "../", "s3://")) for path in paths):
        return {}
    folders = set(parts.values())
    depth = _wrapper_depth(folders)
    names = _names_at(folders, depth)
    splits = splits_among(names)
    if splits.keys() != names:
        splits = _split_folders(folders, depth)
    return {
        path: splits[folder[depth]]
        for path, folder in parts.items()
        if len(folder) > depth and folder[depth] in splits and folder[depth] not in classes
    }


def _is_unlabelled(folder: str, entry: Entry) -> bool:
    """FiftyOne's folder for such images, or Roboflow's, whose name may elsewhere be a class."""
    return folder == "_unlabeled" or (folder == "Unlabeled" and ".rf." in entry.file.name)


def _folder_of(entry: Entry) -> _Folder:
    return _folder_parts(entry.file.name.rpartition("/")[0])


@lru_cache(maxsize=1024)  # All files of a folder share one tuple.
def _folder_parts(path: str) -> _Folder:
    return tuple(path.split("/")) if path else ()


def _wrapper_depth(folders: set[_Folder]) -> int:
    """How many levels of single folders, such as `export/`, enclose the splits or classes."""
    depth = 0
    while True:
        names = _names_at(folders, depth)
        has_split_name = any(name.lower() in SPLIT_NAMES for name in names)
        if len(names) != 1 or has_split_name or not _names_with_subfolders(folders, depth):
            return depth
        depth += 1


def _split_folders(folders: set[_Folder], depth: int) -> dict[str, str]:
    """The split of each folder at this depth that is one. Empty if the folders are classes.

    They are splits if a "train" folder has subfolders, or if all of them have a split's name and
    one has subfolders. Otherwise "test" or "valid" is a class, and so is a "train" folder that
    holds pictures of trains. Names such as "training_set" count only for a split that has no
    plain one.
    """
    names = _names_at(folders, depth)
    parents = _names_with_subfolders(folders, depth)
    plain = {name: SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    named = splits_among(names)
    for splits in (plain, named):
        has_train = any(splits.get(name) == "train" for name in parents)
        if has_train or (parents and splits.keys() == names):
            return splits | {
                name: split
                for name, split in named.items()
                if name.lower() in ALL_SPLIT_NAMES or split not in splits.values()
            }
    return {}


def _class_depths(folders: set[_Folder], depth: int, splits: dict[str, str]) -> dict[str, int]:
    """Where each split's classes are. In `train/train/CLASS` or `train/images/CLASS`, deeper."""
    depths = {}
    train_wrappers: set[str] = set()
    for name in sorted(splits, key=lambda name: splits[name] != "train"):
        inside = {folder for folder in folders if folder[depth : depth + 1] == (name,)}
        level = depth + 1
        while len(_names_at(inside, level)) == 1:
            (only,) = _names_at(inside, level)
            is_repeat = only == name and splits[name] != "train"
            is_wrapper = is_repeat or only in train_wrappers
            if splits[name] == "train" and len(_names_at(inside, level + 1)) > 1:
                train_wrappers.add(only)
            elif not is_wrapper:
                break
            level += 1
        depths[name] = level
    return depths


def _check_classes(subfolders: dict[str, set[str]]) -> Findings:
    """`subfolders` has the folders in each class's folder, and "" if it holds images itself."""
    findings = Findings()
    like_splits = sorted(splits_among(subfolders))
    kinds = set(splits_among(subfolders).values())
    if like_splits and len(like_splits) == len(subfolders):
        findings.errors.append(
            f"The folders {format_list(like_splits)} look like splits, and there are no labels in "
            "them. Add class folders or a label table, or give --label-from with a pattern for the "
            "class in a path. If they are classes, give --label-from '([^/]+)/[^/]+$'."
        )
    elif "train" in kinds and len(kinds) > 1:
        findings.errors.append(
            f"The classes {format_list(like_splits)} look like splits. If they are, put class "
            "folders in them, or add a label table. If they are classes, give --label-from "
            "'([^/]+)/[^/]+$'."
        )
    elif len(like_splits) > 1 or any(name.lower() not in SPLIT_NAMES for name in like_splits):
        findings.warnings.append(
            f"These classes look like splits: {format_list(like_splits)}. If they are, put class "
            "folders in them, or leave them out with --exclude."
        )
    inner = sorted({name for names in subfolders.values() for name in names})
    has_several = any(len(names) > 1 for names in subfolders.values())
    if has_several and "" not in inner and splits_among(inner).keys() != set(inner):
        findings.warnings.append(
            f"The classes {format_list(subfolders)} hold only other folders, such as "
            f"{format_list(inner)}. If those are the classes, give --label-from '([^/]+)/[^/]+$'. "
            "If each holds the photos of one object, give that pattern to --group-by."
        )
    return findings


def _names_at(folders: set[_Folder], depth: int) -> set[str]:
    return {folder[depth] for folder in folders if len(folder) > depth}


def _names_with_subfolders(folders: set[_Folder], depth: int) -> set[str]:
    return {folder[depth] for folder in folders if len(folder) > depth + 1}
