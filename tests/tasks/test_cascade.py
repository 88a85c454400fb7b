"""A first stage answers only where nothing is lost, and the model runs the same everywhere."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import CASCADE_FILE, read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.job import HELD_OUT_FILE
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.networks import dinov2
from pixkiln.tasks import TrainParameters
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.evaluation.evaluation import predict_unseen
from pixkiln.tasks.evaluation.exporting import export
from pixkiln.tasks.evaluation.heat_maps import Explainer
from pixkiln.tasks.evaluation.onnx_engine import load_engine
from tests.support.cascades import CLASSES, finished_probe, picture
from tests.support.constants import set_constants

NAMES = ("blue", "columns", "red", "rows", "green")
PICTURES = [picture(1000 + number, name) for number, name in enumerate(NAMES)]


@pytest.fixture(scope="module", autouse=True)
def _small_backbone_and_one_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        set_constants(patch, dinov2_depth=1, dinov2_pooled_blocks=(1,))
        patch.setenv("PIXKILN_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Half of its images have a colour, and the others stripes."""
    folder = tmp_path_factory.mktemp("job")
    data = finished_probe(folder, CLASSES)
    calibrate(folder, data, 0.95, tries_cascade=True)
    return folder, data


@pytest.fixture
def model(job):
    return job[0] / "model"


@pytest.fixture
def pixels(model):
    return np.stack([read_pixels(each, read_card(model).preprocessing) for each in PICTURES])


@pytest.fixture
def whole_images(monkeypatch):
    """The sizes of the batches that went through the second stage."""
    sizes = []
    features = dinov2.Dinov2.features

    def counting(network, images):
        sizes.append(len(images))
        return features(network, images)

    monkeypatch.setattr(dinov2.Dinov2, "features", counting)
    return sizes


def test_the_whole_network_sees_only_small_details_and_strangers(model, whole_images):
    assert 0.4 < read_card(model).cascade.early_share <= 0.51
    assert json.loads((model / "model.json").read_text())["format_version"] == 4
    *own, stranger = Classifier.load(model).predict(PICTURES)
    assert [(each.label, each.decision) for each in own] == [(name, "accept") for name in CLASSES]
    assert stranger.decision == "unknown"
    assert whole_images == [3]


def test_an_answer_does_not_depend_on_the_batch(model, pixels):
    engine = Engine(model)
    alone = np.concatenate([engine.outputs(image[None])[0] for image in pixels])
    assert np.allclose(engine.outputs(pixels)[0], alone, atol=1e-5)


def test_cached_scores_are_those_of_prediction(job, model, whole_images):
    folder, data = job
    predict_unseen(model, data, ("test",), Limits())
    assert 20 <= sum(whole_images) < 28
    whole_images.clear()
    scored = predict_unseen(model, data, ("test",), Limits()).values()
    assert not whole_images

    predicted = Classifier.load(model).predict(folder.glob("images/test/*/*"))
    expected = sorted(each.confidence for each in predicted)
    assert sorted(each.confidence for each in scored) == pytest.approx(expected, abs=1e-5)
    assert sorted(each.decision for each in scored) == sorted(each.decision for each in predicted)


def test_a_heat_map_explains_the_cascades_label(model, pixels):
    explanations = [Explainer(model).explain(image) for image in pixels[:2]]
    assert [(each.label, each.heat.shape) for each in explanations] == [
        ("blue", (12, 12)),
        ("columns", (12, 12)),
    ]


def test_a_new_target_accuracy_keeps_the_cascade_and_a_target_recall_is_refused(
    job, model, tmp_path
):
    folder, data = job
    shutil.copytree(folder, tmp_path / "job", ignore=shutil.ignore_patterns("images"))
    calibration = calibrate(tmp_path / "job", data, 0.9, tries_cascade=True)
    assert (calibration.target_accuracy, calibration.cascade) == (0.9, read_card(model).cascade)
    with pytest.raises(InputError, match="set fresh"):
        calibrate(tmp_path / "job", data, 0.9, {CLASSES[0]: 0.9})


@pytest.mark.parametrize(("classes", "images"), [(("columns", "rows"), 320), (("blue", "red"), 80)])
def test_small_details_and_small_datasets_get_no_cascade(tmp_path, classes, images):
    data = finished_probe(tmp_path, classes, images)
    assert calibrate(tmp_path, data, 0.95, tries_cascade=True).cascade is None
    assert not (tmp_path / "model" / CASCADE_FILE).exists()


@pytest.mark.parametrize("lacks_a_class", [False, True])
def test_a_single_fold_is_enough_if_it_has_every_class(job, tmp_path, lacks_a_class, monkeypatch):
    set_constants(monkeypatch, cascade_groups=100)
    folder = shutil.copytree(job[0], tmp_path / "job", ignore=shutil.ignore_patterns("images"))
    card = replace(read_card(folder / "model"), calibration=None)
    (folder / "model/model.json").write_text(json.dumps(card.to_json()))
    arrays = dict(np.load(folder / HELD_OUT_FILE))
    kept = (arrays["images"] < 200) & (arrays["labels"] >= lacks_a_class)
    arrays |= {key: arrays[key][kept] for key in ("logits", "labels", "images")}
    np.savez(folder / HELD_OUT_FILE, **arrays | {"folds": 0 * arrays["images"]})
    assert (calibrate(folder, job[1], 0.95, tries_cascade=True).cascade is None) == lacks_a_class


def test_a_changed_first_stage_is_refused(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / CASCADE_FILE).write_bytes(b"")
    with pytest.raises(InputError, match="is not the file that"):
        Classifier.load(copy)


def test_a_time_limit_or_a_target_recall_turns_it_off():
    def tries(**values):
        return TrainParameters(**values).tries_cascade

    assert tries()
    assert tries(time_limit_minutes=5, cascade=True)
    assert not (tries(time_limit_minutes=5) or tries(target_recall=["a=0.9"]))
    with pytest.raises(ValueError, match="target_recall"):
        tries(target_recall=["a=0.9"], cascade=True)


@pytest.mark.full
@pytest.mark.parametrize("runtime", ["opencv", "torch"])
def test_an_export_gives_the_answers_of_both_stages(model, pixels, tmp_path, runtime):
    path = tmp_path / "exported.pt2"
    kind = "pt2" if runtime == "torch" else "onnx"
    export(model, kind, path, with_decision=True, is_jpeg=False)

    def run(batch):
        if runtime == "torch":
            return [each.detach() for each in torch.export.load(path).module()(torch.tensor(batch))]
        network = cv2.dnn.readNetFromONNX(str(path))
        network.setInput(batch)
        return network.forward(["probabilities", "decision"])

    for batch in (pixels, pixels[:1]):  # The first stage answers for the whole of the second.
        probabilities, _, _, decisions, _ = Engine(model).outputs(batch)
        found = run(batch)
        assert np.allclose(found[0], probabilities, atol=1e-4)
        assert np.ravel(found[1]).tolist() == decisions.tolist()


@pytest.mark.full
def test_onnx_runtime_skips_the_second_stage_with_the_same_answers(model, pixels):
    engine = load_engine(model, read_card(model), 1)
    for batch in (pixels, pixels[:1]):
        for found, expected in zip(
            engine.top_k(batch, 4), Engine(model).top_k(batch, 4), strict=True
        ):
            assert (found.label_indices, found.decision) == (
                expected.label_indices,
                expected.decision,
            )
            assert found.confidences == pytest.approx(expected.confidences, abs=1e-4)
