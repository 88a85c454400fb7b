import hashlib
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pixkiln.tasks._datasets.manifest import Entry, used
from pixkiln.tasks._datasets.splits import assign_splits, settle_copies
from pixkiln.tasks._storage.base import StoredFile
from tests.support.data import look
from tests.support.images import picture, write


def entry(content, label="a", split="", group="", name="x"):
    digest = hashlib.sha256(str(content).encode()).digest()[:16]
    return Entry(StoredFile(name, name, 1, "1"), label, split, group, digest=digest)


def split(entries):
    assign_splits(entries)
    settle_copies(entries)
    return entries


IMAGES = st.lists(st.tuples(st.integers(0, 60), st.sampled_from(["", "", *"pqrstuv"])), max_size=60)


@given(IMAGES, IMAGES, st.randoms())
def test_d11_no_image_changes_side_and_nothing_is_on_two(old, new, dice):
    before = split([entry(content, group=group) for content, group in old])
    later = [entry(c, "renamed", group=g, name=str(dice.random())) for c, g in old + new]
    later = split(dice.sample(later, len(later)))
    sides = {(e.digest, e.group): e.split for e in later}
    assert all(sides[e.digest, e.group] == e.split for e in before)
    for key in ("digest", "group"):
        pairs = {(getattr(e, key), e.split) for e in used(later) if getattr(e, key)}
        assert len(pairs) == len(dict(pairs))


def test_the_rule_itself_never_changes():
    """Registered models were tested on these sides."""
    by_content = split([entry(n) for n in range(10_000)])
    by_group = split([entry(n, group=f"g{n}") for n in range(10_000)])
    for entries, held_out in (
        (by_content, {4: "val", 8: "test", 9: "test", 10: "val", 13: "val", 17: "val"}),
        (by_group, {12: "val", 18: "test"}),
    ):
        assert {n: e.split for n, e in enumerate(entries[:20]) if e.split != "train"} == held_out
        shares = Counter(e.split for e in entries)
        assert [round(shares[s] / 1000) for s in ("train", "val", "test")] == [7, 1, 2]


def test_a_users_val_is_the_test_split_unless_there_is_one():
    def sides(*given):
        entries = split([entry((s, n), split=s) for s in given for n in range(100)])
        return [{e.split for e in entries[i * 100 : i * 100 + 100]} for i in range(len(given))]

    assert sides("train", "val") == sides("train", "test") == [{"train", "val"}, {"test"}]
    assert sides("train", "val", "test") == [{"train"}, {"val"}, {"test"}]
    assert sides("train") == [{"train", "val", "test"}]


def test_a_test_image_is_left_out_of_training_and_counts_once():
    entries = split(
        [entry(1, split=s, name=f"{s}{i}") for i, s in enumerate(("train", "test", "test"))]
    )
    assert [e.status for e in entries] == ["skipped", "used", "ignored"]
    assert "is in test, as test1" in entries[0].reason


def test_group_by_keeps_an_objects_photos_together(tmp_path, home):
    files = {
        f"{'ab'[n % 2]}/part{n}_{k}.png": picture(n * 9 + k) for n in range(30) for k in range(4)
    }
    found = look(write(tmp_path / "data", files), group_by=r"(part\d+)_")
    assert len({(e.group, e.split) for e in used(found.entries)}) == 30
    assert len(used(found.entries)) == 120 and len({e.split for e in found.entries}) == 3
