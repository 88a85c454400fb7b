"""However a dataset says which images are held out, none of them is trained on."""

import io
import json
import re
import shlex

import pyarrow
import pytest
from pyarrow import parquet

from pixkiln.tasks.data.prepared import build_dataset
from tests.support.commands import command_json, run_command
from tests.support.data import look
from tests.support.images import colours, picture, write
from tests.support.label_formats import lines, workbook
from tests.support.predictions import rows_in

pytestmark = pytest.mark.usefixtures("home")
NUMBERS = range(24)
HELD_OUT = set(range(16, 24))


def label(number):
    return ("cat", "dog")[number % 2]


def in_folders(number):
    return f"{'test' if number in HELD_OUT else 'train'}/{number}.png"


def photos(name=lambda number: f"images/{number}.png"):
    return {name(number): picture(number) for number in NUMBERS}


@pytest.fixture
def splits(tmp_path):
    """The split of each used image, by its path, as `inspect` writes it."""

    def inspect(dataset, *flags):
        manifest = tmp_path / "manifest.csv"
        assert not command_json("inspect", dataset, *flags, "--manifest", manifest)["errors"]
        return {row["path"]: row["split"] for row in rows_in(manifest) if row["status"] == "used"}

    return inspect


def numbers_in(split, splits):
    return {int(re.findall(r"\d+", path)[-1]) for path in splits if splits[path] == split}


def as_parquet(header, *rows):
    content = io.BytesIO()
    records = [dict(zip(header, row, strict=True)) for row in rows]
    parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


def as_json(header, *rows):
    return json.dumps([dict(zip(header, row, strict=True)) for row in rows]).encode()


def as_label_studio(header, *rows):
    tasks = []
    for path, name, *others in rows:
        answer = {"result": [{"from_name": "choice", "value": {"choices": [name]}}]}
        data = {"image": path} | dict(zip(header[2:], others, strict=True))
        tasks.append({"data": data, "annotations": [answer]})
    return json.dumps(tasks).encode()


def as_cvat(_, *rows):
    images = "".join(f'<image name="{path}"><tag label="{name}"/></image>' for path, name in rows)
    return f"<annotations>{images}</annotations>".encode()


WRITERS = {
    "labels.csv": lines,
    "labels.xlsx": lambda *rows: workbook(Labels=list(rows)),
    "labels.parquet": as_parquet,
    "labels.json": as_json,
    "tasks.json": as_label_studio,
}


@pytest.mark.parametrize("name", [*WRITERS, "annotations.xml"])
def test_a_table_given_alone_keeps_its_images_split_folders(tmp_path, splits, name):
    rows = [[in_folders(n), label(n)] for n in NUMBERS]
    table = WRITERS.get(name, as_cvat)(["path", "label"], *rows)
    folder = write(tmp_path / "data", photos(in_folders) | {name: table})
    assert numbers_in("test", splits(folder / name)) == HELD_OUT
    assert splits(folder / name) == splits(folder)


@pytest.mark.parametrize("cell", ["{root}/{path}", "../photos/{path}", "{path}", "{number}"])
def test_split_folders_count_wherever_the_table_is_but_not_those_above_them(tmp_path, splits, cell):
    root = write(tmp_path / "test/photos", photos(in_folders))
    rows = [[cell.format(root=root, path=in_folders(n), number=n), label(n)] for n in NUMBERS]
    table = write(tmp_path / "test/tables", {"a.csv": lines(["path", "label"], *rows)}) / "a.csv"
    flags = () if "/" in cell else ("--image-folder", root)
    assert numbers_in("test", splits(table, *flags)) == HELD_OUT


