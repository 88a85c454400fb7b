"""Calibrating a job's model, and the decisions that it then makes wherever it runs."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import DECISIONS, read_card
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.model.reference import Embedder
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.evaluation import exporting
from pixkiln.tasks.evaluation.calibration import calibrate, check_promise
from pixkiln.tasks.evaluation.evaluation import TEST_SPLIT, evaluate_model
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.reports.predictions import predictions_page
from tests.support.calibrated import finished_job, stranger, swatch, swatch_dataset
from tests.support.data import look
from tests.support.images import write
from tests.support.predictions import predict, predict_and_report, rows_in

pytestmark = pytest.mark.usefixtures("shared_home")

IMAGES = {"clear.png": swatch(9000, "red"), "strange.png": stranger()}


@pytest.fixture(scope="module")
def data(tmp_path_factory, shared_home):
    return swatch_dataset(tmp_path_factory.mktemp("swatches"))


@pytest.fixture
def job(tmp_path, data):
    return finished_job(tmp_path / "job", data, views="mirror")


def decisions(job):
    return [item.decision for item in Classifier.load(job / "model").predict(IMAGES.values())]


def save_held_out(job, **changes):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 500)
    arrays = {
        "logits": 5 * np.eye(3, dtype=np.float32)[labels],
        "labels": labels,
        "embeddings": rng.normal(size=(100, 12)).astype(np.float16),
        "groups": np.arange(100),
    }
    np.savez(job / "held_out.npz", **arrays | changes)


def test_calibration_mends_the_confidence_and_adds_decisions(job, data):
    before = evaluate_model(job / "model", data, TEST_SPLIT, Limits())
    assert decisions(job) == [None, None]
    assert before.accepted_share is None

    assert calibrate(job, data, 0.9).held_out_count == data.counts["val"]
    after = evaluate_model(job / "model", data, TEST_SPLIT, Limits())
    assert before.calibration_error > 0.3
    assert after.calibration_error < 0.05
    assert after.accuracy == before.accuracy == after.accepted_accuracy == 1
    assert after.accepted_share > 0.9
    assert decisions(job) == ["accept", "unknown"]


def test_a_new_target_changes_only_the_threshold_and_the_key(job, data, monkeypatch):
    first = calibrate(job, data, 0.9)
    first_key = resolve_model(str(job / "model")).key
    monkeypatch.delattr(Scorer, "logits_and_embeddings")
    second = calibrate(job, data, 0.999)
    assert asdict(second) == asdict(first) | {"target_accuracy": 0.999, "accept_threshold": None}
    assert decisions(job) == ["review", "unknown"]
    assert resolve_model(str(job / "model")).key != first_key
    assert calibrate(job, data, 0.999) == second


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("wrong", "is_refuted"), [(6, False), (16, True)])
def test_test_images_veto_a_threshold_beyond_chance_and_never_set_one(
    tmp_path, monkeypatch, multi_label, wrong, is_refuted
):
    files = {}
    for number in range(240):
        colour = ("red", "green", "blue")[number % 3]
        label = "green" if number % 3 == 0 and number < 3 * wrong else colour
        split = ("test", "val", "train")[number // 80]
        files[f"{split}/{label}/{number}.png"] = swatch(number, colour)
    data = build_dataset(look(write(tmp_path / "data", files), multi_label=multi_label))
    job = finished_job(tmp_path / "job", data)
    model = job / "model"

    def promise(target):
        fitted = calibrate(job, data, target).accept_threshold
        check_promise(model, data, Limits())
        with monkeypatch.context() as patch:
            patch.delattr(Scorer, "score")  # The check has run the model already.
            scores = evaluate_model(model, data, TEST_SPLIT, Limits())
        assert scores == evaluate_model(model, data, TEST_SPLIT, Limits())
        assert fitted and read_card(model).calibration.accept_threshold in (fitted, None)
        return scores.accepted_share > 0

    calibrate(job, data, 0.95)  # As a run that is killed before the check, and then retried.
    assert [promise(target) for target in (0.95, 0.7, 0.95)] == [
        not is_refuted,
        True,
        not is_refuted,
    ]


def test_images_that_trained_a_model_or_an_ancestor_never_calibrate_it(tmp_path, data):
    parent = finished_job(tmp_path / "parent", data, provenance={"recipe": {"keep": "last"}})
    assert calibrate(parent, data, 0.9) is None
    for generation in ("child", "grandchild"):
        job = finished_job(tmp_path / generation, data)
        (parent / "model").rename(job / "start")
        assert calibrate(job, data, 0.9) is None
        parent = job

    job = finished_job(tmp_path / "clean", data)
    provenance = {"recipe": {"keep": "best"}, "dataset_digest": data.digest}
    finished_job(job, data, name="start", provenance=provenance)
    assert calibrate(job, data, 0.9).held_out_count == data.counts["val"]


@pytest.mark.parametrize(("recipe", "is_calibrated"), [({"probe": True}, True), ({}, False)])
def test_a_head_fitted_on_validation_spoils_it_unless_a_probe_replaces_that_head(
    job, data, tmp_path, recipe, is_calibrated
):
    save_held_out(job)
    calibrate(job, data, 0.9)
    child = finished_job(tmp_path / "child", data, provenance={"recipe": recipe})
    (job / "model").rename(child / "start")
    assert bool(calibrate(child, data, 0.9)) == is_calibrated


def test_a_probe_that_beat_fine_tuning_still_has_a_frozen_backbone(tmp_path, data):
    job = finished_job(tmp_path / "job", data, provenance={"backbone_was_trained": True})
    save_held_out(job)
    calibrate(job, data, 0.9)
    assert read_card(job / "model").provenance["backbone_was_trained"] is False


def test_a_probe_whose_features_lack_the_embedding_still_finds_unknown_images(job, data):
    """A distilled network has two heads, and only the second one's input is its embedding."""
    save_held_out(job, embeddings=np.zeros((100, 0)))
    calibrate(job, data, 0.9)
    assert [decision == "unknown" for decision in decisions(job)] == [False, True]


