"""One value range for a dataset of deep images: found on training images, and kept by the model."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from pixkiln.deployments.cli.app import app
from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import ModelCard, Preprocessing, read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.images.samples import Spread
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Limits, Settings
from pixkiln.tasks.data.pixels import check_model_has_range, find_value_range
from pixkiln.tasks.data.prepared import build_dataset, load_images
from pixkiln.tasks.jobs.staging import job_settings
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.plan import make_plan
from tests.support.data import look
from tests.support.images import colours, deep_images, encode, write
from tests.support.models import make_model
from tests.support.tiffs import tiff

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def files():
    return deep_images(prefix="train/") | deep_images(prefix="test/", first=100, each=4)


@pytest.fixture
def folder(tmp_path, files):
    return write(tmp_path / "data", files)


def pixels_of(data, preprocessing):
    """The test images as a model with this preprocessing is scored on them."""
    images, _ = load_images(data, ("test",), preprocessing, Limits())
    return sorted(image.tobytes() for image in images.take(np.arange(len(images))))


def test_ten_bits_in_a_16_bit_file_get_contrast_and_keep_their_brightness(folder):
    """ultralytics/yolov5 issue 8481"""
    data = build_dataset(look(folder))
    assert data.preprocessing.value_range == (96, 928)
    images, _ = load_images(data, ("test",), data.preprocessing, Limits())
    brightness = images.take(np.arange(len(images))).mean(axis=(1, 2, 3))
    bright = images.labels == data.classes.index("bright")
    assert brightness[~bright].max() < 60 and brightness[bright].min() > 190


def test_held_out_images_do_not_choose_the_range(folder):
    glare = {f"{split}/bright/glare{n}.png" for split in ("val", "test") for n in range(9)}
    for number, name in enumerate(sorted(glare)):
        samples = np.linspace(1000, 1500 + number, 256).astype(np.uint16).reshape(16, 16)
        write(folder, {name: encode(Image.fromarray(samples))})
    scan = look(folder)
    assert scan.preprocessing.value_range == (96, 928)
    assert "18 image(s) become nearly blank in the value range 96 to 928" in str(scan.findings)


@pytest.mark.parametrize(
    ("spreads", "expected"),
    [
        ([Spread(0, 5, 1000, 1023)] * 30, (0, 1024)),
        ([Spread(0, 5, 1000, 65535)] * 30, (0, 1024)),
        ([Spread(0, 5, 1000, 1023)] * 30 + [Spread(*[65535] * 4)], (0, 1024)),
        ([Spread(0, 5, 1000, 1023)] * 300 + [Spread(0, 900, 2000, 2047)], (0, 2048)),
        ([Spread(29000, 29100, 30900, 31000)], (28992, 31040)),
        ([Spread(-0.2, -0.1, 0.7, 0.8)], (-0.25, 0.8125)),
        ([Spread(0, 0, 0, 4000)] * 30, (0, 4096)),
        ([Spread(7, 7, 7, 7)], (7, 14)),
    ],
    ids=[
        "all",
        "hot pixels",
        "one white frame",
        "a rare class",
        "heat",
        "floats",
        "sparse",
        "flat",
    ],
)
def test_the_range_covers_all_values_but_outliers(spreads, expected):
    assert find_value_range(spreads) == expected


def test_each_range_has_its_own_pixels_and_only_deep_images_are_decoded_again(folder):
    write(folder, colours(("dark",), each=5, prefix="train/8bit-"))
    assert [look(folder).decoded for _ in range(2)] == [37, 0]
    given = look(folder, value_range=(0, 4095))
    assert (given.preprocessing.value_range, given.decoded) == ((0, 4095), 32)
    write(folder, deep_images(prefix="train/", first=200, each=1))
    assert look(folder).decoded == 2


def test_each_model_is_scored_with_its_own_range_and_decoder(folder, files):
    """The gate compares a new model with a champion of another range, or of the first release."""
    data = build_dataset(look(folder))
    other_range = replace(data.preprocessing, value_range=(0.0, 4095.0))
    results = []
    for preprocessing in (data.preprocessing, other_range, Preprocessing(size=16)):
        tested = [content for name, content in files.items() if name.startswith("test/")]
        predicted = sorted(read_pixels(content, preprocessing).tobytes() for content in tested)
        assert pixels_of(data, preprocessing) == predicted
        results.append(max(map(max, predicted)))
    assert results == [246, 56, 3]


def test_evaluating_a_released_model_does_not_hide_the_range_from_a_later_training(folder):
    scan = look(folder, scan_options={"for_trained_model": True})
    assert scan.preprocessing == Preprocessing(size=16)
    assert "32 image(s) are deeper than 8 bits" in scan.findings.warnings[0]
    assert look(folder).preprocessing.value_range == (96, 928)


@pytest.mark.parametrize(
    ("start", "expected"),
    [((0, 1023), (0, 1023)), ((0, 65535), (96, 928)), ((0, 1), (96, 928)), (None, (96, 928))],
)
def test_a_warm_start_keeps_its_range_if_that_suits_the_images(folder, run_log, start, expected):
    scan = look(folder, scan_options={"start_range": start})
    assert scan.preprocessing.value_range == expected
    assert any("does not suit" in line for line in run_log) == (start not in (None, expected))


def test_the_new_model_and_its_job_store_the_range_whatever_it_starts_from(folder, tmp_path):
    start = make_model(tmp_path / "start")
    size = read_card(start).preprocessing.size
    data = build_dataset(look(folder, size))
    chooser = RecipeChooser(TrainParameters().model_spec(), Settings(), read_card(start))
    plan = make_plan(chooser, data, start, gpu=False)
    stored = ModelCard.from_json(json.loads(json.dumps(plan.card.to_json())))
    assert stored.preprocessing.decoding == (size, 2, (96, 928))
    assert job_settings("name", plan, data)["value_range"] == [96, 928]


def test_a_classifier_applies_its_stored_range(tmp_path):
    model = make_model(tmp_path)
    card = json.loads((model / "model.json").read_text())
    card["preprocessing"] |= {"value_range": [-1000, 20], "decoder_version": 2}
    (model / "model.json").write_text(json.dumps(card))
    grey = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    classifier = Classifier.load(model)
    deep = tiff(grey.astype(np.int16) * 4 - 1000)
    assert classifier.predict(deep) == classifier.predict(Image.fromarray(grey))


def test_pages_and_bands_that_are_left_out_get_a_warning(folder):
    stack = np.random.default_rng(0).integers(100, 900, (5, 16, 16), np.uint16)
    bands = tiff(stack, planarconfig="separate")
    write(folder, {"train/dark/stack.tif": tiff(stack), "train/dark/bands.tif": bands})
    pages_warning, bands_warning = look(folder).findings.warnings
    assert "several pages, and only the first is used: train/dark/stack.tif" in pages_warning
    assert "bands that are not used" in bands_warning and "bands.tif" in bands_warning


def test_inspect_takes_a_negative_range_and_shows_it(folder, capsys):
    arguments = ["inspect", "--value-range", "-100", "4e2", str(folder), "--json"]
    app(arguments, result_action="return_value")
    summary = json.loads(capsys.readouterr().out)
    assert summary["value_range"] == [-100, 400]
    assert any("nearly blank" in warning for warning in summary["warnings"])


def test_a_range_that_cannot_apply_is_refused():
    with pytest.raises(InputError, match="lower value first"):
        validate_model(TrainParameters, {"value_range": [5, 5]})
    check_model_has_range("tiles", (0, 1023), (0, 1023))
    with pytest.raises(InputError, match="tiles was trained with the value range 0 to 1023"):
        check_model_has_range("tiles", (0, 1023), (0, 255))
