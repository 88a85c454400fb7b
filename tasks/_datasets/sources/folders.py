"""Labels and splits from folder names."""

import sys
import unicodedata
from collections.abc import Sequence

from pixkiln.tasks._datasets.manifest import Entry

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def class_name(text: str) -> str:
    """One spelling of accents, whichever system wrote the name."""
    readable = text.encode(errors="backslashreplace").decode()
    return sys.intern(unicodedata.normalize("NFC", readable))


def label_by_folders(entries: Sequence[Entry]) -> None:
    """Read `[wrapper/][split/]class/.../file` from the names of these images."""
    folders = {tuple(entry.file.name.split("/")[:-1]) for entry in entries}
    depth = 0
    while True:
        tops = {folder[depth] for folder in folders if len(folder) > depth}
        splits = {top: SPLIT_NAMES[top.lower()] for top in tops if top.lower() in SPLIT_NAMES}
        deeper = any(len(folder) > depth + 1 for folder in folders)
        if len(tops) != 1 or splits or not deeper:
            break
        depth += 1
    # Among other folders, and with no train beside it, "test" or "valid" is a class; so is a
    # "train" that holds pictures of trains.
    nested = {splits.get(folder[depth]) for folder in folders if len(folder) > depth + 1}
    has_splits = "train" in nested or (len(splits) == len(tops) and deeper)
    for entry in entries:
        parts = entry.file.name.split("/")[depth:-1]
        if has_splits and parts:
            if parts[0] not in splits:
                entry.ignore("outside train, val and test")
                continue
            entry.split = splits[parts.pop(0)]
        if parts:
            entry.label = class_name(entry.file.label or parts[0])
        else:
            entry.ignore("not in a class folder")
