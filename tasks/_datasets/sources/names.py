"""How all readers normalize the names of classes, and recognise the names of splits."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from os.path import commonprefix

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
"""The split that each lower-case name stands for."""
ALL_SPLIT_NAMES = SPLIT_NAMES | {
    "dev": "val",
    "eval": "test",
    "evaluation": "test",
    "holdout": "test",
    "heldout": "test",
}
"""The further names have other uses too, so a folder or a file needs a "train" beside it."""
_CELL_NAMES = ALL_SPLIT_NAMES | {"validate": "val", "publictest": "val", "privatetest": "test"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FILLER = re.compile(
    r"(sets?|data|split|images?|imgs?|photos|files|labels?|annotations?|meta|classes|partial|of)*"
)


def class_name(text: str) -> str:
    """Valid Unicode in NFC form, so that accents compare equal whichever system wrote them."""
    valid = text.encode(errors="backslashreplace").decode()
    return sys.intern(unicodedata.normalize("NFC", valid))  # All entries share one string.


@lru_cache(maxsize=2**16)
def label_set(*names: str) -> tuple[str, ...]:
    """The value of `Entry.labels` for these names. Empty names are dropped."""
    return tuple(sorted({class_name(name) for name in names if name}))


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that stands for one.

    "training_set" and "test1" always do. "seg_train" does only beside "seg_test", so that a class
    such as "train_station" is not taken for a split.
    """
    splits_by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    usual = set()
    for name in names:
        words = [word.lower().removesuffix("set") for word in _WORD.findall(name)]
        split_words = [word for word in words if word in SPLIT_NAMES]
        if split_words:
            usual.add(name)
        else:
            split_words = [word for word in words if word in ALL_SPLIT_NAMES]
        if len(split_words) == 1:
            words.remove(split_words[0])
            splits_by_rest["".join(words)][name] = ALL_SPLIT_NAMES[split_words[0]]
    found = {}
    for rest, splits in splits_by_rest.items():
        is_a_pair = "train" in splits.values() and len(set(splits.values())) > 1
        if is_a_pair or _FILLER.fullmatch(rest):
            found.update(splits)
    has_train = "train" in found.values()
    return {name: split for name, split in found.items() if has_train or name in usual}


@lru_cache(maxsize=1024)
def split_named(text: str) -> str:
    """The split that a table's cell or a tool's subset names. Empty if it names none."""
    letters = re.sub(r"[\W_]", "", text.lower())
    return _CELL_NAMES.get(letters.removesuffix("set")) or splits_among([text]).get(text, "")


def splits_of_paths(paths: Collection[str]) -> dict[str, str]:
    """The split of each path that has one, judged by the first name in which the paths differ."""
    parts = {path: path.split("/") for path in paths}
    for depth in range(min(map(len, parts.values()), default=0)):
        names = {path_parts[depth] for path_parts in parts.values()}
        if len(names) > 1:
            splits = splits_among(names)
            return {
                path: splits[parts[path][depth]] for path in paths if parts[path][depth] in splits
            }
    return {}


def splits_in_paths(folders: Collection[str], classes: Collection[str] = ()) -> dict[str, str]:
    """The split of each folder that lies in a split's folder, at any depth. It takes two splits.

    What all the paths start with does not count, and neither does the name of one of the `classes`.
    """
    parts = {folder: folder.split("/") for folder in folders}
    shared = len(commonprefix(list(parts.values())))  # noqa: RUF071  These are lists of names.
    names = {name for folder_parts in parts.values() for name in folder_parts[shared:]}
    splits = splits_among(names - set(classes))
    found = {}
    for folder, folder_parts in parts.items():
        outermost = next((name for name in folder_parts[shared:] if name in splits), None)
        if outermost:
            found[folder] = splits[outermost]
    return found if len(set(found.values())) > 1 else {}


def split_in(path: str) -> str:
    """The split that the innermost such name in a path stands for. Empty if there is none."""
    for name in reversed(path.split("/")):
        splits = splits_among([name])
        if splits:
            return splits[name]
    return ""
