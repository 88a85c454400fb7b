"""Which GPUs the scorer takes, and what it does when one cannot be used. The GPUs are pretend."""

import os
import time

import numpy as np
import pytest
import torch

from pixkiln.model_zoo.model.engine import Engine, default_device
from pixkiln.model_zoo.node import gpus as node_gpus
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.config.targets.base import LocalTarget
from pixkiln.tasks.evaluation import scorer
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.evaluation.evaluation import TEST_SPLIT, evaluate_model
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.runtime import machine
from tests.support.calibrated import finished_job, swatch_dataset
from tests.support.constants import set_constants
from tests.support.models import make_model
from tests.support.predictions import without_onnx

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 16, 16, 3), np.uint8)


@pytest.fixture(autouse=True)
def driver(home, tmp_path, monkeypatch):
    monkeypatch.setattr(node_gpus, "LOCK_FOLDER", tmp_path)
    set_constants(monkeypatch, gpu_driver_files=[tmp_path])


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model")


def score(model):
    scored = Scorer(model).score(PIXELS, lambda pixels: (None, pixels), top_k=1, threads=2)
    return [result.confidences[0] for _, results in scored for result in results]


@pytest.mark.parametrize("label_sets", [[("red",), ("blue",)], [("red",), ("green", "blue")]])
def test_a_model_is_calibrated_and_scored_on_a_gpu(gpus, tmp_path, label_sets):
    data = swatch_dataset(tmp_path / "swatches", (*label_sets, ("green",)), each=60)
    job = finished_job(tmp_path / "job", data, views="mirror")
    assert calibrate(job, data, 0.7).unknown_threshold
    scores = evaluate_model(job / "model", data, TEST_SPLIT, Limits())
    assert scores.accuracy == 1
    assert scores.accepted_share > 0.5
    assert gpus.contexts == {0, 1}


def test_scoring_uses_every_free_gpu_and_keeps_training_off_them(gpus, model):
    scored = Scorer(model).score(PIXELS, lambda pixels: (None, pixels), top_k=1, threads=2)
    next(scored)
    assert node_gpus.reserve(node_gpus.list_uuids(), 1) is None
    assert len(list(scored)) == 3
    assert gpus.contexts == {0, 1}
    for descriptor in node_gpus.reserve(node_gpus.list_uuids(), 2).values():
        os.close(descriptor)


@pytest.mark.parametrize(("held", "used"), [(1, {1}), (2, set())])
def test_a_gpu_that_a_training_job_holds_is_left_alone(gpus, model, run_log, held, used):
    locks = node_gpus.reserve(node_gpus.list_uuids(), held)
    assert len(score(model)) == 20
    assert gpus.contexts == used
    assert "A training job holds GPU 0" in run_log[0]
    for descriptor in locks.values():
        os.close(descriptor)


def test_scoring_keeps_to_the_targets_visible_devices(gpus, model, monkeypatch):
    def visible_gpus(variables):
        return [f"GPU-pretend-{variables['CUDA_VISIBLE_DEVICES']}"]

    monkeypatch.setattr(machine, "visible_gpus", visible_gpus)
    with scorer.scoring_on(LocalTarget(env={"CUDA_VISIBLE_DEVICES": "1"})):
        score(model)
    assert gpus.contexts == {1}


def test_the_cpu_takes_over_when_a_gpu_has_no_memory_left(gpus, model, monkeypatch, run_log):
    top_k = Engine.top_k

    def fail_on_gpu(engine, *arguments):
        if engine.device.type == "cuda":
            raise torch.OutOfMemoryError
        return top_k(engine, *arguments)

    expected = score(model)
    monkeypatch.setattr(Engine, "top_k", fail_on_gpu)
    assert score(model) == pytest.approx(expected, abs=0.01)
    assert "no memory left" in run_log[0]


@pytest.mark.parametrize(
    ("module", "function", "error"),
    [
        (torch.cuda, "get_device_properties", "The NVIDIA driver on your system is too old"),
        (torch, "ones", "CUDA error: no kernel image is available for execution on the device"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(
    gpus, monkeypatch, run_log, module, function, error
):
    def fail(*_, **__):
        raise RuntimeError(f"{error}\nCompile with TORCH_USE_CUDA_DSA.")

    monkeypatch.setattr(module, function, fail)
    with scorer.reserved_gpus() as found:
        assert found == []
    assert f"{error}. Check that" in run_log[0]


@pytest.mark.parametrize(
    ("program", "usable", "warning"),
    [
        ("""print('{"GPU-a": "V100: no kernel", "GPU-b": null}')""", ["GPU-b"], "V100: no kernel"),
        ("raise RuntimeError('The driver is too old')", [], "The driver is too old"),
    ],
)
def test_the_check_before_training_reports_its_errors(
    tmp_path, monkeypatch, run_log, program, usable, warning
):
    (tmp_path / "check.py").write_text(program)
    monkeypatch.setattr(node_gpus, "__name__", "check")
    assert machine.visible_gpus({"PYTHONPATH": str(tmp_path)}) == usable
    assert warning in run_log[0]


def test_a_gpu_that_another_job_fills_still_counts_for_training(tmp_path, monkeypatch):
    (tmp_path / "check.py").write_text("""print('{"GPU-a": "A100: CUDA error: out of memory"}')""")
    monkeypatch.setattr(node_gpus, "__name__", "check")
    assert machine.visible_gpus({"PYTHONPATH": str(tmp_path)}) == ["GPU-a"]


def test_the_check_before_training_leaves_another_jobs_gpu_alone(gpus):
    locks = node_gpus.reserve(node_gpus.list_uuids(), 1)
    assert list(node_gpus.errors_by_uuid().values()) == [None, None]
    assert gpus.contexts == {1}
    node_gpus.release(locks)


def test_a_mig_slice_has_its_own_prefix(gpus):
    gpus.name = "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    assert node_gpus.list_uuids() == ["MIG-pretend-0", "MIG-pretend-1"]


def test_many_threads_put_few_batches_on_a_gpu_at_once(gpus, model):
    running = []

    def count_running(engine, _):
        running.append(engine)
        time.sleep(0.05)
        at_once = running.count(engine)
        running.remove(engine)
        return at_once

    results = Scorer(model).run(range(16), lambda _: (None, PIXELS[0]), count_running, threads=16)
    assert max(at_once for _, at_once in results) <= 2


def test_a_classifier_takes_the_cpu_if_the_gpu_runs_no_kernel(gpus, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no kernel image is available")

    assert default_device() == "cuda"
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(UserWarning, match="no kernel image"):
        assert default_device() == "cpu"


def test_hidden_gpus_leave_the_fast_path_for_cpus_open(gpus, model, monkeypatch):
    def tries_onnx():
        with without_onnx() as load_engine:
            scoring = Scorer(model, allows_onnx=True)
            scoring.score(PIXELS, lambda pixels: (None, pixels), top_k=1, threads=1)
        return load_engine.called

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not tries_onnx()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert tries_onnx()
