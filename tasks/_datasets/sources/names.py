"""How all readers normalize the names of classes, and recognise the names of splits."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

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
    for name in names:
        words = [word.lower().removesuffix("set") for word in _WORD.findall(name)]
        split_words = [word for word in words if word in SPLIT_NAMES]
        if len(split_words) == 1:
            words.remove(split_words[0])
            splits_by_rest["".join(words)][name] = SPLIT_NAMES[split_words[0]]
    found = {}
    for rest, splits in splits_by_rest.items():
        is_a_pair = "train" in splits.values() and len(set(splits.values())) > 1
        if is_a_pair or _FILLER.fullmatch(rest):
            found.update(splits)
    return found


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


def split_in(path: str) -> str:
    """The split that the innermost such name in a path stands for. Empty if there is none."""
    for name in reversed(path.split("/")):
        splits = splits_among([name])
        if splits:
            return splits[name]
    return ""
