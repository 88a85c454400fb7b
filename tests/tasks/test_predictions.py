"""Batch prediction on local files. `counts` gives the files scored, reused, ignored and failed."""

import json
import os
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.prediction.drift import ClassDistribution, detect_drift
from pixkiln.tasks.registry.references import resolve_model
from tests.support.cifar import tar
from tests.support.constants import set_constants
from tests.support.images import colours, picture, write
from tests.support.models import make_model
from tests.support.predictions import counts, predict, rows_in

pytestmark = pytest.mark.usefixtures("home")

COLUMNS = ["path", "label", "confidence", "top_k", "model_version", "status", "error"]
COLUMNS += ["decision", "labels", "sha256", "scored_at"]
ODD_FILES = {
    "bad.jpg": b"<html>",  # Fails.
    ".DS_Store": b"x",  # Is ignored.
    "notes": b"words, not pixels",  # Is ignored.
    "bare": picture(7),  # Is scored, although it has no suffix.
}


@pytest.fixture
def model(tmp_path):
    """Its class names need escaping in CSV and in JSON."""
    folder = make_model(tmp_path / "model", classes=("=1+1", 'b,"', "é"))
    return resolve_model(str(folder))


@pytest.fixture(scope="module")
def image_files():
    return colours(each=150)


@pytest.fixture
def images(tmp_path, image_files):
    """A folder of 300 images, which is enough for several chunks and batches."""
    return write(tmp_path / "in", image_files)


def labels_in(output):
    return [(row["path"], row["label"]) for row in rows_in(output)]


def confidences_in(output):
    return [float(row["confidence"]) for row in rows_in(output)]


def versions_in(output):
    return [row["model_version"] for row in rows_in(output)]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet", "rows"])
def test_each_format_has_the_classifiers_predictions(model, images, name):
    write(images, ODD_FILES)
    output = images / name  # The output lies inside the source, and must not be listed.
    result = predict(model, images, output, top_k=2, helpers=name == "rows.csv")
    assert counts(result) == (301, 0, 2, 1)

    rows = rows_in(output)
    paths = [row["path"] for row in rows]
    assert paths == sorted(paths)
    bad_row, *good_rows = rows
    assert list(bad_row) == COLUMNS
    assert bad_row["status"] == "error"
    assert "not an image" in bad_row["error"]
    assert not bad_row["label"]

    predictions = Classifier.load(model.folder).predict(paths[1:], top_k=2)
    for row, prediction in zip(good_rows, predictions, strict=True):
        top_k = row["top_k"] if name == "rows.jsonl" else json.loads(row["top_k"])
        assert [item["label"] for item in top_k] == [label for label, _ in prediction.top_k]
        assert float(row["confidence"]) == pytest.approx(prediction.confidence, abs=1e-5)
        assert row["label"].lstrip("'") == prediction.label
        assert row["model_version"] == model.version

    # A rerun with nothing new does not write the output again.
    data_file = output / "part-00000.parquet" if output.is_dir() else output
    modified_at = data_file.stat().st_mtime_ns
    assert counts(predict(model, images, output, top_k=2)) == (0, 301, 2, 1)
    assert data_file.stat().st_mtime_ns == modified_at


