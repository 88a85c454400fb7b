"""Training and prediction on pretend GPUs. test_gpu.py has the tests that need a real one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pixkiln.model_zoo.job import JobSpec
from pixkiln.model_zoo.model.end_to_end import EndToEndModel
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.probe import regression
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.stopping import StopRequest
from pixkiln.model_zoo.trainer import augment, batches, ddp, progress
from pixkiln.model_zoo.trainer.ddp import CompilePlanner
from pixkiln.model_zoo.trainer.loop import Trainer
from pixkiln.model_zoo.trainer.optimizers import build_optimizers
from pixkiln.model_zoo.trainer.session import Session
from tests.support.constants import set_constants
from tests.support.jobs import StopAfter, events_in, make_job, make_multi_label, train_in_process
from tests.support.models import make_cascade, make_model

TRAINED_BY_STEPS = [name for name, recipe in RECIPES.items() if not recipe.probe]
TURING = (7, 5)


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    set_constants(monkeypatch, head_iterations=2, local_head_steps=2)


def gpu_job(folder, recipe, **changes):
    """A CPU is slow in half precision, so the networks and the data are as small as can be."""
    network = "sprint_net" if RECIPES[recipe].optimizer == "muon" else "simple_cnn"
    sizes = {"network": network, "images": 12, "val": 6, "batch_size": 4, "epochs": 1}
    return make_job(folder, recipe, job={"use_gpu": True}, **sizes | changes)


def syncs_in_a_step(gpus, folder):
    trainer = Trainer(Session(folder, StopRequest()))
    trainer._learner.step(0, trainer._inputs.train)  # It uploads the epoch's order.
    before = gpus.syncs
    trainer._metrics.add(trainer._learner.step(1, trainer._inputs.train))
    return gpus.syncs - before


def random_pixels(count):
    return np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)


@pytest.mark.usefixtures("heartbeat_at_each_step")
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        *((name, {}) for name in RECIPES),
        ("probe", {"head_only": False}),
        ("probe", {"head_only": False, "network": "dinov2_small", "precision": "fp32"}),
        ("local_features", {"head_only": False, "network": "resnet18_local", "precision": "fp32"}),
        ("convnet", {"network": "convnext_atto", "size": 32, "precision": "fp32"}),
        ("finetune", {"head_only": True}),
        ("resnet", {"mix": True, "average_decay": 0.9, "jitter": 0.2, "balance": True}),
    ],
)
def test_a_job_trains_and_resumes_on_a_gpu(gpus, tmp_path, recipe, changes):
    gpu_job(tmp_path, recipe, **changes)
    assert train_in_process(tmp_path, StopAfter(0 if RECIPES[recipe].probe else 3)) is None
    assert train_in_process(tmp_path)["resumed_from_step"] > 0
    assert gpus.contexts == {0}


def test_a_multi_label_probe_is_fine_tuned_on_a_gpu(gpus, tmp_path):
    gpu_job(tmp_path, "probe", head_only=False)
    make_multi_label(tmp_path)
    assert train_in_process(tmp_path)["steps"] == 18 + 3


@pytest.mark.parametrize(("capability", "free_bytes"), [((8, 0), 2**34), (TURING, 0)])
@pytest.mark.parametrize("recipe", TRAINED_BY_STEPS)
def test_a_step_never_waits_for_the_gpu(gpus, tmp_path, recipe, capability, free_bytes):
    gpus.capability = capability
    gpus.free_bytes = free_bytes
    assert syncs_in_a_step(gpus, gpu_job(tmp_path, recipe, accumulation=2)) == 0


def test_the_second_rank_never_touches_the_first_gpu(gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    gpus.free_bytes = 0  # A thread then prefetches the images.
    train_in_process(gpu_job(tmp_path, "tutorial"))
    assert gpus.contexts == {1}


def test_a_planted_wait_is_counted(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(progress.TrainMetrics, "add", lambda _, totals: totals.tolist())
    assert syncs_in_a_step(gpus, gpu_job(tmp_path, "tutorial")) == 1


@pytest.mark.parametrize(
    ("module", "name", "fault", "message"),
    [
        (augment, "is_flipped", lambda draws: torch.ones(len(draws), dtype=bool), "same device"),
        (batches, "augment", lambda pixels, *_: pixels.to("cuda:1"), "same device"),
        (batches, "augment", lambda pixels, *_: pixels.numpy(), "to numpy"),
    ],
)
def test_a_planted_device_fault_is_caught(
    gpus, tmp_path, monkeypatch, module, name, fault, message
):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises((RuntimeError, TypeError), match=message):
        train_in_process(gpu_job(tmp_path, "tutorial"))


@pytest.mark.parametrize("recipe", ["resnet", "speedrun"])
def test_a_first_step_that_overflows_leaves_no_trace_in_the_momentum(recipe):
    """A T4 trains in float16, where the loss scaler often skips the first step."""
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    optimizer = build_optimizers(network, RECIPES[recipe], fused=True)[0]
    scaler = torch.amp.GradScaler("cpu")
    torch.use_deterministic_algorithms(True)  # This fills uninitialized memory with NaN.
    try:
        scaler.scale(network(torch.ones(1, 4)).sum() * 1e38).backward()
        scaler.step(optimizer)
    finally:
        torch.use_deterministic_algorithms(False)
    states = optimizer.state_dict()["state"].values()
    assert states
    assert not any(tensor.any() for state in states for tensor in state.values())


def test_validation_batches_shrink_after_running_out_of_memory(tmp_path):
    job = JobSpec.read(make_job(tmp_path))
    gpu = torch.device("cuda")
    retried = replace(job, batch_splits=4)
    assert batches.eval_batch_size(retried, 400, gpu) == 100


@pytest.mark.parametrize(
    ("seconds_left", "accumulation", "options"),
    [
        (30, 1, None),
        (90, 1, {"backend": "cudagraphs"}),
        (90, 2, None),
        (900, 1, {"mode": "reduce-overhead"}),
        (900, 2, {"mode": "default"}),
    ],
)
def test_the_time_left_decides_how_a_step_is_compiled(
    tmp_path, seconds_left, accumulation, options
):
    planner = CompilePlanner(JobSpec.read(gpu_job(tmp_path, "finetune")), 100, accumulation)
    assert planner.after_timing(110, 9000) is None
    assert planner.after_timing(120, seconds_left) == options
    assert planner.after_timing(130, 9000) is None


@pytest.mark.usefixtures("heartbeat_at_each_step")
def test_the_choice_to_compile_is_announced_once(gpus, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(
        ddp.CompilePlanner, "after_timing", lambda _, step, __: {1: {"a": 1}}.get(step)
    )
    monkeypatch.setattr(ddp.DdpStrategy, "compile", lambda *_: None)
    train_in_process(gpu_job(tmp_path, "tutorial"))
    assert len(events_in(capfd.readouterr().out, "compiling")) == 1


@pytest.mark.parametrize("work", ["training", "prediction"])
def test_a_gpu_does_not_use_the_attention_of_cudnn(gpus, tmp_path, work):
    """pytorch/pytorch issues 171627 and 190388"""
    torch.backends.cuda.enable_cudnn_sdp(True)
    if work == "training":
        train_in_process(gpu_job(tmp_path, "probe"))
    else:
        Engine(make_model(tmp_path / "m"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("free_bytes", [2**34, 0])
def test_features_that_fit_on_the_gpu_are_not_sent_again_at_each_pass(
    gpus, tmp_path, monkeypatch, free_bytes
):
    monkeypatch.setattr(regression, "MAX_RESIDENT_BYTES", 0)
    gpus.free_bytes = free_bytes
    train_in_process(gpu_job(tmp_path, "probe"))
    uploads = gpus.uploads.count((torch.float16, 18))
    assert uploads <= 2 if free_bytes else uploads > 10  # The folds read them once too.


def test_prediction_sends_bytes_and_waits_once(gpus, tmp_path):
    pixels = random_pixels(40)
    expected = Engine(make_model(tmp_path / "m"), device="cpu").outputs(pixels)[0]
    engine = Engine(tmp_path / "m", device="cuda:1")
    gpus.syncs = 0
    gpus.uploads.clear()
    probabilities = engine.outputs(pixels)[0]
    assert (gpus.uploads, gpus.syncs, gpus.contexts) == ([(torch.uint8, 40)], 1, {1})
    assert 0 < np.abs(probabilities - expected).max() < 1e-3  # The GPU computes in float16.


def test_a_cascade_gives_the_cpus_answers_and_waits_once_for_each_stage(gpus, tmp_path):
    model, pixels = make_cascade(tmp_path / "m")
    on_cpu, engine = Engine(model, "cpu"), Engine(model, "cuda:1")
    expected = on_cpu.outputs(pixels)[0]
    assert (expected[:, 0] > 0.98).tolist() == [False, True] * 3
    gpus.syncs = 0
    assert np.abs(engine.outputs(pixels)[0] - expected).max() < 0.02
    assert gpus.syncs == 2
    features = engine.small_features(pixels, 28)
    assert torch.allclose(features, on_cpu.small_features(pixels, 28), atol=0.05)


def test_a_network_that_overflows_float16_predicts_in_float32(gpus, tmp_path):
    make_model(tmp_path / "m", std=(1e-7,) * 3)
    pixels = random_pixels(4)
    expected = Engine(tmp_path / "m", device="cpu").outputs(pixels)[0]
    assert np.array_equal(Engine(tmp_path / "m").outputs(pixels)[0], expected)


def test_prediction_halves_a_batch_that_does_not_fit(gpus, tmp_path, monkeypatch):
    def with_little_memory(model, images):
        if len(images) > 3:
            raise torch.OutOfMemoryError
        return forward(model, images)

    engine = Engine(make_model(tmp_path / "m"))
    expected = engine.outputs(random_pixels(10))[0]
    forward = EndToEndModel.logits_and_embedding
    monkeypatch.setattr(EndToEndModel, "logits_and_embedding", with_little_memory)
    assert np.allclose(engine.outputs(random_pixels(10))[0], expected, atol=1e-3)
