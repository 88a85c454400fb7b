"""These need only torch and pytest: `PYTHONPATH=.src pytest --noconftest` and this file."""

import pytest
import torch

from pixkiln.model_zoo._recipes import RECIPES
from pixkiln.model_zoo._trainer import heartbeat, loop
from pixkiln.model_zoo._trainer.session import Session
from pixkiln.model_zoo._trainer.stopping import StopRequest
from tests.support.jobs import StopAfter, events_in, make_job, result, train_in_process, train_ranks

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
    monkeypatch.setattr(heartbeat, "_INTERVAL_SECONDS", 0)
    make_job(tmp_path, recipe, precision=precision, **ON_GPU)
    assert train_in_process(tmp_path, StopAfter(5)) is None
    assert train_in_process(tmp_path)["validation"]["accuracy"] > 0.9


@pytest.mark.parametrize("recipe", TRAINED_BY_STEPS)
def test_a_step_never_waits_for_the_device(tmp_path, data_path, recipe):
    make_job(tmp_path, recipe, precision="bf16", accumulation=2, **ON_GPU)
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
def test_the_probe_learns_and_resumes(tmp_path, precision, head_only):
    make_job(tmp_path, "probe", precision=precision, head_only=head_only, **ON_GPU)
    assert train_in_process(tmp_path, StopAfter(0)) is None
    assert train_in_process(tmp_path)["validation"]["accuracy"] > 0.9


def test_a_long_run_compiles_and_reports_how_busy_the_gpu_was(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(loop, "_MIN_SECONDS_TO_COMPILE", 0)
    trainer = loop.Trainer(Session(make_job(tmp_path, **ON_GPU | {"epochs": 500}), StopRequest()))
    assert trainer.run()
    assert result(tmp_path)["validation"]["accuracy"] > 0.9
    assert trainer._learner._strategy._forward is not trainer._inputs.network
    points = events_in(capfd.readouterr().out, "metrics")
    assert any(point["values"].get("gpu_busy") for point in points)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_over_nccl(tmp_path):
    train_ranks(make_job(tmp_path, accumulation=2, **ON_GPU), 2)
    assert result(tmp_path)["validation"]["accuracy"] > 0.9
