"""The training loop, on one rank in this process."""

import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.model.weights import read_model
from pixkiln.model_zoo.trainer.progress import GpuUtilization
from tests.support.constants import set_constants
from tests.support.jobs import events_in, make_job, result, train_in_process, train_ranks
from tests.support.models import make_model

pytestmark = pytest.mark.usefixtures("heartbeat_at_each_step")


def predict_val_images(folder):
    """The saved model's probabilities for the job's validation images, and their labels."""
    images = PackedImages([folder / "pixels"], np.load(folder / "val.npy"), Preprocessing(size=16))
    pixels = images.take(np.arange(len(images)))
    return Engine(folder / "model").outputs(pixels)[0], images.labels


@pytest.mark.parametrize(
    "changes",
    [
        {"recipe": "sprint"},
        {"recipe": "speedrun"},
        {"recipe": "tutorial", "epochs": 8, "shift": 1},
        {"recipe": "resnet", "network": "simple_cnn", "lr": 0.01, "epochs": 8, "shift": 1},
        {"recipe": "finetune", "network": "simple_cnn", "epochs": 8},
        {"recipe": "sprint", "precision": "bf16", "accumulation": 2, "jitter": 0.1},
        {"recipe": "sprint", "network": "simple_cnn", "epochs": 8},
    ],
    ids=str,
)
def test_the_saved_model_has_learned_the_classes(tmp_path, changes):
    train_in_process(make_job(tmp_path, **changes))
    probabilities, labels = predict_val_images(tmp_path)
    assert (probabilities.argmax(1) == labels).mean() > 0.9


def test_the_seed_decides_the_weights(tmp_path):
    def digest(name, seed):
        return train_in_process(make_job(tmp_path / name, seed=seed))["weights_sha256"]

    first = digest("first", seed=1)
    assert digest("same", seed=1) == first
    assert digest("other", seed=2) != first


@pytest.mark.full
def test_without_a_c_compiler_a_compiled_run_falls_back_to_eager_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    eager = train_in_process(make_job(tmp_path / "eager", "tutorial", val=0))
    compiled = make_job(tmp_path / "compiled", "tutorial", val=0, compile="always")
    train_ranks(compiled, 1)
    assert result(compiled)["weights_sha256"] == eager["weights_sha256"]
    assert (tmp_path / "inductor").exists()


def test_training_matches_a_plain_pytorch_loop(tmp_path):
    plain = {"mirror": "never", "shift": 0, "schedule": "constant"}
    make_job(tmp_path, "tutorial", images=24, val=0, epochs=3, optimizer="sgd", lr=0.01, **plain)
    train_in_process(tmp_path)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 3)]
    network = nn.Sequential(*layers)
    pixels = torch.from_numpy(np.fromfile(tmp_path / "pixels", np.uint8)).view(24, 16, 16, 3)
    sgd = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, nesterov=True)
    for _ in range(3):
        sgd.zero_grad()
        logits = network(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
        functional.cross_entropy(logits, torch.arange(24) % 3).backward()
        sgd.step()

    _, weights = read_model(tmp_path / "model")
    for actual, expected in zip(weights.values(), network.state_dict().values(), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_a_loss_that_is_not_finite_ends_the_job_without_a_model(tmp_path):
    with pytest.raises(PixkilnError, match="The loss is"):
        train_in_process(make_job(tmp_path, "tutorial", optimizer="sgd", lr=1e30))
    assert not (tmp_path / "model").exists()


def test_early_stopping_keeps_the_best_epoch(tmp_path):
    make_job(tmp_path, "tutorial", epochs=30, patience=2, keep="best")
    rows = np.load(tmp_path / "val.npy")
    rows["label"] = (rows["label"] + 1) % 3  # With wrong labels, training makes validation worse.
    np.save(tmp_path / "val.npy", rows)
    trained = train_in_process(tmp_path)

    epochs = trained["steps"] / trained["steps_per_epoch"]
    assert epochs == trained["kept_epoch"] + 2
    assert epochs < 30
    probabilities, labels = predict_val_images(tmp_path)
    loss = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
    assert loss == pytest.approx(trained["validation"]["loss"], rel=1e-4)


def test_head_only_changes_only_the_head(tmp_path):
    _, before = read_model(make_model(tmp_path / "start"))
    changes = {"network": "simple_cnn", "head_only": True, "epochs": 30, "lr": 0.01}
    trained = train_in_process(make_job(tmp_path, "finetune", job={"has_start": True}, **changes))
    _, after = read_model(tmp_path / "model")
    changed = {name for name in after if not torch.equal(after[name], before[name])}
    assert changed == {"fc2.weight", "fc2.bias"}
    assert trained["validation"]["accuracy"] > 0.9


def test_prefetching_does_not_change_the_weights(tmp_path, monkeypatch):
    direct = train_in_process(make_job(tmp_path / "direct", accumulation=2))

    loading_threads = set()
    real_take = PackedImages.take

    def recording_take(images, indices):
        loading_threads.add(threading.current_thread())
        return real_take(images, indices)

    monkeypatch.setattr(PackedImages, "take", recording_take)
    set_constants(monkeypatch, direct_load_bytes=0)
    prefetched = train_in_process(make_job(tmp_path / "prefetched", accumulation=2))
    assert loading_threads - {threading.current_thread()}
    assert prefetched["weights_sha256"] == direct["weights_sha256"]


def test_a_slow_disk_shows_as_waiting_for_data(tmp_path, monkeypatch, capfd):
    def median_data_wait(name):
        train_in_process(make_job(tmp_path / name, val=0, epochs=1))
        points = events_in(capfd.readouterr().out, "metrics")
        return np.median([point["values"]["data_wait"] for point in points])

    real_take = PackedImages.take

    def slow_take(images, indices):
        time.sleep(0.2)
        return real_take(images, indices)

    fast = median_data_wait("fast")
    monkeypatch.setattr(PackedImages, "take", slow_take)
    slow = median_data_wait("slow")
    assert 0 < 2 * fast < slow <= 1


def test_gpu_utilization_is_the_mean_of_what_nvidia_smi_prints(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text('#!/bin/sh\n[ "$1" = --id=GPU-a ] && printf "80\\n[N/A]\\n 100\\n"')
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)  # Waits for the samples.
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    utilization = GpuUtilization("GPU-a")
    assert utilization.read() == {"gpu_busy": pytest.approx(0.9)}
    assert utilization.read() == {}
