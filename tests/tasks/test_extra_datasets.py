import hashlib

import pytest

from pixkiln.tasks.data import checks
from pixkiln.tasks.data.manifest import used
from tests.support.commands import command_json
from tests.support.data import by_name, labels, look
from tests.support.images import colours, picture, write
from tests.support.label_formats import lines, zipped

pytestmark = pytest.mark.usefixtures("home")


def splits(scan):
    return {entry.digest: entry.split for entry in used(scan.entries)}


def table(folder, name, *rows):
    return str(write(folder, {name: lines(["path", "label"], *rows)}) / name)


def test_later_corrections_win_and_may_name_the_members_of_an_archive(tmp_path):
    archive = write(tmp_path, {"data.zip": zipped(colours(each=10))}) / "data.zip"
    first = table(tmp_path / "fixes", "1.csv", ["red/0.png", "blue"], ["red/1.png", "blue"])
    second = table(tmp_path / "fixes", "2.csv", ["red/1.png", "pink"])
    before = look(archive)
    after = look(archive, extra_dataset=[first, second])
    assert labels(after) == labels(before) | {"red/0.png": "blue", "red/1.png": "pink"}
    assert splits(after) == splits(before)
    assert "Extra dataset (CSV): 0 new image(s), 2 relabelled." in checks.describe(after)


@pytest.mark.parametrize("split", ["", "train/", "val/", "test/"])
def test_an_extra_dataset_moves_no_image_whatever_splits_it_has(tmp_path, split):
    folder = write(tmp_path / "data", colours())
    extra = write(tmp_path / "extra", colours(("red", "green"), first=20, prefix=split))
    before = splits(look(folder))
    after = splits(look(folder, extra_dataset=str(extra)))
    assert before.items() < after.items()
    assert len(after) == 60 + 20 + 30


def test_a_new_image_joins_its_group_and_a_new_label_keeps_the_images_folder(tmp_path):
    names = ["train/a/p1_0.png", "train/b/p2_0.png", "test/a/p3_0.png", "test/loose.png"]
    folder = write(tmp_path / "data", {name: picture(n) for n, name in enumerate(names)})
    write(tmp_path, {"p3_1.png": picture(9)})
    extra = table(tmp_path, "new.csv", ["p3_1.png", "a"], [folder / "test/loose.png", "b"])
    scan = look(folder, extra_dataset=extra, group_by=r"(p\d)_")
    entries = by_name(scan)
    assert entries["p3_1.png"].split == entries[str(folder / "test/loose.png")].split == "test"
    assert entries["test/loose.png"].reason == "labelled in an extra dataset"
    assert checks.file_warnings(scan) == []


def test_a_correction_replaces_all_labels_and_needs_none_of_the_main_tables_flags(tmp_path):
    rows = [["key", "rust", "scab", "size"], [0, 1, 1, "big"], [1, 1, 0, "big"]]
    files = {"labels.csv": lines(*rows), "img/0.png": picture(0), "img/1.png": picture(1)}
    folder = write(tmp_path / "data", files)
    extra = table(tmp_path / "fixes", "1.csv", [0, "scab"], [1, ""])
    scan = look(folder, extra_dataset=extra, path_column="key", label_column=["rust", "scab"])
    assert labels(scan) == {"img/0.png": '["scab"]', "img/1.png": "[]"}


def test_a_bare_id_that_may_name_an_old_or_a_new_image_relabels_neither(tmp_path):
    write(tmp_path / "data", {"a/1.png": picture(1), "b/2.png": picture(2)})
    write(tmp_path / "new", {"1.png": picture(3, side=20)})
    scan = look(tmp_path / "data", extra_dataset=table(tmp_path, "fix.csv", [2, "c"]))
    assert labels(scan) == {"a/1.png": "a", "b/2.png": "c"}
    with pytest.raises(ValueError, match=r"matches several files: a/1\.png, 1\.png"):
        look(tmp_path / "data", extra_dataset=table(tmp_path / "new", "labels.csv", [1, "c"]))
    scan = look(tmp_path / "data", extra_dataset=str(tmp_path / "new"))
    assert labels(scan) == {"a/1.png": "a", "b/2.png": "b", "1.png": "c"}


def test_the_command_takes_relative_paths_and_a_table_without_corrections(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, colours(each=2, prefix="photos/")))
    table(tmp_path / "tables", "all.csv", ["red/0.png", "a"], ["blue/0.png", "b"])
    table(tmp_path, "none.csv")
    flags = ("--image-folder", "photos", "--extra-dataset", "none.csv")
    assert command_json("inspect", "tables/all.csv", *flags)["used"] == 2


