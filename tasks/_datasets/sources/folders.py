"""The reader for a folder or an s3:// prefix, laid out as `[wrapper/][split/]class/.../file`."""

from collections.abc import Iterable, Sequence

from pixkiln.tasks._datasets.filters import why_not_an_image
from pixkiln.tasks._datasets.manifest import Entry, used
from pixkiln.tasks._datasets.reasons import Reason, ReasonKind
from pixkiln.tasks._datasets.sources.names import SPLIT_NAMES, label_set
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._storage.store import list_files

_Folder = tuple[str, ...]
"""The parts of a folder's relative path."""


def read_folder(location: str) -> list[Entry]:
    return label_by_folders(list_files(location))


def label_by_folders(files: Iterable[StoredFile]) -> list[Entry]:
    """An entry for each file, with the label and split that its path gives."""
    entries = [Entry(file) for file in files]
    for entry in entries:
        reason = why_not_an_image(entry.file)
        if reason:
            entry.ignore(reason)
    _label_images(used(entries))
    return entries


def _label_images(images: Sequence[Entry]) -> None:
    folders = {tuple(entry.file.name.split("/")[:-1]) for entry in images}
    depth = _wrapper_depth(folders)
    has_splits = _has_split_folders(folders, depth)
    for entry in images:
        parts = entry.file.name.split("/")[depth:-1]
        if has_splits and parts:
            split = SPLIT_NAMES.get(parts.pop(0).lower())
            if split is None:
                entry.ignore(Reason(ReasonKind.OUTSIDE_SPLIT_FOLDERS))
                continue
            entry.split = split
        if parts:
            entry.labels = label_set(entry.file.label or parts[0])
        else:
            entry.ignore(Reason(ReasonKind.OUTSIDE_CLASS_FOLDERS))


def _wrapper_depth(folders: set[_Folder]) -> int:
    """How many levels of single folders, such as `export/`, enclose the splits or classes."""
    depth = 0
    while True:
        names = _names_at(folders, depth)
        has_split_name = any(name.lower() in SPLIT_NAMES for name in names)
        if len(names) != 1 or has_split_name or not _names_with_subfolders(folders, depth):
            return depth
        depth += 1


def _has_split_folders(folders: set[_Folder], depth: int) -> bool:
    """Whether the folders at this depth are splits rather than classes.

    They are splits if a "train" folder has subfolders, or if all of them have a split's name and
    one has subfolders. Otherwise "test" or "valid" is a class, and so is a "train" folder that
    holds pictures of trains.
    """
    parents = _names_with_subfolders(folders, depth)
    if not parents:
        return False
    if any(SPLIT_NAMES.get(name.lower()) == "train" for name in parents):
        return True
    return all(name.lower() in SPLIT_NAMES for name in _names_at(folders, depth))


def _names_at(folders: set[_Folder], depth: int) -> set[str]:
    return {folder[depth] for folder in folders if len(folder) > depth}


def _names_with_subfolders(folders: set[_Folder], depth: int) -> set[str]:
    return {folder[depth] for folder in folders if len(folder) > depth + 1}
