import pytest

from pixkiln.tasks._datasets import checks
from pixkiln.tasks._datasets.manifest import used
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