def test_roboflows_variants_of_a_test_photo_do_not_enter_training_through_an_extra(tmp_path):
    names = ["train/a/p_jpg.rf.1.png", "train/b/q_jpg.rf.2.png", "test/a/r_jpg.rf.3.png"]
    folder = write(tmp_path / "data", {name: picture(n) for n, name in enumerate(names)})
    variants = {f"train/a/r_jpg.rf.{n}.png": picture(n) for n in (4, 5)}
    entries = by_name(look(folder, extra_dataset=str(write(tmp_path / "more", variants))))
    assert [entries[name].split for name in variants] == ["test", "test"]


def test_new_images_follow_an_old_one_with_which_only_the_extra_table_groups_them(tmp_path):
    folder = write(tmp_path / "data", colours(each=10))
    before = by_name(look(folder))
    write(tmp_path, {f"new/{number}.png": picture(100 + number) for number in range(10)})
    rows = [["path", "label", "group"]]
    for number in range(10):
        rows += [[path, "red", number] for path in (f"red/{number}.png", f"new/{number}.png")]
    extra = write(tmp_path, {"groups.csv": lines(*rows)}) / "groups.csv"
    after = {e.file.name: e for e in used(look(folder, extra_dataset=str(extra)).entries)}
    for number in range(10):
        old, new = after[f"red/{number}.png"], after[f"new/{number}.png"]
        assert old.split == new.split == before[old.file.name].split
        assert old.group == new.group != ""


def test_an_extra_table_is_read_from_the_named_column(tmp_path):
    header = ["path", "category", "species"]
    rows = lines(header, ["0.png", "animal", "cat"], ["1.png", "animal", "dog"])
    folder = write(tmp_path / "data", {"all.csv": rows, "0.png": picture(0), "1.png": picture(1)})
    extra = write(tmp_path, {"fix.csv": lines(header, ["0.png", "animal", "dog"])}) / "fix.csv"
    scan = look(folder, label_column=["species"], extra_dataset=str(extra))
    assert labels(scan) == {"0.png": "dog", "1.png": "dog"}


@pytest.mark.parametrize(
    "correction",
    [
        "path,label\n0.png,rust scab",
        "path,label\n0.png,rust;scab",
        'path,label,model_version,labels\n0.png,rust,1,"[""rust"", ""scab""]"',
    ],
)
def test_a_correction_may_give_several_known_labels_under_any_heading(tmp_path, correction):
    rows = lines(["path", "labels"], ["0.png", "rust"], ["1.png", "rust|scab"])
    folder = write(tmp_path / "data", {"all.csv": rows, "0.png": picture(0), "1.png": picture(1)})
    extra = write(tmp_path, {"fix.csv": correction.encode()}) / "fix.csv"
    assert labels(look(folder, extra_dataset=str(extra)))["0.png"] == '["rust", "scab"]'


def test_a_path_that_two_datasets_have_names_the_first_ones_image(tmp_path):
    folder = write(tmp_path / "data", colours(each=2))
    more = write(tmp_path / "more", {"red/0.png": picture(50), "blue/9.png": picture(51)})
    fix = table(tmp_path / "fixes", "1.csv", ["red/0.png", "blu"])
    scan = look(folder, extra_dataset=[str(more), fix])
    by_location = {entry.file.location: entry.label for entry in used(scan.entries)}
    assert by_location[str(folder / "red/0.png")] == "blu"
    assert by_location[str(more / "red/0.png")] == "red"
    assert "new classes: blu." in checks.file_warnings(scan)[0]


def test_class_folders_can_be_added_to_labels_from_file_names(tmp_path):
    folder = write(tmp_path / "data", {"cat.1.png": picture(1), "dog.1.png": picture(2)})
    more = write(tmp_path / "more", {"cat/a.png": picture(3), "dog/b.png": picture(4)})
    scan = look(folder, label_from=r"([a-z]+)\.\d+\.png", extra_dataset=str(more))
    assert labels(scan)["dog/b.png"] == "dog"


def test_new_images_that_a_model_doubted_are_only_trained_on(tmp_path):
    data = write(tmp_path / "data", colours(each=10))
    before = splits(look(data))
    inbox = write(tmp_path / "inbox", {f"{n}.png": picture(100 + n) for n in range(20)})
    rows = [
        [path, "red", "blue", 0.5, hashlib.sha256(path.read_bytes()).hexdigest()]
        for path in (*sorted(inbox.iterdir()), *sorted(data.glob("red/*")))
    ]

    def new_splits(columns):
        header = ["path", "label", "guess", "confidence", "sha256"]
        name = f"to-label-{columns}.csv"
        write(tmp_path, {name: lines(*(row[:columns] for row in (header, *rows)))})
        after = splits(look(data, extra_dataset=str(tmp_path / name)))
        assert before.items() <= after.items() and len(after) == len(before) + 20
        return {split for digest, split in after.items() if digest not in before}

    assert new_splits(5) == {"train"}
    assert "test" in new_splits(4)  # As release 0.2 wrote it, and split it.