@pytest.mark.parametrize(
    "layout", ["site{site}/{split}/{n}.png", "{label}/{split}/{n}.png", "{split}_images/{n}.png"]
)
def test_split_folders_count_at_any_depth(tmp_path, splits, layout):
    def name(n):
        return layout.format(site=n % 3, split=in_folders(n).split("/")[0], label=label(n), n=n)

    table = lines(["path", "label"], *([name(n), label(n)] for n in NUMBERS))
    folder = write(tmp_path / "data", photos(name) | {"labels.csv": table})
    assert numbers_in("test", splits(folder / "labels.csv")) == HELD_OUT
    if layout.startswith("{label}"):
        assert numbers_in("test", splits(folder, "--exclude", "labels.csv")) == HELD_OUT


def test_folders_that_are_classes_or_hold_everything_are_no_splits(tmp_path, splits):
    files = colours(("train", "test"), each=20)
    rows = [[path, path.partition("/")[0]] for path in files]
    folder = write(tmp_path / "data", files | {"a.csv": lines(["path", "label"], *rows)})
    found = splits(folder / "a.csv")
    assert {found[path] for path in files if path.startswith("test")} >= {"train", "test"}

    rows = [[path, label(n)] for n, path in enumerate(files) if path.startswith("test")]
    write(folder, {"a.csv": lines(["path", "label"], *rows)})
    assert splits(folder / "a.csv").items() < found.items()


def test_an_extra_tables_new_test_images_are_not_trained_on(tmp_path, splits):
    table = lines(["path", "label"], *([in_folders(n), label(n)] for n in NUMBERS))
    folder = write(tmp_path / "data", photos(in_folders) | {"labels.csv": table})
    write(tmp_path, {"data/test/30.png": picture(30), "more/test/31.png": picture(31)})
    write(tmp_path, {"1.csv": lines(["path", "label"], [folder / "test/30.png", "cat"])})
    write(tmp_path, {"more/2.csv": lines(["path", "label"], ["test/31.png", "cat"])})
    flags = ("--extra-dataset", tmp_path / "1.csv", "--extra-dataset", tmp_path / "more/2.csv")
    assert numbers_in("test", splits(folder / "labels.csv", *flags)) == HELD_OUT | {30, 31}


@pytest.mark.parametrize(
    ("val", "test"), [("dev", "eval"), ("valid", "evaluation"), ("val", "test_set")]
)
def test_other_names_of_split_folders_lose_no_image(tmp_path, splits, val, test):
    files = {}
    for number, name in enumerate(("train", val, test)):
        files |= colours(each=2, prefix=f"eval/{name}/", first=2 * number)
    found = splits(write(tmp_path / "data", files))
    assert [numbers_in(split, found) for split in ("train", "val", "test")] == [
        {0, 1},
        {2, 3},
        {4, 5},
    ]


def with_columns(tmp_path, headings, cells, name="labels.csv"):
    rows = [[f"images/{n}.png", label(n), *cells(n)] for n in NUMBERS]
    table = WRITERS[name](["fname", "label", *headings], *rows)
    return write(tmp_path / "data", photos() | {name: table}) / name


@pytest.mark.parametrize(
    ("heading", "trained", "held_out"),
    [
        ("is_valid", "False", "True"),
        ("isValidation", "", "x"),
        ("IS TEST", "0.0", "1.0"),
        ("is_train", "YES", "no"),
        ("is_training_image", 1, 0),
        ("holdout", "N", "Y"),
        ("test", 0, 1),
        ("Subset", "TRAIN", "Dev"),
        ("set", "training set", "testing set"),
        ("partition", "train", "eval"),
        ("phase", "train", "val"),
        ("Usage", "Training", "PrivateTest"),
        ("group", "train", "test"),
        ("anything", "train", "test"),
    ],
)
def test_a_column_that_plainly_holds_the_split_is_used(
    tmp_path, splits, heading, trained, held_out
):
    """fastai/fastai 3538."""
    table = with_columns(tmp_path, [heading], lambda n: [held_out if n in HELD_OUT else trained])
    assert numbers_in("test", splits(table)) == HELD_OUT


