"""From predictions to images to label, and from their labels back into a dataset."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from pixkiln.model_zoo.card import Calibration
from pixkiln.tasks.data.checks import too_many_bad
from pixkiln.tasks.prediction.labelling import choose_to_label, most_uncertain, rank
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.registry.references import resolve_model
from tests.support.calibrated import finished_job, swatch, swatch_dataset
from tests.support.data import labels, look
from tests.support.images import write
from tests.support.predictions import predict, rows_in

pytestmark = pytest.mark.usefixtures("home")
ODD_NAME = "a 100% #1 & ü+.png"
PAIRS = (("blue",), ("green",), ("red",), ("blue", "red"))


def predict_new(tmp_path, files, label_sets=PAIRS[:3]):
    data = swatch_dataset(tmp_path / "data", label_sets, each=4)
    calibration = Calibration(
        temperature=0.1, target_accuracy=0.9, accept_threshold=0.9, held_out_count=9
    )
    model = resolve_model(str(finished_job(tmp_path, data, calibration=calibration) / "model"))
    return predict(model, write(tmp_path / "new", files), tmp_path / "rows.csv")


def added_by(extra, tmp_path, **options):
    scan = look(tmp_path / "data", extra_dataset=[str(extra)], **options)
    assert not too_many_bad(scan, 0.1)
    return {Path(name).name: label for name, label in labels(scan).items() if "/new/" in name}


def test_the_list_starts_with_one_image_of_each_hard_case_and_ends_with_the_easy_ones():
    rng = np.random.default_rng(0)
    cases = np.repeat([0, 1, 2, 3], [50, 5, 5, 50])
    sketches = (np.eye(4)[cases] + rng.normal(0, 0.02, (110, 4))).astype(np.float32)
    uncertainties = np.array([0.6, 0.4, 0.3, 0.001])[cases]
    order = cases[rank(uncertainties, sketches, 100)]
    assert order[:3].tolist() == [0, 1, 2]
    assert (order[:40] != 3).all()


def test_an_unknown_image_counts_as_uncertain_and_old_rows_need_no_sketch():
    def row(path, certainty, decision):
        return Row(
            path, "a", certainty, "[]", "1", "ok", None, "", "", "", decision, "[]", certainty
        )

    rows = [row("sure", 0.99, "accept"), row("odd", 0.999, "unknown"), row("hard", 0.7, "review")]
    assert [row.path for row in choose_to_label(most_uncertain(rows))] == ["odd", "hard", "sure"]
    # A target recall gives a label to an image that the model is sure about.
    rows[0] = row("sure", 0.01, "review")._replace(top_k='[{"confidence": 0.99}]')
    assert [row.path for row in choose_to_label(most_uncertain(rows))] == ["odd", "hard", "sure"]


def test_a_run_chooses_by_its_models_embeddings(tmp_path):
    files = {f"same{n}.png": swatch(1, "red", "blue") for n in range(20)}
    files |= {"other.png": swatch(2, "red", "green"), "easy.png": swatch(3, "red")}
    names = [Path(row["path"]).name for row in rows_in(predict_new(tmp_path, files).to_label)]
    assert "other.png" in names[:2]
    assert sum(name.startswith("same") for name in names[:2]) == 1


@pytest.mark.parametrize("label_sets", [PAIRS[:3], PAIRS])
def test_rows_that_are_not_filled_in_are_neither_errors_nor_negatives(tmp_path, label_sets):
    files = {f"{n}.png": swatch(100 + n, "green") for n in range(10)}
    table = Path(predict_new(tmp_path, files, label_sets).to_label)
    table.write_text(table.read_text().replace("/3.png,,", "/3.png,green,"))
    label = '["green"]' if label_sets == PAIRS else "green"
    assert added_by(table, tmp_path, multi_label=label_sets == PAIRS) == {"3.png": label}


def test_label_studios_export_of_the_tasks_goes_back_in(tmp_path):
    files = {
        ODD_NAME: swatch(100, "red"),
        "b.png": swatch(101, "blue"),
        "c.png": swatch(102, "red"),
    }
    path = Path(predict_new(tmp_path, files).label_studio_tasks)
    tasks = json.loads(path.read_text())
    assert len(tasks) == 3
    for task in tasks:
        (prediction,) = task["predictions"]
        assert 0.9 < prediction["score"] <= 1
        is_skipped = task["data"]["path"] == f"{tmp_path}/new/c.png"
        task["annotations"] = [] if is_skipped else [{"result": prediction["result"]}]
    export = write(tmp_path / "downloads", {"export.json": json.dumps(tasks).encode()})
    assert added_by(export / "export.json", tmp_path) == {ODD_NAME: "red", "b.png": "blue"}

    (result,) = tasks[0]["predictions"][0]["result"]
    image, choices = ElementTree.parse(path.with_suffix(".xml")).getroot()
    assert (result["to_name"], result["from_name"]) == (image.get("name"), choices.get("name"))
    assert [choice.get("value") for choice in choices] == ["blue", "green", "red"]


def test_a_multi_label_image_that_is_surely_negative_is_not_uncertain(tmp_path):
    files = {"negative.png": swatch(100), "both.png": swatch(101, "red", "blue")}
    rows = rows_in(predict_new(tmp_path, files, PAIRS).to_label)
    guesses = {Path(row["path"]).name: sorted(json.loads(row["guess"])) for row in rows}
    assert guesses == {"negative.png": [], "both.png": ["blue", "red"]}
    assert all(float(row["confidence"]) > 0.9 for row in rows)
