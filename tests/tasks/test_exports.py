"""Exported models predict as the original does."""

import io
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.models import vision_transformer

from pixkiln.model_zoo import Classifier, read_image
from pixkiln.model_zoo.card import DECISIONS, DECODER_VERSION, Preprocessing
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.evaluation import exporting
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.evaluation.onnx_resize import resizer
from pixkiln.tasks.evaluation.onnx_session import open_session
from tests.support.calibrated import CLASSES, finished_job, stranger, tinted, tinted_files
from tests.support.commands import command_json, run_command
from tests.support.constants import set_constants
from tests.support.data import look
from tests.support.exports import onnx_predictions, opencv_outputs
from tests.support.images import picture, write
from tests.support.models import make_model

pytestmark = pytest.mark.full  # Importing torch's exporter alone takes several seconds.


def photo(height, width, file_format):
    """It has fine detail in its brightness, which each way of resizing blurs differently."""
    rng = np.random.default_rng(0)
    colours = Image.fromarray(rng.integers(60, 190, (2, 2, 3), np.uint8)).resize((width, height))
    blocks = Image.fromarray(rng.integers(0, 100, (40, 40), np.uint8)).resize((width, height), 0)
    content = io.BytesIO()
    Image.fromarray(colours + np.asarray(blocks)[..., None] - 50).save(content, file_format)
    return content.getvalue()


@pytest.fixture
def shallow_transformers(monkeypatch):
    """An export's time grows with the number of blocks, which are all alike."""
    encoder = vision_transformer.Encoder
    monkeypatch.setattr(vision_transformer, "Encoder", lambda n, _, *rest: encoder(n, 2, *rest))
    set_constants(monkeypatch, dinov2_depth=2, dinov2_pooled_blocks=(1, 2))


@pytest.mark.usefixtures("shallow_transformers")
@pytest.mark.parametrize(
    ("network", "views"),
    [
        ("sprint_net", "mirror_shift"),
        ("resnet18", "plain"),
        ("vit_b_32", "plain"),
        ("dinov2_small", "plain"),
        ("convnext_atto", "turns"),
        ("resnet18_local", "plain"),
        ("mobilenet_v3_pooled", "plain"),
    ],
)
def test_exports_predict_as_the_original(tmp_path, network, views):
    model = make_model(tmp_path / "model", network=network, size=32, views=views)
    images = [picture(0), picture(1, "blue", side=50), photo(9, 70, "PNG")]
    expected = [prediction.confidence for prediction in Classifier.load(model).predict(images)]
    for kind in ("onnx", "pt2", "folder"):
        assert exporting.export(model, kind, tmp_path / f"copy.{kind}", is_jpeg=False) < 1e-4
    for graph_resizes in (False, True):
        _, found = onnx_predictions(tmp_path / "copy.onnx", images, graph_resizes=graph_resizes)
        assert found == pytest.approx(expected, abs=1e-4)
    extra = {"model.json": ""}
    program = torch.export.load(tmp_path / "copy.pt2", extra_files=extra).module()
    pixels = np.stack([read_pixels(image, Preprocessing(size=32)) for image in images])
    confidences = program(torch.tensor(pixels)).max(1).values
    assert confidences.tolist() == pytest.approx(expected, abs=1e-4)
    assert json.loads(extra["model.json"])["classes"] == ["a", "b", "c"]
    if network != "vit_b_32":
        (probabilities,) = opencv_outputs(tmp_path / "copy.onnx", pixels)
        assert probabilities.max(1) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_the_graph_resizes_as_predict_does(file_format):
    """The JPEG decoder halves the larger of these one, two and three times."""
    opset = [onnx.helper.make_opsetid("", 18)]
    network = onnx.helper.make_model(onnx.GraphProto(), ir_version=10, opset_imports=opset)
    for size in ((1, 1), (32, 32), (20, 63), (64, 64), (171, 65), (130, 255), (701, 515)):
        content = photo(*size, file_format)
        pixels = np.asarray(read_image(content))[None]
        expected = read_pixels(content, Preprocessing(size=32)).astype(float)
        for input_size in (None, size):
            model = resizer(network, 32, input_size, is_jpeg=file_format == "JPEG")
            (found,) = open_session(model.SerializeToString()).run(None, {"pixels": pixels})
            assert np.abs(found - expected).mean() < (1 if min(size) >= 64 else 0.05)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_the_manuals_own_resizing_gives_the_very_pixels_of_predict(file_format):
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"resize it yourself:\s+```python\n(.*?)```", manual, re.DOTALL)
    for size in ((20, 63), (171, 65), (701, 515)):
        content = photo(*size, file_format)
        names = {"np": np, "Image": Image, "ImageOps": ImageOps, "file": io.BytesIO(content)}
        names["card"] = {"preprocessing": {"size": 32}}
        exec(code.replace('"tile.jpg"', "file"), names)
        preprocessing = Preprocessing(size=32, decoder_version=DECODER_VERSION)
        assert np.array_equal(names["pixels"], read_pixels(content, preprocessing))


def test_an_export_gives_the_labels_of_a_target_recall_also_in_opencv(tmp_path, home):
    """opencv/opencv 22356: a model that exports and then does not load."""
    data = build_dataset(look(write(tmp_path / "data", tinted_files())))
    model = finished_job(tmp_path / "job", data, views="mirror") / "model"
    calibrate(model.parent, data, 0.8, {"red": 0.9})
    files = [tinted(0, 20), tinted(9000, 90), tinted(1, 200), stranger()]
    large = [read_image(file).resize((70, 50)) for file in files]
    expected = Classifier.load(model).predict(large)
    assert [each.label for each in expected[:3]] == ["green", "red", "red"]
    assert {each.decision for each in expected} == set(DECISIONS)

    command = "export", "--model", model, "--output", tmp_path / "copy.onnx"
    assert command_json(*command, "--input-size", 50, 70, "--with-decision")["jpeg"] is False
    names = ("probabilities", "decision", "label")
    probabilities, *numbers = opencv_outputs(tmp_path / "copy.onnx", np.stack(large), names)
    for row, decision, label, wanted in zip(
        probabilities, *map(np.ravel, numbers), expected, strict=True
    ):
        assert (CLASSES[int(label)], DECISIONS[int(decision)]) == (wanted.label, wanted.decision)
        assert row[int(label)] == pytest.approx(wanted.confidence, abs=0.005)

    assert "use its output label" in run_command(*command).stdout
    assert onnx_predictions(tmp_path / "copy.onnx", files[:3])[0] == ["green", "red", "red"]
    refused = run_command(*command, "--format", "pt2", "--jpeg", status=2)
    assert "Only an ONNX file resizes" in refused.stderr


def test_an_export_that_predicts_otherwise_is_not_kept(tmp_path, monkeypatch):
    load = torch.export.load

    def load_flipped(file):
        program = load(file).module()
        return SimpleNamespace(module=lambda: lambda pixels: program(pixels).flip(1))

    monkeypatch.setattr(torch.export, "load", load_flipped)
    with pytest.raises(PixkilnError, match="differs from the original"):
        exporting.export(make_model(tmp_path / "model"), "pt2", tmp_path / "copy.pt2")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