def test_a_probe_is_not_calibrated_on_images_that_trained_its_backbone(job, data):
    save_held_out(job)
    finished_job(job, data, name="start", provenance={"recipe": {"keep": "last"}})
    assert calibrate(job, data, 0.9) is None


@pytest.mark.parametrize(
    "damage", [{"temperature": 0}, {"accept_threshold": "high"}, {"class_thresholds": [0.5]}]
)
def test_a_damaged_calibration_is_refused(job, data, damage):
    calibrate(job, data, 0.9)
    card = read_card(job / "model").to_json()
    card["calibration"] |= damage
    (job / "model/model.json").write_text(json.dumps(card))
    with pytest.raises(InputError, match="is damaged"):
        decisions(job)


def test_out_of_fold_logits_are_used_without_running_the_network(job, data, monkeypatch):
    save_held_out(job)
    monkeypatch.delattr(Scorer, "logits_and_embeddings")
    calibration = calibrate(job, data, 0.99)
    assert calibration.held_out_count == 500
    assert None not in (calibration.accept_threshold, calibration.unknown_threshold)


@pytest.mark.parametrize(
    "changes",
    [
        {"logits": np.zeros((500, 4))},
        {"logits": np.full((500, 3), np.nan)},
        {"labels": np.full(500, 3)},
        {"groups": np.arange(7)},
        {"labels": np.array([None] * 500)},
    ],
)
def test_held_out_outputs_that_do_not_fit_are_refused(job, data, changes):
    save_held_out(job, **changes)
    with pytest.raises(PixkilnError, match=r"held_out\.npz is damaged"):
        calibrate(job, data, 0.9)
    assert read_card(job / "model").calibration is None


def test_a_changed_or_missing_reference_is_refused(job, data):
    calibrate(job, data, 0.9)
    np.save(job / "model/reference.npy", np.ones((5, 12), np.float16))
    with pytest.raises(InputError, match="is not the file that"):
        decisions(job)
    (job / "model/reference.npy").unlink()
    with pytest.raises(InputError, match=r"has no reference\.npy"):
        decisions(job)


def test_a_network_gives_its_own_embedding_or_none_if_it_has_no_linear_layer():
    images = torch.rand(2, 3, 4, 4)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 4), torch.nn.Flatten())
    assert Embedder(network)(images)[1].shape == (2, 0)
    network.logits_and_embedding = lambda batch: (network(batch), batch.flatten(1))
    assert Embedder(network)(images)[1].shape == (2, 48)


def test_rows_have_the_decisions_of_python_and_more_unknown_images_are_drift(job, data, tmp_path):
    calibrate(job, data, 0.9)
    scores = evaluate_model(job / "model", data, TEST_SPLIT, Limits())
    (job / "model/scores.json").write_text(json.dumps(scores.as_dict()))
    model = resolve_model(str(job / "model"))

    result = predict(model, write(tmp_path / "new", IMAGES), tmp_path / "rows.csv")
    rows = rows_in(tmp_path / "rows.csv")
    assert [row["decision"] for row in rows] == decisions(job)
    assert rows[0]["labels"] == '["red"]'
    assert result.decisions == {"accept": 1, "review": 0, "unknown": 1}
    assert not any("unknown" in finding for finding in result.drift)

    write(tmp_path / "new", {f"{number}.png": stranger() for number in range(10)})
    report = predict_and_report(model, tmp_path / "new", tmp_path / "rows.csv")
    assert any("100% of the images are unknown" in finding for finding in report.result.drift)
    assert "| unknown | 10 (100.0%) |" in "\n".join(predictions_page(report, "model"))


@pytest.mark.full
def test_exports_give_the_calibrated_confidences_and_the_decisions(job, data, tmp_path):
    import onnxruntime

    model = job / "model"
    with pytest.raises(InputError, match="no decision to give"):
        exporting.export(model, "onnx", tmp_path / "copy.onnx", with_decision=True)
    calibrate(job, data, 0.9)
    for kind in ("onnx", "pt2"):
        exporting.export(model, kind, tmp_path / f"copy.{kind}", with_decision=True)
    exporting.export(model, "pt2", tmp_path / "plain.pt2")

    preprocessing = read_card(model).preprocessing
    pixels = np.stack([read_pixels(image, preprocessing) for image in IMAGES.values()])
    session = onnxruntime.InferenceSession(tmp_path / "copy.onnx")
    onnx = session.run(["probabilities", "decision"], {"pixels": pixels})
    pt2 = torch.export.load(tmp_path / "copy.pt2").module()(torch.tensor(pixels))
    plain = torch.export.load(tmp_path / "plain.pt2").module()(torch.tensor(pixels))
    expected = [item.confidence for item in Classifier.load(model).predict(IMAGES.values())]
    for probabilities, numbers in (onnx, pt2, (plain, pt2[1])):
        assert [max(row) for row in probabilities.tolist()] == pytest.approx(expected, abs=1e-4)
        assert [DECISIONS[number] for number in numbers] == ["accept", "unknown"]
