"""Prediction on a CPU runs a cached ONNX copy of the model, which must agree with torch."""

import errno
import json
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import Calibration, read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.model.reference import write_reference
from pixkiln.tasks.evaluation.onnx_engine import load_engine
from pixkiln.tasks.evaluation.scorer import Scorer
from tests.support.calibrated import swatch
from tests.support.models import make_model

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
PIXELS = np.random.default_rng(0).integers(0, 256, (9, 16, 16, 3), np.uint8)
PIXELS //= np.arange(1, 10, dtype=np.uint8)[:, None, None, None]


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model")


def engine_of(model):
    return load_engine(model, read_card(model), 1)


def calibrate_to_give_every_decision(model, *, multi_label):
    def store(calibration):
        card = replace(read_card(model), multi_label=multi_label, calibration=calibration)
        write_json(model / "model.json", card.to_json())

    plain = Calibration(
        temperature=0.05, target_accuracy=0.9, accept_threshold=None, held_out_count=9
    )
    store(plain)
    engine = Engine(model)
    _, embeddings = engine.logits_and_embeddings(PIXELS)
    directions = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    similarities = np.sort((directions @ directions[:3].T).mean(1))
    certainties = np.sort(engine.outputs(PIXELS)[2])
    calibration = replace(
        plain,
        accept_threshold=float(certainties[4:6].mean()),
        unknown_threshold=float(similarities[:2].mean()),
        reference_sha256=write_reference(model, directions[:3].astype(np.float16)),
    )
    store(calibration)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_engine_agrees_with_torch_whatever_the_batch(model, multi_label):
    calibrate_to_give_every_decision(model, multi_label=multi_label)
    expected = Engine(model).top_k(PIXELS, 3)
    assert {result.decision for result in expected} == {"accept", "review", "unknown"}
    engine = engine_of(model)
    alone = [engine.top_k(pixels[None], 3)[0] for pixels in PIXELS]
    for found in (engine.top_k(PIXELS, 3), alone):
        for result, wanted in zip(found, expected, strict=True):
            assert result.class_indices == wanted.class_indices
            assert result.label_indices == wanted.label_indices
            assert result.decision == wanted.decision
            assert result.confidences == pytest.approx(wanted.confidences, abs=1e-5)


def test_a_damaged_copy_is_rebuilt_and_damaged_weights_are_refused(model, home):
    expected = engine_of(model).top_k(PIXELS, 1)
    (copy,) = home.glob("cache/engines/*/model.onnx")
    copy.write_bytes(b"")
    assert engine_of(model).top_k(PIXELS, 1) == expected
    (model / "weights.pt").write_bytes(b"")
    with pytest.raises(InputError, match=r"weights\.pt is damaged"):
        engine_of(model)


@pytest.mark.parametrize("fault", ["cannot be converted", "differs"])
def test_torch_runs_a_model_whose_copy_is_unusable(model, monkeypatch, run_log, fault):
    if fault == "cannot be converted":
        monkeypatch.setattr("torch.export.export", Mock(side_effect=NotImplementedError("No op")))
    else:
        monkeypatch.setattr(
            "onnxruntime.InferenceSession.run",
            lambda _, __, inputs: [np.zeros((len(inputs["pixels"]), 3))],
        )
    for _ in range(2):
        scorer = Scorer(model, allows_onnx=True)
        ((_, found),) = scorer.score([PIXELS], lambda pixels: (None, pixels), top_k=1, threads=1)
        assert found == Engine(model).top_k(PIXELS, 1)
    assert sum("so torch does" in line for line in run_log) == 1


def test_a_full_disk_leaves_the_model_to_torch_until_there_is_space(model, monkeypatch, run_log):
    with monkeypatch.context() as patch:
        patch.setattr("torch.export.export", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        assert engine_of(model) is None
    assert "No space" in run_log[-1]
    assert engine_of(model)


def test_one_image_from_the_command_line_imports_no_heavy_library(model, tmp_path):
    image = tmp_path / "red.png"
    image.write_bytes(swatch(0, "red"))
    assert engine_of(model)
    script = (
        "import sys; from pixkiln.deployments.cli.app import main; main(); "
        "print({'torch', 'prefect', 'mlflow'} & set(sys.modules), file=sys.stderr)"
    )
    command = [sys.executable, "-c", script, "predict", image, "--model", model, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stderr.strip() == "set()"
    (row,) = json.loads(process.stdout)["predictions"]
    (expected,) = Classifier.load(model).predict(image)
    assert row["confidence"] == pytest.approx(expected.confidence, abs=1e-5)
