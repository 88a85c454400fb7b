"""Exported models predict as the original does."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import vision_transformer

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.tasks.evaluation import exporting
from tests.support.constants import set_constants
from tests.support.exports import onnx_predictions
from tests.support.images import picture
from tests.support.models import make_model

pytestmark = pytest.mark.full  # Importing torch's exporter alone takes several seconds.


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
    ],
)
def test_exports_predict_as_the_original(tmp_path, network, views):
    model = make_model(tmp_path / "model", network=network, size=32, views=views)
    images = [picture(0), picture(1, "blue", side=50), Image.new("RGB", (9, 70), "teal")]
    expected = [prediction.confidence for prediction in Classifier.load(model).predict(images)]
    for kind in ("onnx", "pt2", "folder"):
        assert exporting.export(model, kind, tmp_path / f"copy.{kind}") < 1e-4
    assert onnx_predictions(tmp_path / "copy.onnx", images)[1] == pytest.approx(expected, abs=1e-4)
    extra = {"model.json": ""}
    program = torch.export.load(tmp_path / "copy.pt2", extra_files=extra).module()
    pixels = np.stack([read_pixels(image, Preprocessing(size=32)) for image in images])
    confidences = program(torch.tensor(pixels)).max(1).values
    assert confidences.tolist() == pytest.approx(expected, abs=1e-4)
    assert json.loads(extra["model.json"])["classes"] == ["a", "b", "c"]


def test_an_export_that_predicts_otherwise_is_not_kept(tmp_path, monkeypatch):
    load = torch.export.load

    def load_flipped(file):
        program = load(file).module()
        return SimpleNamespace(module=lambda: lambda pixels: program(pixels).flip(1))

    monkeypatch.setattr(torch.export, "load", load_flipped)
    with pytest.raises(PixkilnError, match="differs from the original"):
        exporting.export(make_model(tmp_path / "model"), "pt2", tmp_path / "copy.pt2")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
