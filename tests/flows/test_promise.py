"""A model promises, and a report shows, only what held-out images support."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from pixkiln import flows
from pixkiln.model_zoo import Classifier
from pixkiln.tasks.data.prepared import build_dataset
from tests.support.calibrated import finished_job, swatch
from tests.support.commands import command_json, run_command
from tests.support.data import look
from tests.support.images import encode, write
from tests.support.models import make_model
from tests.support.scenes import scene, smaller_copy

QUICK = {"recipe": "resnet", "model": "simple_cnn", "epochs": 1}


def from_camera(split, count, spread):
    """Red and blue things, whose colour varies by `spread`. They lie 4 apart."""
    rng = np.random.default_rng(list(split.encode()))
    files = {}
    for number in range(count):
        label, centre = (("red", 2), ("blue", -2))[number % 2]
        tint = 12 * rng.normal(centre, spread) * np.array([1, 0, -1])
        pixels = (128 + tint + rng.normal(0, 12, (16, 16, 1))).clip(0, 255).astype(np.uint8)
        files[f"{split}/{label}/{number}.png"] = encode(Image.fromarray(pixels))
    return files


def calibration_in(output):
    return json.loads((output / "model/model.json").read_text())["calibration"]


def test_a_refuted_promise_is_withdrawn_until_validation_images_mend_it(site, tmp_path):
    data = write(tmp_path / "two-cameras", from_camera("train", 900, 1.0))
    write(data, from_camera("test", 400, 2.0))
    start = make_model(tmp_path / "start", ("blue", "red"))
    probe = {"recipe": "probe", "weights": str(start), "head_only": True}

    first = flows.tune(str(data), **probe, trials=1, output=str(tmp_path / "first"))
    assert (first.promoted, first.accepted_share, first.accepted_accuracy) == (True, 0, None)
    assert "validation split" in first.refuted_promise
    assert first.refuted_promise in site.log_with(first.flow_run_id, "accepts nothing")
    assert "Promise refuted" in (tmp_path / "first/report.html").read_text()
    images = sorted((data / "train/red").iterdir())[:30]
    written = Classifier.load(tmp_path / "first/model").predict(images)
    assert "accept" not in {prediction.decision for prediction in written}
    assert flows.evaluate(str(data), model="two-cameras").accepted_share == 0

    write(data, from_camera("val", 400, 2.0))
    second = flows.train(str(data), **probe, output=str(tmp_path / "second"))
    assert calibration_in(tmp_path / "second")["held_out_count"] == 400
    assert second.refuted_promise is None and second.promoted
    assert second.accepted_share > 0.25 and second.accepted_accuracy >= 0.93


def test_a_tie_replaces_a_champion_whose_promise_new_test_images_refute(site, tmp_path):
    data = write(tmp_path / "new-camera", from_camera("train", 900, 1.0))
    write(data, from_camera("test", 200, 0.3))
    start = make_model(tmp_path / "start", ("blue", "red"))
    probe = {"recipe": "probe", "weights": str(start), "head_only": True}
    first = flows.train(str(data), **probe)
    assert first.promoted and first.refuted_promise is None and first.accepted_share > 0.5

    # To this camera, a fifth of the things have the other colour. No image is near the boundary
    # between the classes, so the two models make the same mistakes.
    shutil.rmtree(data / "test")
    for number, content in enumerate(from_camera("other", 400, 0.3).values()):
        label = ("red", "blue")[(number + (number % 5 == 0)) % 2]
        write(data, {f"test/{label}/{number}.png": content})
    write(data, dict(list(from_camera("train", 910, 1.0).items())[900:]))
    second = flows.train(str(data), **probe)
    assert second.promoted and "whose target accuracy the test images refute" in second.reason
    assert second.refuted_promise and second.accepted_share == 0
    assert flows.evaluate(str(data), model="new-camera").accepted_share == 0


def test_a_warm_start_holds_out_no_image_that_an_ancestor_was_trained_on(site, tmp_path):
    data = tmp_path / "resplit"

    def train(val, **options):
        """Images 0 to 11 of each colour are for training, unless they are in `val`."""
        for file in data.glob("*/*/*"):
            file.unlink()
        for colour in ("red", "blue"):
            for number in range(16):
                split = "val" if number in val else "train" if number < 12 else "test"
                write(data, {f"{split}/{colour}/{number}.png": scene(number, colour, side=32)})
        output = tmp_path / "output"
        result = flows.train(str(data), output=str(output), **options)
        rows = np.load(site.home / "jobs" / result.job_id / "val.npy")
        return len(rows), calibration_in(output)["held_out_count"]

    assert train({0, 1, 2, 3}, **QUICK) == (8, 8)
    run_command("promote", "resplit", 1)
    assert train({0, 1, 2, 4}, **QUICK, warm_start=True) == (6, 6)
    # The parent was trained on 3. It had 4 in its validation split, but its own parent did not.
    parent = tmp_path / "parent"
    (tmp_path / "output/model").rename(parent)
    (parent / "spared.bin").unlink()  # As in release 0.2, so the registry must tell.
    assert train({0, 1, 3, 4}, recipe="probe", head_only=True, weights=str(parent)) == (4, 4)

    (data / "test").rename(tmp_path / "swap")
    (data / "val").rename(data / "test")
    with pytest.raises(ValueError, match="trained on all 8 test images"):
        flows.train(str(data), **QUICK, weights=str(parent))


@pytest.fixture
def model(site, tmp_path):
    """It goes by colour, and was trained on scenes 0 to 2."""
    files = {f"train/red/{number}.png": scene(number, "red") for number in range(3)}
    files |= {"test/blue/a.png": swatch(0, "blue")}
    data = build_dataset(look(write(tmp_path / "trained-on", files)))
    return str(finished_job(tmp_path, data) / "model")


def test_near_duplicates_and_duplicates_are_counted_apart_and_not_scored(model, tmp_path):
    files = {f"red/{number}.png": scene(number, "red") for number in (0, 1, 20)}
    files["red/smaller.jpg"] = smaller_copy(scene(0, "red"))
    files["red/wrong.png"] = scene(21, "blue")
    files |= {f"red/copy-{number}.png": scene(20, "red") for number in range(3)}
    data = write(tmp_path / "mixed", files)
    result = flows.evaluate(str(data), model=model, output=str(tmp_path / "out"))
    assert (result.count, result.accuracy) == (2, 0.5)
    assert (result.left_out, result.near_duplicates, result.duplicates) == (2, 1, 3)
    report = (tmp_path / "out/report.html").read_text()
    assert "trained on 2 of the 5 images" in report and "3 file(s) are duplicates" in report

    with pytest.raises(ValueError, match="trained on 2 of them, and 1 are near-duplicates"):
        flows.evaluate(str(data), model=model, exclude=["*20*", "*wrong*", "*copy*"])


def test_the_report_names_untested_classes_and_counts_groups(model, tmp_path):
    rows = ["path,label,group"]
    for number in range(40):
        colour = ("red", "blue")[number % 2]
        write(tmp_path / "parts", {f"{number}.png": scene(100 + number, colour)})
        rows.append(f"{number}.png,{colour},{number % 4}")
    table = write(tmp_path / "parts", {"labels.csv": "\n".join(rows).encode()}) / "labels.csv"
    output = tmp_path / "out"
    result = command_json("evaluate", "--dataset", table, "--model", model, "--output", output)
    assert (result["count"], result["effective_count"]) == (40, 4)
    assert result["untested_classes"] == ["green"]
    report = (output / "report.html").read_text()
    assert "100.0% (51.0 to 100.0)" in report  # Four groups, all right.
    assert "100.0% (34.2 to 100.0)" in report  # The two of each class.
    assert "no scored image has them: green." in report and "(2 of 3 classes tested)" in report
