"""Splits that never move, and the rules that keep held-out images out of training."""

import hashlib
from collections.abc import Sequence
from itertools import groupby

from pixkiln.tasks._datasets.manifest import SPLITS, Entry, used

# Stored models were tested on these bands, so they can never change.
_TEST_BELOW, _VAL_BELOW = 0.2, 0.3
HELD_OUT_ELSEWHERE = "held out:"


def position(entry: Entry) -> float:
    """From 0 to 1, by the image's group or else by its content."""
    key = hashlib.sha256(ascii(entry.group).encode()).digest() if entry.group else entry.digest
    return int.from_bytes(key[:8]) / 2**64


def assign_splits(entries: Sequence[Entry]) -> None:
    """Keep the user's splits, and fill in those that they did not give."""
    given = {entry.split for entry in used(entries)}
    if "val" in given and "test" not in given:
        for entry in entries:
            entry.split = "test" if entry.split == "val" else entry.split
        given = given - {"val"} | {"test"}
    for entry in used(entries):
        if entry.split in ("", "train"):
            at = position(entry)
            if at < _TEST_BELOW and "test" not in given:
                entry.split = "test"
            elif _TEST_BELOW <= at < _VAL_BELOW and "val" not in given:
                entry.split = "val"
            else:
                entry.split = "train"


def settle_copies(entries: Sequence[Entry]) -> None:
    """An image or a group is used in one split only: the most held out of those that it is in."""

    def held_out_first(entry: Entry) -> int:
        return -SPLITS.index(entry.split)

    def leave_out(entry: Entry, kept: Entry, what: str) -> None:
        entry.skip(f"{HELD_OUT_ELSEWHERE} {what} is in {kept.split}, as {kept.file.name}")

    first_of_group: dict[str, Entry] = {}
    for entry in sorted((e for e in used(entries) if e.group), key=held_out_first):
        kept = first_of_group.setdefault(entry.group, entry)
        if kept.split != entry.split:
            leave_out(entry, kept, "its group")
    by_content = sorted(used(entries), key=lambda entry: entry.digest)
    for _, same in groupby(by_content, key=lambda entry: entry.digest):
        kept, *others = copies = sorted(same, key=held_out_first)
        if any(other.label != kept.label for other in others):
            labels = " and ".join(sorted({f'"{copy.label}"' for copy in copies}))
            for copy in copies:
                copy.skip(f"one image under the labels {labels}")
            continue
        for other in others:
            if other.split != kept.split:
                leave_out(other, kept, "the same image")
            elif other.split != "train":  # Scores count each image once.
                other.ignore(f"duplicate of {kept.file.name}")
