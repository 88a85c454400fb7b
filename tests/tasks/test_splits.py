import hashlib
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixkiln.tasks.data.manifest import Entry, used
from pixkiln.tasks.data.splits import assign_splits, remove_leaks_and_duplicates
from pixkiln.tasks.storage.base import StoredFile
from tests.support.data import look
from tests.support.images import picture, write


def make_entry(content, label="a", split="", group="", name="x"):
    digest = hashlib.sha256(str(content).encode()).digest()[:16]
    return Entry(StoredFile(name, name, 1, "1"), (label,), split, group, digest=digest)


def with_splits(entries):
    assign_splits(entries)
    remove_leaks_and_duplicates(entries)
    return entries


CONTENTS = st.integers(0, 60)
GROUPS = st.sampled_from(["", "", *"pqrstuv"])
IMAGES = st.lists(st.tuples(CONTENTS, GROUPS), max_size=60)


@given(IMAGES, IMAGES, st.randoms())
def test_no_image_changes_split_and_no_image_or_group_is_in_two(old, new, rng):
    """tqwei05/PlantSeg issue 11."""
    before = with_splits([make_entry(content, group=group) for content, group in old])
    after = [
        make_entry(content, "renamed", group=group, name=str(rng.random()))
        for content, group in old + new
    ]
    rng.shuffle(after)
    with_splits(after)

    new_splits = {(entry.digest, entry.group): entry.split for entry in after}
    for entry in before:
        assert new_splits[entry.digest, entry.group] == entry.split
    split_of = {}
    for entry in used(after):
        assert split_of.setdefault(entry.digest, entry.split) == entry.split
        if entry.group:
            assert split_of.setdefault(entry.group, entry.split) == entry.split


def test_the_hash_that_assigns_splits_never_changes():
    """Registered models were tested on these splits."""
    by_content = with_splits([make_entry(n) for n in range(10_000)])
    by_group = with_splits([make_entry(n, group=f"g{n}") for n in range(10_000)])
    for entries, expected in (
        (by_content, {4: "val", 8: "test", 9: "test", 10: "val", 13: "val", 17: "val"}),
        (by_group, {12: "val", 18: "test"}),
    ):
        splits = [entry.split for entry in entries]
        held_out = {n: split for n, split in enumerate(splits[:20]) if split != "train"}
        assert held_out == expected
        counts = Counter(splits)
        assert [round(counts[split] / 1000) for split in ("train", "val", "test")] == [7, 1, 2]


@pytest.mark.parametrize(
    "expected",
    [
        {"train": {"train", "val"}, "val": {"test"}},
        {"train": {"train", "val"}, "test": {"test"}},
        {"train": {"train"}, "val": {"val"}, "test": {"test"}},
        {"train": {"train", "val", "test"}},
    ],
    ids="+".join,
)
def test_a_users_val_is_the_test_split_unless_there_is_one(expected):
    """`expected` maps each of the user's splits to the splits that its images end up in."""
    entries = []
    for split in expected:
        entries += [make_entry((split, n), split=split, name=split) for n in range(100)]
    outcome = defaultdict(set)
    for entry in with_splits(entries):
        outcome[entry.file.name].add(entry.split)
    assert outcome == expected


def test_a_test_image_is_left_out_of_training_and_counts_once():
    in_train = make_entry(1, split="train", name="train0")
    in_test = make_entry(1, split="test", name="test1")
    duplicate = make_entry(1, split="test", name="test2")
    entries = with_splits([in_train, in_test, duplicate])
    assert [entry.status for entry in entries] == ["skipped", "used", "ignored"]
    assert in_train.reason == "held out: the same image is in test, as test1"


def test_group_by_keeps_an_objects_photos_together(tmp_path, home):
    files = {}
    for part in range(30):
        label = "ab"[part % 2]
        for photo in range(4):
            files[f"{label}/part{part}_{photo}.png"] = picture(part * 9 + photo)
    images = used(look(write(tmp_path / "data", files), group_by=r"(part\d+)_").entries)
    assert len(images) == 120
    assert len({(entry.group, entry.split) for entry in images}) == 30
    assert {entry.split for entry in images} == {"train", "val", "test"}
