"""A class with few images is not `unknown`, and unrelated images still are."""

import numpy as np
import pytest
import torch

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.model.reference import cosine_similarities, mean_of_nearest
from pixkiln.model_zoo.probe.sampling import covering_sample, rarest_classes
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.evaluation import exporting
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.evaluation.held_out import Embeddings
from pixkiln.tasks.evaluation.unknown import fit_unknown
from tests.support.calibrated import finished_job, stranger, swatch
from tests.support.data import look
from tests.support.images import write

WIDTH = 64
SPLITS = ("train", "train", "train", "val", "test")


def draw(label, count, spread=0.06):
    """Each class lies around an axis of its own."""
    rng = np.random.default_rng([label, count])
    return (np.eye(WIDTH)[label] + spread * rng.normal(size=(count, WIDTH))).astype(np.float32)


def training(*classes):
    labels = np.repeat(np.arange(len(classes)), list(map(len, classes)))
    return Embeddings(np.concatenate(classes), np.arange(len(labels)), labels)


def unknown_share(vectors, reference, threshold):
    similarities = cosine_similarities(torch.from_numpy(vectors), reference.float())
    return float((mean_of_nearest(similarities) < threshold).float().mean())


@pytest.mark.parametrize(("count", "copies"), [(1, 1), (2, 1), (3, 1), (10, 1), (1, 8), (60, 1)])
def test_a_small_class_that_varies_more_than_the_others_is_known(count, copies):
    rare = draw(2, count, spread=0.1).repeat(copies, 0)
    images = training(draw(0, 1000), draw(1, 1000), rare)
    images.groups[-len(rare) :] = 2000 + np.arange(count).repeat(copies)
    without_classes = fit_unknown(images._replace(classes=None), None, 3000)
    fitted = fit_unknown(images, None, 3000)
    new = draw(2, 500, spread=0.1)
    assert unknown_share(new, *without_classes) > 0.1
    assert unknown_share(new, *fitted) < 0.05
    assert unknown_share(draw(0, 500), *fitted) <= unknown_share(draw(0, 500), *without_classes)
    assert unknown_share(draw(3, 500), *fitted) > 0.99


def test_classes_that_the_threshold_suits_add_nothing_to_the_reference():
    images = training(draw(0, 500), draw(1, 500), draw(2, 20, spread=0.03))
    assert len(fit_unknown(images, None, 2000)[0]) == 1020


def test_validation_images_show_that_a_network_has_memorized_a_class():
    images = training(draw(0, 500), draw(1, 30, spread=0.04))
    validation = training(draw(0, 400), draw(1, 3, spread=0.12))
    validation = validation._replace(groups=validation.groups + 1000)
    new = draw(1, 500, spread=0.12)
    assert unknown_share(new, *fit_unknown(images, None, 1000)) > 0.5
    assert unknown_share(new, *fit_unknown(images, validation, 1000)) < 0.05


def test_a_rare_class_is_sampled_among_more_sets_of_labels_than_the_sample_has_images():
    targets = (np.arange(2049)[:, None] >> np.arange(12) & 1).astype(bool)
    labels = np.append(np.arange(2048).repeat(3), [2048, 2048])
    classes = rarest_classes(labels, targets)[labels]
    assert (classes[0], classes[-1]) == (12, 11)
    assert {len(labels) - 2, len(labels) - 1} <= set(covering_sample(classes, 100))


def test_the_rarest_of_more_classes_than_the_sample_has_images_is_sampled():
    labels = np.append(np.arange(200).repeat(20), 200)
    assert 200 in labels[covering_sample(labels, 50)]


def calibrated_with_one_red_image(folder, *, multi_label):
    rare = ("red", "green") if multi_label else ("red",)
    files = {f"train/{name}/rare.png": swatch(500, *rare) for name in rare}
    for number in range(500):
        colour, split = ("blue", "green")[number % 2], SPLITS[number % 5]
        files[f"{split}/{colour}/{number}.png"] = swatch(number, colour)
    data = build_dataset(look(write(folder / "data", files), multi_label=multi_label))
    calibrate(finished_job(folder / "job", data), data, 0.9)
    return folder / "job/model", [*(swatch(600 + seed, *rare) for seed in range(5)), stranger()]


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("multi_label", [False, True])
def test_a_model_knows_a_class_from_one_image_and_keeps_its_format(tmp_path, multi_label):
    model, images = calibrated_with_one_red_image(tmp_path, multi_label=multi_label)
    is_unknown = [each.decision == "unknown" for each in Classifier.load(model).predict(images)]
    assert is_unknown == [False] * 5 + [True]
    assert read_card(model).to_json()["format_version"] == 2


@pytest.mark.full
@pytest.mark.usefixtures("home")
def test_an_export_knows_the_rare_class_too(tmp_path):
    import cv2
    import onnxruntime

    model, images = calibrated_with_one_red_image(tmp_path, multi_label=False)
    path = tmp_path / "model.onnx"
    exporting.export(model, "onnx", path, with_decision=True)
    pixels = np.stack([read_pixels(image, read_card(model).preprocessing) for image in images])
    [found] = onnxruntime.InferenceSession(path).run(["decision"], {"pixels": pixels})
    assert (found == 2).tolist() == [False] * 5 + [True]
    network = cv2.dnn.readNetFromONNX(str(path))
    for image, expected in zip(pixels, found, strict=True):
        network.setInput(image[None])
        assert network.forward("decision").item() == expected
