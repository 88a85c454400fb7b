"""A defect detector's data, its job, its scores and its gate."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn.metrics import roc_auc_score

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import JobSpec
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.tasks.config.parameters import TrainParameters, TuneParameters
from pixkiln.tasks.data import checks
from pixkiln.tasks.data.manifest import used
from pixkiln.tasks.evaluation import detector_gate
from pixkiln.tasks.evaluation.detection import auroc
from pixkiln.tasks.evaluation.heat_maps import Explainer
from pixkiln.tasks.evaluation.scores import ScoredImage
from tests.support.constants import set_constants
from tests.support.data import look
from tests.support.defects import SIDE, STAINED_PATCH, plate
from tests.support.images import colours, picture, write
from tests.support.jobs import StopAfter, make_job, train_in_process


def scan_for(folder, normal_class="red", **parameters):
    scan = look(folder, scan_options={"normal_class": normal_class}, **parameters)
    assert checks.cannot_train(scan) == []
    return scan


def splits_of(scan, label):
    return Counter(entry.split for entry in used(scan.entries) if entry.label == label)


def test_a_few_defects_of_any_class_are_all_tested_as_anomalies(home, tmp_path):
    write(tmp_path / "a", colours(["red"], 12) | colours(["blue", "anomaly"], 3))
    scan = scan_for(tmp_path / "a", "RED")
    assert (scan.classes, splits_of(scan, "anomaly")) == (["red", "anomaly"], {"test": 6})
    assert 'All but "red" count as "anomaly": anomaly (3), blue (3).' in scan.findings.notes
    with pytest.raises(InputError, match='Did you mean "red"'):
        scan_for(tmp_path / "a", "redd")


def test_a_given_test_split_stays_and_may_alone_have_the_defects(home, tmp_path):
    files = colours(["red"], 8, "train/") | colours(["red", "blue"], 2, "test/", first=50)
    assert splits_of(scan_for(write(tmp_path / "a", files)), "anomaly") == {"test": 2}
    write(tmp_path / "a", colours(["green"], 5, "train/"))
    assert splits_of(scan_for(tmp_path / "a"), "anomaly")["test"] == 2


def test_a_defect_takes_no_good_image_of_its_group_out_of_training(home, tmp_path):
    files = {f"{name}/{n}.png": picture(n, name) for name in ("red", "blue") for n in range(12)}
    scan = scan_for(write(tmp_path / "a", files), group_by=r"/(\d+)")
    assert splits_of(scan, "red") == splits_of(scan, "anomaly") and scan.entries == used(
        scan.entries
    )


def test_a_flat_folder_holds_good_images_of_which_a_bounded_sample_is_used(
    home, tmp_path, monkeypatch
):
    set_constants(monkeypatch, detector_pixels=0, detector_images=10)
    scan = scan_for(write(tmp_path / "a", colours(["red"])) / "red", "fine")
    splits = splits_of(scan, "fine")
    assert (scan.classes, splits["train"] + splits["val"]) == (["fine", "anomaly"], 10)


def test_of_several_labels_any_defect_makes_an_anomaly(home, tmp_path):
    rows = [f"red/{number}.png,fine" for number in range(12)]
    rows += ["blue/0.png,crack|dent", "blue/1.png,fine|dent"]
    table = "\n".join(["path,label", *rows]).encode()
    write(tmp_path / "a", colours(each=12) | {"labels.csv": table})
    scan = scan_for(tmp_path / "a/labels.csv", "fine", label_separator="|")
    assert not scan.multi_label and splits_of(scan, "anomaly") == {"test": 2}


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        (TrainParameters, {"time_limit_minutes": 5, "epochs": 1}, "Unset epochs, time_limit"),
        (TrainParameters, {"normal_class": "Anomaly"}, "name the class of the good images"),
        (TuneParameters, {}, "no hyperparameters to tune"),
    ],
)
def test_what_a_detector_cannot_do_is_refused(model, values, message):
    with pytest.raises(ValidationError, match=message):
        model(**{"dataset": "tiles", "normal_class": "good"} | values)


def detector_job(folder, images, labels, groups, **job_fields):
    make_job(folder, "probe", images=len(images), val=0, size=SIDE, precision="fp32")
    np.stack(images).tofile(folder / "pixels")
    for name, column, values in (("train", "label", labels), ("probe", "group", groups)):
        rows = np.load(folder / f"{name}.npy")
        rows[column] = values
        np.save(folder / f"{name}.npy", rows)
    job = JobSpec.read(folder)
    card = replace(job.card, classes=("good", "anomaly"), bank_size=16 * labels.count(0))
    replace(job, card=card, **job_fields).write(folder)
    return folder


def test_only_good_images_set_the_weights_and_a_near_duplicate_lowers_no_threshold(
    tmp_path, monkeypatch
):
    set_constants(monkeypatch, dinov2_depth=1, detector_blocks=(1,))
    good = [plate(seed) for seed in range(20)]
    plain = train_in_process(detector_job(tmp_path / "plain", good, [0] * 20, range(20)))
    stained = plate(0, stained=True)
    mixed = detector_job(tmp_path / "mixed", [stained, *good], [1] + [0] * 20, range(21))
    assert train_in_process(mixed, StopAfter(1)) is None
    resumed = train_in_process(mixed)
    assert resumed["resumed_from_step"] and resumed["weights_sha256"] == plain["weights_sha256"]
    assert read_card(mixed / "model").to_json()["format_version"] == 4
    label, heat = Explainer(mixed / "model").explain(stained)
    assert (label, np.argwhere(heat > 0.5).tolist()) == ("anomaly", [list(STAINED_PATCH)])

    twins = [*good, *(image ^ 1 for image in good)]
    train_in_process(detector_job(tmp_path / "twins", twins, [0] * 40, [*range(20)] * 2))
    new = np.stack([plate(seed) for seed in range(100, 140)])
    *_, labels = Engine(tmp_path / "twins/model", "cpu").outputs(new)
    assert labels.mean() < 0.25


def test_a_detector_is_fitted_and_run_on_a_gpu(gpus, tmp_path, monkeypatch):
    set_constants(monkeypatch, dinov2_depth=1, detector_blocks=(1,))
    good = [plate(seed) for seed in range(4)]
    train_in_process(detector_job(tmp_path, good, [0] * 4, range(4), use_gpu=True))
    *_, labels = Engine(tmp_path / "model", "cuda").outputs(plate(9, stained=True)[None])
    assert labels.tolist() == [1]


def scored(good, anomalies=()):
    """From each image's probability of being an anomaly."""
    return [
        ScoredImage(label, "anomaly" if value > 0.5 else "good", True, max(value, 1 - value))
        for label, values in (("good", good), ("anomaly", anomalies))
        for value in values
    ]


