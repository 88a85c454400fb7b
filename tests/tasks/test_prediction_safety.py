"""A prediction run loses no row in silence, and its page says what went wrong."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.reports.pages import as_html
from pixkiln.tasks.reports.predictions import predictions_page
from tests.support.cifar import tar
from tests.support.images import colours, picture, write
from tests.support.models import make_model
from tests.support.pages import Page
from tests.support.predictions import counts, predict, predict_and_report, rows_in

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def model(tmp_path):
    return resolve_model(str(make_model(tmp_path / "model")))


@pytest.fixture
def images(tmp_path):
    return write(tmp_path / "in", colours(each=3))


def page_text(report):
    return " ".join(Page(as_html("", predictions_page(report, "model"))).texts)


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("source", "leftovers"),
    [
        ("red", {}),
        ("red", {"red/.keep": b"", "red/README": b"This disk is not mounted."}),
        ("r?d/*", {"red/notes.txt": b"x"}),
        ("red.tar.gz", {"red.tar.gz": tar({"notes.txt": b"x"})}),
        ("*.tar.gz", {"red.tar.gz": tar({"notes.txt": b"x"})}),
    ],
)
def test_a_source_that_has_become_empty_stops_the_run(model, images, tmp_path, source, leftovers):
    write(images, {"red.tar.gz": tar(colours(["red"], each=3))})
    sources = [images / source, images / "blue"]
    output = tmp_path / "rows.csv"
    predict(model, sources, output)
    published = output.read_text()

    empty(images / "red")
    write(images, leftovers)
    for top_k in (3, 1):  # With another top_k, no row could be reused, but each would be lost.
        with pytest.raises(InputError, match="has rows from it") as refusal:
            predict(model, sources, output, top_k=top_k)
        assert str(sources[0]) in str(refusal.value)
    assert output.read_text() == published
    assert predict(model, images / "blue", output).dropped == 3


def test_an_emptied_source_stops_the_run_even_if_the_parts_are_lost(model, images, tmp_path):
    sources = [images / "red", images / "blue"]
    predict(model, sources, tmp_path / "rows.csv")
    shutil.rmtree(tmp_path / "rows.csv.pixkiln/parts")
    empty(images / "red")
    with pytest.raises(InputError, match="may have rows from it"):
        predict(model, sources, tmp_path / "rows.csv")


def test_a_source_that_never_had_an_image_stops_nothing(model, images, tmp_path):
    write(images, {"re/notes.txt": b"x"})  # Its path is the start of another source's.
    sources = [images / "re", images / "red"]
    predict(model, sources, tmp_path / "rows.csv")
    (images / "red/0.png").unlink()
    assert counts(predict(model, sources, tmp_path / "rows.csv")) == (0, 2, 1, 0)


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows"])
def test_dropped_rows_are_counted_and_saved_in_the_sidecar(model, images, tmp_path, name):
    write(images, {"red/bad.png": b"x", "red/notes.txt": b"x"})
    output = tmp_path / name
    assert predict(model, images, output).dropped == 0
    red_rows = [row for row in rows_in(output) if Path(row["path"]).parent.name == "red"]

    empty(images / "red")
    write(images, {"blue/new.png": picture(50)})
    report = predict_and_report(model, images, output)
    assert report.result.dropped == 4
    assert "4 row(s) were removed from the output" in page_text(report)
    assert report.result.dropped_files[0] in page_text(report)

    assert predict(model, images, output).dropped == 0
    assert rows_in(*report.result.dropped_files) == red_rows


def test_the_page_names_failed_files_with_their_reasons(model, images, tmp_path):
    write(images, {"red/empty.png": b"", "red/_page_.jpg": b"<html>"})

    def check_page():
        text = page_text(predict_and_report(model, images, tmp_path / "rows.csv"))
        assert re.search(rf"empty file\s+{images}/red/empty.png", text)
        assert re.search(rf"not an image[^/]*{images}/red/_page_.jpg", text)

    check_page()
    check_page()  # With nothing new.

    index_file = tmp_path / "rows.csv.pixkiln/index.json"
    index = json.loads(index_file.read_text())
    del index["failures"]  # As the first release wrote it.
    index_file.write_text(json.dumps(index))
    check_page()


def test_a_list_of_failed_files_says_that_it_is_cut_and_has_the_new_ones(model, images, tmp_path):
    write(images, {f"a{number}.png": b"" for number in range(25)})
    predict(model, images, tmp_path / "rows.csv")
    write(images, {"z.png": b""})
    text = page_text(predict_and_report(model, images, tmp_path / "rows.csv"))
    assert "These are 20 of 26." in text
    assert f"{images}/z.png" in text


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:20] + b"\xff" * 200),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("when", ["between runs", "during a run"])
def test_a_damaged_file_of_the_sidecar_is_rebuilt(model, images, tmp_path, when, damage):
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    patterns = ["index.json", "parts/*"]
    if when == "during a run":
        patterns.append("todo/*")

    for pattern in patterns:

        def damage_files(pattern=pattern):
            (path,) = tmp_path.glob(f"rows.csv.pixkiln/{pattern}")
            DAMAGE[damage](path)

        if pattern == "parts/*":
            output.unlink()  # The part is then needed as it is.
        else:
            write(images, {f"new-{pattern[0]}.png": picture(50)})
        if when == "between runs":
            damage_files()
            predict(model, images, output)
        else:
            predict(model, images, output, after_listing=damage_files)

        paths = sorted(map(str, images.rglob("*.png")))
        assert [row["path"] for row in rows_in(output) if row["label"]] == paths
        assert counts(predict(model, images, output)) == (0, len(paths), 0, 0)


@pytest.mark.parametrize(
    "fields",
    [{"counts": {}}, {"pins": []}, {"versions": None}, {"last_mix": {"labels": {}}}],
    ids=str,
)
def test_an_index_with_a_wrong_field_is_rebuilt(model, images, tmp_path, fields):
    predict(model, images, tmp_path / "rows.csv")
    index_file = tmp_path / "rows.csv.pixkiln/index.json"
    index_file.write_text(json.dumps(json.loads(index_file.read_text()) | fields))
    assert counts(predict(model, images, tmp_path / "rows.csv")) == (0, 6, 0, 0)


def test_rows_that_only_the_output_still_has_are_kept_in_a_copy(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    published = output.read_text()
    (part,) = tmp_path.glob("rows.csv.pixkiln/parts/*")
    part.write_bytes(b"")
    (images / "red/0.png").unlink()
    predict(model, images, output)
    (backup,) = tmp_path.glob("rows.csv.pixkiln/changed-*")
    assert backup.read_text() == published


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe\xfd",
        b"[]",
        b'{"per_class": {}, "mean_confidence": 0.9}',
        b'{"per_class": {"a": {"predicted": 3}}, "mean_confidence": null}',
    ],
)
def test_damaged_scores_of_the_model_cost_only_the_drift_check(
    model, images, tmp_path, run_log, content
):
    (model.folder / "scores.json").write_bytes(content)
    assert counts(predict(model, images, tmp_path / "rows.csv")) == (6, 0, 0, 0)
    assert any("scores.json is damaged" in line for line in run_log)


def test_an_output_whose_name_is_not_utf8_has_a_readable_index(model, images, tmp_path):
    output = tmp_path / os.fsdecode(b"rows\xff.csv")
    predict(model, images, output)
    assert counts(predict(model, images, output)) == (0, 6, 0, 0)
    assert not list(tmp_path.glob("*.pixkiln/changed-*"))


def test_a_rescoring_that_cannot_read_the_files_saves_their_rows(
    model, images, tmp_path, monkeypatch
):
    output = tmp_path / "rows.csv"
    predict(replace(model, name="m", version="1", key="1"), images, output)
    before = rows_in(output)
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", "4")
    newer = replace(model, name="m", version="2", key="2")
    report = predict_and_report(newer, images, output, rescore=True)
    assert report.result.failed == report.result.dropped == len(before)
    assert rows_in(*report.result.dropped_files) == before
