"""A label belongs to the bytes that were labelled, whatever happens to their file."""

import hashlib
import json
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote

import pytest

from pixkiln.tasks.registry.references import resolve_model
from tests.support.calibrated import CLASSES, finished_job, swatch, swatch_dataset
from tests.support.commands import command_json, run_command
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


def refill_first(tmp_path):
    """The new photo keeps an old time, as one from a camera does."""
    write(tmp_path / "inbox", {NAMES[0]: TUESDAY[NAMES[0]]})
    os.utime(tmp_path / "inbox" / NAMES[0], (0, 0))


def assert_only_the_first_is_skipped(added, table):
    labels, (reason,) = added(table)
    assert labels == {MONDAY[name]: "red" for name in NAMES[1:]}
    assert reason.startswith("changed after its table was written")


@pytest.mark.parametrize("is_predicted_again", [False, True])
@pytest.mark.parametrize("kind", ["to-label", "predictions"])
def test_a_table_without_hashes_that_is_saved_after_a_refill_skips_only_the_new_photo(
    tmp_path, night, added, kind, is_predicted_again
):
    """Release 0.2 wrote such tables. A chmod, a hard link or a rename changes no photo."""
    table = night(MONDAY)
    table = table if kind == "to-label" else tmp_path / "out/rows.csv"
    content = lines(*filled_in(table, without=("sha256", "copy", "scored_at", "top_k")))
    refill_first(tmp_path)
    inbox = tmp_path / "inbox"
    (inbox / NAMES[1]).chmod(0o600)
    (tmp_path / "link").hardlink_to(inbox / NAMES[2])
    (inbox / NAMES[3]).rename(tmp_path / "away").rename(inbox / NAMES[3])
    if is_predicted_again:
        night({})
    for place in (table, table.parent / "filled.csv", tmp_path / "desk/filled.csv"):
        write(place.parent, {place.name: content})
        assert_only_the_first_is_skipped(added, place)


def test_an_edited_table_of_suspects_is_as_old_as_its_review(tmp_path, night, added):
    night(MONDAY)
    review = write(tmp_path / "review", {"review.html": b"<html>"})
    write(tmp_path / "inbox", {NAMES[0]: TUESDAY[NAMES[0]]})
    os.utime(review / "review.html", (0, (tmp_path / "out/rows.csv").stat().st_mtime))
    (tmp_path / "inbox" / NAMES[1]).chmod(0o600)
    rows = ([tmp_path / "inbox" / name, "red", "red", 0.9] for name in NAMES)
    write(review, {"suspects.csv": lines(["path", "label", "suggested", "confidence"], *rows)})
    assert_only_the_first_is_skipped(added, review / "suspects.csv")


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_label_studio_tasks_without_hashes_do_not_label_a_later_photo(tmp_path, night, added, kind):
    tasks = json.loads(night(MONDAY).with_suffix(".json").read_text())
    now = datetime.now(UTC).isoformat()
    for task in tasks:
        task["data"] = {"image": f"/data/local-files/?d={task['data']['path']}"}
        task["annotations"] = [task["predictions"][0] | {"created_at": now}]
    refill_first(tmp_path)
    export = json.dumps(tasks).encode()
    if kind == "csv":
        rows = ([1, 1, "red", now, task["data"]["image"]] for task in tasks)
        export = lines(["annotation_id", "annotator", "choice", "created_at", "image"], *rows)
    folder = write(tmp_path / "downloads", {f"export.{kind}": export})
    assert_only_the_first_is_skipped(added, folder / f"export.{kind}")


def test_dropped_rows_without_a_hash_label_nothing_until_they_are_checked(tmp_path, night, added):
    night(MONDAY)
    (dropped,) = night(TUESDAY).parent.glob("dropped-*.csv")
    rows = [row | {"sha256": "", "top_k": ""} for row in rows_in(dropped)]
    dropped.write_bytes(lines(list(rows[0]), *(row.values() for row in rows)))
    labels, reasons = added(dropped)
    assert (labels, len(reasons)) == ({}, 4)
    dropped.write_bytes(lines(["path", "label"], *([row["path"], "blue"] for row in rows)))
    assert added(dropped) == (dict.fromkeys(TUESDAY.values(), "blue"), [])


def test_only_the_copies_of_old_lists_that_nobody_labelled_expire(tmp_path, night, added):
    def aged(day):
        """A list as if it had been written on that day of January 2020."""
        table = night({"day.png": swatch(day, "red")})
        stem = f"to-label-202001{day:02}-0000abcd"
        for file in list(table.parent.glob(f"{table.stem}*")):
            if file.is_file():
                file.write_text(file.read_text().replace(table.stem, stem))
            file.rename(tmp_path / f"{stem}{file.suffix}")
        return table.with_stem(stem)

    tables = [aged(day) for day in range(1, 8)]
    for file in list(tmp_path.glob("to-label-*")):
        file.rename(tables[0].parent / file.name)
    unedited, edited, renamed, trained_on, sorted_by_hand, *_ = tables
    edited.write_bytes(lines(*filled_in(edited)))
    write(renamed.parent, {"mine.xlsx": workbook(Sheet1=filled_in(renamed))})
    desk = write(tmp_path / "desk", {"filled.csv": lines(*filled_in(trained_on))})
    assert added(desk / "filled.csv") == ({swatch(4, "red"): "red"}, [])
    copy = Path(rows_in(sorted_by_hand)[0]["copy"])
    copy.rename(copy.with_name("red.png"))

    night(MONDAY)
    assert [table for table in tables if not table.with_suffix("").exists()] == [unedited]
    unedited.write_bytes(lines(*filled_in(unedited)))
    labels, (reason,) = added(unedited)
    assert labels == {} and reason.startswith("not the image that was labelled")


@pytest.mark.parametrize("other_hash", ["ab" * 32, "not known"])
def test_a_sha256_column_that_hashes_something_else_is_ignored(tmp_path, other_hash):
    folder = write(tmp_path / "resized", {f"{n}.png": swatch(n, "red") for n in range(12)})
    rows = [[f"{n}.png", CLASSES[n % 2], other_hash] for n in range(12)]
    write(folder, {"labels.csv": lines(["path", "label", "sha256"], *rows)})
    assert command_json("inspect", folder)["used"] == 12
    assert "matches none of its files, and was ignored" in run_command("inspect", folder).stdout


@pytest.mark.parametrize("matching", [0, 1])
def test_a_refusal_names_the_sha256_column_and_a_remedy(tmp_path, night, matching):
    """A table of pixkiln's, or one with a hash that matches, is taken at its word."""
    header, *rows = filled_in(night(MONDAY), without=("copy", "guess") if matching else ())
    for row in rows[matching:]:
        row[header.index("sha256")] = "ab" * 32
    table = write(tmp_path / "desk", {"labels.csv": lines(header, *rows)}) / "labels.csv"
    result = run_command("inspect", table, status=0 if matching else 2)
    assert "sha256 column hashes" in " ".join((result.stdout + result.stderr).split())


def test_the_copies_are_no_class_of_a_dataset_that_holds_the_output(tmp_path, night):
    night(MONDAY, output="data/rows.csv")
    summary = command_json("inspect", tmp_path / "data")
    assert (summary["classes"], summary["used"]) == (["blue", "green", "red"], 12)