def judged(old, new):
    return detector_gate.judge(
        old, new, 1, min_gain=0, objection=None, override="", is_recalibrated=False
    )


def test_auroc_agrees_with_scikit_learn_also_on_ties():
    good, anomalies = np.random.default_rng(0).integers((0, 4), (12, 16), (50, 2)).T / 16
    expected = roc_auc_score([0] * 50 + [1] * 50, [*good, *anomalies])
    assert auroc(scored(good, anomalies))[0] == pytest.approx(expected)


def test_a_detector_that_raises_no_alarm_never_wins():
    good, anomalies = np.linspace(0.1, 0.52, 200), np.linspace(0.4, 0.9, 20)
    verdict = judged(scored(good), scored(good / 2))
    assert not verdict.promoted and "nothing is known about missed defects" in verdict.reason
    blind = scored(good / 4, np.linspace(0.3, 0.4, 20))
    verdict = judged(scored(good, anomalies), blind)
    assert verdict.comparison.candidate == 1 and not verdict.promoted
    assert "beat guessing" in detector_gate.check_detects(scored([0.1] * 200, [0.1] * 3))


def test_a_detector_wins_by_auroc_or_by_ending_a_flood_of_false_alarms():
    good = np.linspace(0.1, 0.52, 200)
    old = scored(good, np.linspace(0.3, 0.9, 40))
    assert judged(old, scored(good, np.linspace(0.5, 0.9, 40))).promoted
    assert not judged(old, old).promoted
    assert judged(scored(good + 0.3), scored(good)).promoted
    assert not judged(scored(good), scored(good + 0.3)).promoted
    assert "raises an alarm on" in detector_gate.check_detects(scored(good + 0.3))