def test_a_rerun_follows_changes_in_the_source(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    predict(model, images, output, after_listing=(images / "red/1.png").unlink)
    errors = [row["error"] for row in rows_in(output) if row["error"]]
    assert errors == ["cannot be read (No such file or directory)"]

    write(images, {"red/1.png": picture(1), "red/2.png": picture(500), "red/new.png": picture(501)})
    write(images, {os.fsdecode(b"red/\xff.png"): picture(502)})
    (images / "blue/3.png").unlink()
    assert counts(predict(model, images, output)) == (4, 297, 0, 0)

    fresh_output = tmp_path / "fresh.csv"
    predict(model, images, fresh_output)
    assert labels_in(output) == labels_in(fresh_output)
    assert confidences_in(output) == pytest.approx(confidences_in(fresh_output), abs=1e-5)

    # Rows are not reused for another top_k.
    assert counts(predict(model, images, output, top_k=1)) == (301, 0, 0, 0)


def test_a_temporary_error_is_retried_and_a_damaged_image_is_not(model, tmp_path, monkeypatch):
    images = write(tmp_path / "in", {"big.png": picture(0, side=64), "cut.png": picture(1)[:99]})
    output = tmp_path / "rows.csv"
    with monkeypatch.context() as patch:
        patch.setenv("PIXKILN_MAX_PIXELS", "1000")
        assert counts(predict(model, images, output)) == (0, 0, 0, 2)

    new_rows = []
    assert counts(predict(model, images, output, on_part=new_rows.extend)) == (1, 0, 0, 1)
    assert [Path(row.path).name for row in new_rows] == ["big.png"]


def test_the_user_chooses_whether_a_new_champion_rescores(model, images, tmp_path):
    version_1 = replace(model, name="m", version="1", key="1")
    version_2 = replace(model, name="m", version="2", key="2")
    output = tmp_path / "rows.jsonl"
    predict(version_1, images, output)

    write(images, {"new.png": picture(500)})
    assert counts(predict(version_2, images, output)) == (1, 300, 0, 0)
    assert versions_in(output).count("1") == 300
    assert counts(predict(version_2, images, output, rescore=True)) == (300, 1, 0, 0)
    assert set(versions_in(output)) == {"2"}

    other_model = replace(version_2, name="other")
    assert counts(predict(other_model, images, output)) == (301, 0, 0, 0)


def test_an_interrupted_run_leaves_its_parts_and_no_output(model, images, tmp_path):
    output = tmp_path / "rows"
    finished_rows = []

    def interrupt(rows):
        finished_rows.extend(rows)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(model, images, output, on_part=interrupt)
    assert [path.name for path in output.iterdir()] == ["_pixkiln"]
    finished = len(finished_rows)
    assert 0 < finished < 300

    assert counts(predict(model, images, output)) == (300 - finished, finished, 0, 0)
    assert len({row["path"] for row in rows_in(output)}) == 300


def test_an_output_folder_that_shrinks_keeps_no_old_file(model, images, tmp_path, monkeypatch):
    set_constants(monkeypatch, rows_per_file=100)
    output = tmp_path / "rows"
    predict(model, images, output)
    assert len(json.loads((output / "_SUCCESS").read_text())["parts"]) == 3
    predict(model, images / "red", output)
    assert len(rows_in(output)) == 150


def test_archives_are_streamed_and_their_members_compared_by_content(model, tmp_path, home):
    files = colours(each=100) | ODD_FILES
    archive = tmp_path / "in.tar.gz"
    output = tmp_path / "rows.csv"
    archive.write_bytes(tar(files))
    assert counts(predict(model, archive, output, shards=3)) == (201, 0, 2, 1)

    archive.write_bytes(tar({"new.png": picture(500)} | files | {"red/5.png": picture(501)}))
    assert counts(predict(model, archive, output)) == (2, 200, 2, 1)
    assert rows_in(output)[0]["path"] == f"{archive}/new.png"
    assert not list(home.glob("cache/*"))

    def replace_archive():
        archive.write_bytes(tar(files))

    with pytest.raises(PixkilnError, match="changed during the run"):
        predict(model, archive, tmp_path / "other.csv", after_listing=replace_archive)


def test_one_bad_member_is_one_error_row(model, tmp_path, home):
    (home / "pixkiln.toml").write_text("[limits]\nfile_mb = 0.01")
    path = tmp_path / "in.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("damaged.png", picture(0))
        archive.writestr("good.png", picture(1))
        archive.writestr("big.png", bytes(20_000))
        archive.writestr("big.mp4", bytes(20_000))
    path.write_bytes(path.read_bytes().replace(picture(0), picture(0)[::-1]))

    output = tmp_path / "rows.csv"
    assert counts(predict(model, path, output)) == (1, 0, 1, 2)
    statuses = {Path(row["path"]).name: row["status"] for row in rows_in(output)}
    assert statuses == {"damaged.png": "error", "good.png": "ok", "big.png": "error"}


def test_a_file_that_pixkiln_did_not_write_is_not_overwritten(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    output.write_text("mine")
    with pytest.raises(InputError, match="Choose another output"):
        predict(model, images, output)
    assert output.read_text() == "mine"


def test_neither_an_empty_source_nor_an_edit_loses_anything(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    first_result = predict(model, images, output)
    published = output.read_text()

    no_images = tmp_path / "none"
    no_images.mkdir()
    for files in ({}, {"a.txt": b"x"}):
        write(no_images, files)
        with pytest.raises(InputError, match="There is no image"):
            predict(model, no_images, output)
        assert output.read_text() == published

    output.write_text(published + "my note")
    assert counts(predict(model, images, output)) == (0, 300, 0, 0)
    assert output.read_text() == published
    (backup,) = tmp_path.glob("rows.csv.pixkiln/changed-*")
    assert backup.read_text() == published + "my note"

    # The first run's file of images to label, which somebody may be filling in, is still there.
    to_label = confidences_in(first_result.to_label)
    assert (len(to_label), to_label[0]) == (100, min(confidences_in(output)))


def test_only_the_files_of_a_damaged_part_are_scored_again(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    labels = labels_in(output)
    os.truncate(min(tmp_path.glob("rows.csv.pixkiln/parts/*")), 500)
    output.unlink()
    assert 0 < predict(model, images, output).scored < 300
    assert labels_in(output) == labels


def test_of_two_runs_on_one_output_only_the_later_publishes(model, images, tmp_path):
    output = tmp_path / "rows.csv"

    def run_later():
        predict(model, images / "red", output)

    with pytest.raises(PixkilnError, match="taken over"):
        predict(model, images, output, after_listing=run_later)
    assert {Path(row["path"]).parent.name for row in rows_in(output)} == {"red"}


def test_a_lone_file_that_crashes_a_codec_is_an_error_row(model, tmp_path, monkeypatch):
    """Such a file is tried again by each run, and is often the only one that waits."""
    crash = b"import os, PIL.ImageFile as f; f.ImageFile.load = lambda _: os.kill(os.getpid(), 9)"
    startup = write(tmp_path / "startup", {"sitecustomize.py": crash})
    monkeypatch.setenv("PYTHONPATH", str(startup), prepend=os.pathsep)
    output = tmp_path / "rows.csv"
    predict(model, write(tmp_path / "in", {"a.png": picture(0)}), output, helpers=True)
    assert [row["error"] for row in rows_in(output)] == ["the decoder died of signal 9"]


@pytest.mark.parametrize("size", [10, 100, 10_000])
@pytest.mark.parametrize("classes", [2, 10, 300])
def test_chance_is_seldom_called_drift(size, classes):
    rng = np.random.default_rng(0)

    def sample():
        class_counts = rng.multinomial(size, np.ones(classes) / classes)
        labels = {str(index): int(count) for index, count in enumerate(class_counts)}
        return ClassDistribution(model="m", labels=labels, confidence=rng.beta(4, 1, size).mean())

    false_alarms = sum(bool(detect_drift(sample(), sample(), "then")) for _ in range(200))
    assert false_alarms <= 3


def test_drift_in_classes_is_reported_and_in_confidence_only_for_the_same_model():
    baseline = ClassDistribution(model="m", labels={"a": 500, "b": 500}, confidence=0.9)
    current = ClassDistribution(model="m", labels={"a": 160, "b": 40}, confidence=0.7)
    class_shift, confidence_drop = detect_drift(current, baseline, "the test split")
    assert "shifted by 30%" in class_shift
    assert "is 70%, and was 90% in the test split" in confidence_drop

    other_baseline = replace(baseline, model="another")
    assert detect_drift(current, other_baseline, "the test split") == [class_shift]