@pytest.mark.parametrize("name", WRITERS)
def test_columns_for_several_splits_are_combined_in_every_format(tmp_path, splits, name):
    table = with_columns(tmp_path, ["is_val", "is_test"], lambda n: [n < 4, n in HELD_OUT], name)
    found = splits(table.parent)
    assert (numbers_in("val", found), numbers_in("test", found)) == ({0, 1, 2, 3}, HELD_OUT)


def test_a_row_that_is_not_for_validation_may_still_be_in_the_test_folder(tmp_path, splits):
    rows = [[in_folders(n), label(n), n < 4] for n in NUMBERS]
    table = lines(["path", "label", "is_valid"], *rows)
    found = splits(write(tmp_path / "data", photos(in_folders) | {"a.csv": table}) / "a.csv")
    assert (numbers_in("val", found), numbers_in("test", found)) == ({0, 1, 2, 3}, HELD_OUT)


@pytest.mark.parametrize(
    ("heading", "cell", "answered"),
    [
        ("fold", lambda n: 2 - n // 8, HELD_OUT),
        ("kfold", lambda n: 2.0 - n // 8, HELD_OUT),
        ("valid", lambda n: n in HELD_OUT, HELD_OUT),
        ("is_valid", lambda n: n >= 8, set(range(8, 24))),
        ("split", lambda n: int(n in HELD_OUT), HELD_OUT),
        ("subset", lambda n: "test" if n in HELD_OUT else "web", HELD_OUT),
    ],
)
def test_a_doubtful_column_stops_the_run_and_both_answers_work(
    tmp_path, splits, heading, cell, answered
):
    by_hash = splits(with_columns(tmp_path, [], lambda _: []))
    table = with_columns(tmp_path, [heading], lambda n: [cell(n)])
    for dataset in (table, table.parent):
        question = run_command("inspect", dataset, status=2).stderr
        assert f'Does "{heading}" in' in question
        yes, no = map(shlex.split, re.findall(r"--split-column \S+(?=\.)", question))
        assert numbers_in("test", splits(dataset, *yes)) == answered
        assert splits(dataset, *no) == by_hash


def test_an_answer_can_name_validation_rows_and_must_fit_the_table(tmp_path, splits):
    table = with_columns(tmp_path, ["partition"], lambda n: [n // 8])
    extra = write(tmp_path, {"a.csv": lines(["path", "label"], ["images/0.png", "dog"])}) / "a.csv"
    found = splits(table, "--split-column", "partition=2,val:1", "--extra-dataset", extra)
    assert (numbers_in("val", found), numbers_in("test", found)) == (set(range(8, 16)), HELD_OUT)
    for answer, error in (("partition=3", 'has no "3"'), ("part=1", "no table that was read has")):
        assert error in run_command("inspect", table, "--split-column", answer, status=2).stderr


def test_columns_about_other_things_raise_no_question(tmp_path, splits):
    by_hash = splits(with_columns(tmp_path, [], lambda _: []))
    headings = ["phase", "set", "test", "valid", "stage", "test_id"]
    table = with_columns(tmp_path, headings, lambda n: [n % 3, "ab"[n % 2], "pcr", 1, n % 2, n])
    assert splits(table) == by_hash


@pytest.mark.parametrize(
    ("heading", "answer", "classes"),
    [
        ("is_valid", None, ["bus", "car"]),
        ("valid", "none", ["bus", "car"]),
        ("fold", "fold=1", ["bus", "car"]),
        ("train", "train", ["bus", "car"]),
        ("train", "none", ["bus", "car", "train"]),
    ],
)
def test_a_split_column_is_never_a_class(tmp_path, heading, answer, classes):
    rows = [[f"images/{n}.png", n % 2, int(n % 3 == 0), int(n in HELD_OUT)] for n in NUMBERS]
    folder = write(
        tmp_path / "data", photos() | {"a.csv": lines(["path", "bus", "car", heading], *rows)}
    )
    if answer:
        assert "hold the split?" in run_command("inspect", folder, status=2).stderr
    flags = ("--split-column", answer) if answer else ()
    assert command_json("inspect", folder, *flags)["classes"] == classes


@pytest.mark.parametrize("as_lists", [False, True])
def test_a_table_beside_class_folders_gives_their_splits(tmp_path, splits, as_lists):
    files = photos(lambda n: f"{label(n)}/{n}.png")
    names = list(files)
    tables = {
        "splits.csv": lines(["path", "is_test"], *([names[n], n in HELD_OUT] for n in NUMBERS))
    }
    if as_lists:
        tables = {
            "train.txt": "\n".join(names[:16]).encode(),
            "test.txt": "\n".join(names[16:]).encode(),
        }
    assert numbers_in("test", splits(write(tmp_path / "data", files | tables))) == HELD_OUT


def test_folders_that_a_table_contradicts_are_not_trained_on_as_classes(tmp_path):
    files = photos(lambda n: f"batch{n // 12}/{n}.png")
    table = lines(["path", "label"], *([path, label(n)] for n, path in enumerate(files)))
    folder = write(tmp_path / "data", files | {"labels.csv": table})
    assert "different labels" in command_json("inspect", folder)["errors"][0]
    for flags, classes in (
        (("--label-column", "label"), ["cat", "dog"]),
        (("--exclude", "labels.csv"), ["batch0", "batch1"]),
    ):
        summary = command_json("inspect", folder, *flags)
        assert (summary["classes"], summary["errors"]) == (classes, [])


def test_splits_among_the_classes_stop_training_until_they_are_confirmed(tmp_path, splits):
    folder = write(tmp_path / "data", colours(("train", "test", "extra"), each=10))
    assert "test, train look like splits" in command_json("inspect", folder)["errors"][0]
    assert len(splits(folder, "--label-from", "([^/]+)/[^/]+$")) == 30


def test_a_broken_link_to_a_class_folder_stops_training(tmp_path, splits):
    folder = write(tmp_path / "data", colours(each=10))
    (folder / "green").symlink_to(tmp_path / "no-such-disk")
    assert "may be missing: green." in command_json("inspect", folder)["errors"][0]
    assert len(splits(folder, "--exclude", "green")) == 20


def test_a_workbooks_further_sheets_add_their_images_but_a_draft_does_not(tmp_path, splits):
    rows = [[f"images/{n}.png", label(n)] for n in NUMBERS]
    header = ["path", "label"]
    book = workbook(
        May=[header, *rows[:12]], June=[header, *rows[12:]], Old=[header, [rows[0][0], "dog"]]
    )
    assert len(splits(write(tmp_path / "data", photos() | {"labels.xlsx": book}))) == 24


def variants(number):
    return {f"{label(n)}/p{n}_jpg.rf.{number}.png": picture(100 * number + n) for n in range(40)}


def assert_photos_stay(before, after):
    by_photo = {path.partition(".rf.")[0]: split for path, split in before.items()}
    assert set(by_photo.values()) == {"train", "val", "test"}
    assert after == {path: by_photo[path.partition(".rf.")[0]] for path in after}


def test_a_photo_stays_in_its_split_as_roboflow_variants_come_and_go(tmp_path, splits):
    folder = write(tmp_path / "data", variants(5))
    first = splits(folder)
    renamed = {name.replace(".rf.", "-"): content for name, content in variants(5).items()}
    by_content = splits(write(tmp_path / "plain", renamed))
    assert first == {name.replace("-", ".rf."): split for name, split in by_content.items()}
    for number, count in ((1, 80), (7, 120)):
        after = splits(write(folder, variants(number)))
        assert len(after) == count
        assert_photos_stay(first, after)
    assert_photos_stay(first, splits(folder, "--include", "*.rf.7.png"))


def test_a_lone_variant_keeps_the_split_that_an_earlier_release_stored(tmp_path, home, splits):
    folder = write(tmp_path / "data", variants(5))
    first = splits(folder)
    build_dataset(look(folder))
    (home / "roboflow-splits-v1").unlink()  # Those releases left only the dataset's manifest.
    assert_photos_stay(first, splits(write(folder, variants(1))))
