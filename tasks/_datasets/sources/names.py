"""How all readers normalize the names of classes and splits."""

import sys
import unicodedata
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


def class_name(text: str) -> str:
    """Valid Unicode in NFC form, so that accents compare equal whichever system wrote them."""
    valid = text.encode(errors="backslashreplace").decode()
    return sys.intern(unicodedata.normalize("NFC", valid))  # All entries share one string.


@lru_cache(maxsize=2**16)
def label_set(*names: str) -> tuple[str, ...]:
    """The value of `Entry.labels` for these names. Empty names are dropped."""
    return tuple(sorted({class_name(name) for name in names if name}))
