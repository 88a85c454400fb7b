"""These need only torch and pytest: `PYTHONPATH=.src pytest --noconftest` and this file."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.stopping import StopRequest
from pixkiln.model_zoo.trainer import ddp, loop, progress
from pixkiln.model_zoo.trainer.session import Session
from pixkiln.tasks.evaluation.heat_maps import Explainer
from tests.support.jobs import (
    StopAfter,
    change_card,
    events_in,
    make_job,
    make_multi_label,
    result,
    train_in_process,
    train_ranks,
)
from tests.support.models import make_cascade, make_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TRAINED_BY_STEPS = [name for name, recipe in RECIPES.items() if not recipe.probe]
ON_GPU = {"size": 32, "epochs": 20, "job": {"use_gpu": True}}


@pytest.fixture(params=["resident", "prefetched"])
def data_path(request, monkeypatch):
    """The images stay on the GPU, unless it seems to have no free memory."""
    if request.param == "prefetched":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("recipe", TRAINED_BY_STEPS)
def test_it_learns_and_resumes(tmp_path, monkeypatch, data_path, recipe, precision):
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)
    make_job(tmp_path, recipe, precision=precision, **ON_GPU)
    assert train_in_process(tmp_path, StopAfter(5)) is None
    assert train_in_process(tmp_path)["validation"]["accuracy"] > 0.9


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("recipe", TRAINED_BY_STEPS)
def test_a_step_never_waits_for_the_device(tmp_path, data_path, recipe, precision):
    make_job(tmp_path, recipe, precision=precision, accumulation=2, **ON_GPU)
    trainer = loop.Trainer(Session(tmp_path, StopRequest()))
    first = trainer._learner.step(0, trainer._inputs.train)  # It uploads the epoch's order.
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = trainer._learner.step(1, trainer._inputs.train)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert first.isfinite().all()
    assert second.isfinite().all()


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("head_only", [True, False])
@pytest.mark.parametrize("recipe", ["probe", "local_features"])
def test_a_probe_learns_and_resumes(tmp_path, recipe, precision, head_only):
    make_job(tmp_path, recipe, precision=precision, head_only=head_only, **ON_GPU)
    assert train_in_process(tmp_path, StopAfter(0)) is None
    assert train_in_process(tmp_path)["validation"]["accuracy"] > 0.9


@pytest.mark.parametrize("threshold", ["_MIN_SECONDS_FOR_INDUCTOR", "_MIN_SECONDS_FOR_CUDA_GRAPHS"])
def test_a_long_run_compiles_into_cuda_graphs(tmp_path, monkeypatch, threshold):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(ddp, threshold, 0)
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)
    assert train_in_process(make_job(tmp_path, **ON_GPU))["validation"]["accuracy"] > 0.9
    assert counters["aot_autograd"]["ok"]
    assert counters["frames"]["ok"] == counters["frames"]["total"]
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_run_reports_how_busy_the_gpu_was(tmp_path, capfd):
    train_in_process(make_job(tmp_path, **ON_GPU | {"epochs": 200}))
    points = events_in(capfd.readouterr().out, "metrics")
    assert any(point["values"].get("gpu_busy") for point in points)


@pytest.mark.parametrize("recipe", ["resnet", "probe", "compact", "convnet", "local_features"])
def test_a_gpu_predicts_what_a_cpu_predicts(tmp_path, recipe):
    train_in_process(make_job(tmp_path, recipe, **ON_GPU))
    pixels = np.fromfile(tmp_path / "pixels", np.uint8).reshape(-1, 32, 32, 3)
    on_gpu = Engine(tmp_path / "model").outputs(pixels)[0]
    on_cpu = Engine(tmp_path / "model", device="cpu").outputs(pixels)[0]
    assert np.abs(on_gpu - on_cpu).max() < 0.02


@pytest.mark.parametrize("recipe", ["probe", "resnet"])
def test_a_multi_label_model_learns(tmp_path, recipe):
    make_job(tmp_path, recipe, network="simple_cnn", lr=0.02, **ON_GPU)
    make_multi_label(tmp_path)
    assert train_in_process(tmp_path)["validation"]["accuracy"] > 0.9


def test_a_detector_finds_the_anomalies_that_a_cpu_finds(tmp_path):
    make_job(tmp_path, "probe", precision="fp32", **ON_GPU)
    for name in ("train.npy", "val.npy"):
        rows = np.load(tmp_path / name)
        rows["label"] = rows["label"] > 0
        np.save(tmp_path / name, rows)
    change_card(tmp_path, classes=("r", "anomaly"), bank_size=64)
    train_in_process(tmp_path)
    pixels = np.fromfile(tmp_path / "pixels", np.uint8).reshape(-1, 32, 32, 3)
    on_gpu = Engine(tmp_path / "model").outputs(pixels)[0]
    on_cpu = Engine(tmp_path / "model", device="cpu").outputs(pixels)[0]
    assert np.abs(on_gpu - on_cpu).max() < 0.02
    assert on_gpu[1::3, 1].mean() > 0.5 > on_gpu[::3, 1].mean()


@pytest.mark.parametrize("network", ["resnet18", "dinov2_small"])
def test_a_gpu_draws_the_heat_map_that_a_cpu_draws(tmp_path, network):
    model = make_model(tmp_path / "model", network=network, size=112)
    pixels = np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)
    on_gpu, on_cpu = (Explainer(model, each).explain(pixels, "a").heat for each in ("cuda", "cpu"))
    assert on_cpu.max() > 0.5
    assert np.abs(on_gpu - on_cpu).max() < 0.1


def test_a_cascade_predicts_what_a_cpu_predicts(tmp_path):
    model, pixels = make_cascade(tmp_path / "model")
    on_gpu, on_cpu = (Engine(model, device).outputs(pixels)[0] for device in ("cuda", "cpu"))
    assert np.abs(on_gpu - on_cpu).max() < 0.02


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_a_sharded_strategy_learns(tmp_path, strategy):
    if strategy == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    make_job(tmp_path, "resnet", **ON_GPU | {"job": {"use_gpu": True, "strategy": strategy}})
    train_ranks(tmp_path, min(2, torch.cuda.device_count()))
    assert result(tmp_path)["validation"]["accuracy"] > 0.9


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_over_nccl(tmp_path):
    train_ranks(make_job(tmp_path, accumulation=2, **ON_GPU), 2)
    assert result(tmp_path)["validation"]["accuracy"] > 0.9
