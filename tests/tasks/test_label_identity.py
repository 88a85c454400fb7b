"""A label belongs to the bytes that were labelled, whatever happens to their file."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from urllib.parse import unquote

import pytest

from pixkiln.tasks.registry.references import resolve_model
from tests.support.calibrated import CLASSES, finished_job, swatch, swatch_dataset
from tests.support.commands import command_json
from tests.support.images import write
from tests.support.label_formats import lines, workbook, zipped
from tests.support.predictions import predict, rows_in

pytestmark = pytest.mark.usefixtures("home")
NAMES = [f"IMG_000{number}.png" for number in range(4)]
MONDAY = {name: swatch(100 + number, "red") for number, name in enumerate(NAMES)}
TUESDAY = {name: swatch(200 + number, "blue") for number, name in enumerate(NAMES)}
LABELLED = dict.fromkeys(MONDAY.values(), "red")


@pytest.fixture
def night(tmp_path):
    """Fills the inbox, and predicts it. Returns the table of images to label."""
    model = resolve_model(
        str(finished_job(tmp_path, swatch_dataset(tmp_path / "data", each=4)) / "model")
    )

    def run(files, source="inbox", output="out/rows.csv"):
        write(tmp_path / "inbox", files)
        return Path(predict(model, tmp_path / source, tmp_path / output).to_label)

    return run


@pytest.fixture
def added(tmp_path):
    """The labels that a table adds, by the image's bytes, and the reason for each skipped row."""

    def inspect(table):
        manifest = tmp_path / "manifest.csv"
        command_json("inspect", tmp_path / "data", "--extra-dataset", table, "--manifest", manifest)
        rows = [row for row in rows_in(manifest) if not row["path"].startswith(CLASSES)]
        used = [row for row in rows if row["status"] == "used"]
        labels = {(table.parent / row["path"]).read_bytes(): row["label"] for row in used}
        return labels, [row["reason"] for row in rows if row["status"] == "skipped"]

    return inspect


def filled_in(table, without=()):
    rows = [row | {"label": "red"} for row in rows_in(table)]
    header = [name for name in rows[0] if name not in without]
    return [header, *([row[name] for name in header] for row in rows)]


def test_labels_stay_on_their_photos_after_the_inbox_is_refilled(tmp_path, night, added):
    table = night(MONDAY)
    hashes = {Path(row["path"]).name: row["sha256"] for row in rows_in(table)}
    assert hashes == {name: hashlib.sha256(content).hexdigest() for name, content in MONDAY.items()}
    table.write_bytes(lines(*filled_in(table)))
    assert night(TUESDAY) != table
    assert added(table) == (LABELLED, [])

    saved_again = write(tmp_path / "desk", {"mine.xlsx": workbook(Sheet1=filled_in(table))})
    assert added(saved_again / "mine.xlsx") == (LABELLED, [])


def test_without_the_copies_an_image_is_found_by_content_or_its_row_is_skipped(
    tmp_path, night, added
):
    table = night(MONDAY)
    table.write_bytes(lines(*filled_in(table)))
    shutil.rmtree(table.with_suffix(""))
    inbox = tmp_path / "inbox"
    (inbox / "done").mkdir()
    (inbox / NAMES[0]).rename(inbox / "done/renamed.png")
    (inbox / NAMES[1]).rename(table.parent / "kept.png")
    (inbox / NAMES[2]).unlink()
    write(inbox, {name: TUESDAY[name] for name in (NAMES[0], NAMES[3])})
    labels, reasons = added(table)
    assert labels == {MONDAY[name]: "red" for name in NAMES[:2]}
    assert sorted(reason.partition(",")[0] for reason in reasons) == [
        "gone",
        "not the image that was labelled",
    ]


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_label_studio_shows_and_labels_the_photos_that_were_chosen(tmp_path, night, added, kind):
    tasks = json.loads(night(MONDAY).with_suffix(".json").read_text())
    night(TUESDAY)
    shown = {
        Path(unquote(task["data"]["image"].partition("?d=")[2])).read_bytes() for task in tasks
    }
    assert shown == set(MONDAY.values())
    export = json.dumps([task | {"annotations": task["predictions"]} for task in tasks]).encode()
    if kind == "csv":
        rows = ([1, 1, "red", *task["data"].values()] for task in tasks)
        export = lines(["annotation_id", "annotator", "choice", *tasks[0]["data"]], *rows)
    folder = write(tmp_path / "downloads", {f"export.{kind}": export})
    assert added(folder / f"export.{kind}") == (LABELLED, [])


def test_images_that_were_predicted_in_an_archive_can_be_labelled(night, added):
    table = night({"day.zip": zipped(MONDAY)}, "inbox/day.zip")
    table.write_bytes(lines(*filled_in(table)))
    assert added(table) == (LABELLED, [])


def test_predictions_as_labels_never_reach_the_next_photos(tmp_path, night, added):
    night(MONDAY)
    (tmp_path / "desk").mkdir()
    table = Path(shutil.copy(tmp_path / "out/rows.csv", tmp_path / "desk"))
    assert added(table) == (LABELLED, [])
    write(tmp_path / "inbox", TUESDAY)
    labels, reasons = added(table)
    assert (labels, len(reasons)) == ({}, 4)


def test_a_table_and_its_copies_can_move_to_another_machine(tmp_path, night):
    """The copies' paths hold a folder "test", which is no split."""
    table = night({f"test/{name}": content for name, content in MONDAY.items()})
    table.write_bytes(lines(*filled_in(table)))
    flags = ("inspect", tmp_path / "data", "--extra-dataset")
    before = command_json(*flags, table)
    moved = table.parent.rename(tmp_path / "elsewhere") / table.name
    shutil.rmtree(tmp_path / "inbox")
    after = command_json(*flags, moved)
    assert (after["used"], after["digest"]) == (16, before["digest"])


def test_a_damaged_hash_is_not_taken_for_no_hash(tmp_path, night, added):
    table = night(MONDAY)
    header, first, *rows = filled_in(table)
    first[header.index("sha256")] = "3.5E+63"
    table.write_bytes(lines(header, first, *rows))
    labels, reasons = added(table)
    assert (len(labels), reasons) == (3, ["no valid sha256 on line 2"])


def test_in_a_table_without_hashes_a_file_that_came_after_the_list_is_skipped(
    tmp_path, night, added
):
    """Release 0.2 wrote such tables. The photo keeps an old time, and the table is saved later."""
    table = night(MONDAY)
    write(tmp_path / "inbox", {NAMES[0]: TUESDAY[NAMES[0]]})
    os.utime(tmp_path / "inbox" / NAMES[0], (0, 0))
    table.write_bytes(lines(*filled_in(table, without=("sha256", "copy"))))
    labels, (reason,) = added(table)
    assert labels == {MONDAY[name]: "red" for name in NAMES[1:]}
    assert reason.startswith("changed after its table was written")


def test_the_copies_are_no_class_of_a_dataset_that_holds_the_output(tmp_path, night):
    night(MONDAY, output="data/rows.csv")
    summary = command_json("inspect", tmp_path / "data")
    assert (summary["classes"], summary["used"]) == (["blue", "green", "red"], 12)
