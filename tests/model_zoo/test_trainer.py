import itertools
import resource
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._job import JobSpec
from pixkiln.model_zoo._packs import PackedImages
from pixkiln.model_zoo._recipes import RECIPES
from pixkiln.model_zoo._trainer import loop, supply
from pixkiln.model_zoo._trainer.augment import augment, mix
from pixkiln.model_zoo._trainer.gauges import BusyGauge
from pixkiln.model_zoo._trainer.muon import Muon, orthogonalise
from pixkiln.model_zoo._trainer.optimizers import rate_factor
from pixkiln.model_zoo._trainer.order import ASPECT, DOWN, MIRROR, RIGHT, Order
from pixkiln.model_zoo._weights import read_model
from tests.support.jobs import StopAfter, events_in, make_job, result, train_here, train_ranks
from tests.support.models import make_model
from tests.support.site import wait_for

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def pulse_at_each_step(monkeypatch):
    monkeypatch.setattr(loop, "_PULSE_SECONDS", 0)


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
def test_it_learns_and_the_saved_model_knows_it(tmp_path, changes):
    train_here(make_job(tmp_path, **changes))
    held_out = PackedImages(
        [tmp_path / "pixels"], np.load(tmp_path / "val.npy"), Preprocessing(size=16)
    )
    guesses = Classifier.load(tmp_path / "model")._probabilities(held_out.take(np.arange(24)))
    assert (guesses.argmax(1) == held_out.labels).mean() > 0.9


def test_the_seed_decides_the_weights(tmp_path):
    runs = [train_here(make_job(tmp_path / str(i), seed=s)) for i, s in enumerate((1, 1, 2))]
    assert runs[0]["weights_sha256"] == runs[1]["weights_sha256"] != runs[2]["weights_sha256"]


@pytest.mark.full
def test_without_a_compiler_the_steps_go_on_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    plain = train_here(make_job(tmp_path / "plain", "tutorial", val=0))
    train_ranks(job := make_job(tmp_path / "asked", "tutorial", val=0, compile="always"), 1)
    assert result(job)["weights_sha256"] == plain["weights_sha256"]
    assert (tmp_path / "compiled").exists()


def test_a_step_is_the_step_of_a_plain_loop(tmp_path):
    plain = {"mirror": "never", "shift": 0, "schedule": "constant"}
    make_job(tmp_path, "tutorial", images=24, val=0, epochs=3, optimizer="sgd", lr=0.01, **plain)
    train_here(tmp_path)
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 3)
    )
    pixels = torch.from_numpy(np.fromfile(tmp_path / "pixels", np.uint8)).view(24, 16, 16, 3)
    sgd = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, nesterov=True)
    for _ in range(3):
        sgd.zero_grad()
        logits = network(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
        functional.cross_entropy(logits, torch.arange(24) % 3).backward()
        sgd.step()
    ours = read_model(tmp_path / "model")[1].values()
    for mine, theirs in zip(ours, network.state_dict().values(), strict=True):
        torch.testing.assert_close(mine, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"recipe": "speedrun", "images": 48},
        {"recipe": "tutorial", "micro_batch_size": 8, "balance": True},
        {
            "recipe": "finetune",
            "network": "squeezenet1_1",
            "size": 32,
            "mix": True,
            "average_decay": 0.9,
        },
        {"recipe": "finetune", "network": "simple_cnn", "head_only": True},
    ],
    ids=["muon", "adam", "dropout-mix-average", "head"],
)
def test_stopping_again_and_again_changes_no_bit_and_repeats_no_step(tmp_path, capfd, changes):
    calm = train_here(make_job(tmp_path / "calm", **changes))
    expected = events_in(capfd.readouterr().out, "metrics")
    folder = make_job(tmp_path / "rough", **changes)
    first_looks = 3 if changes.get("head_only") else 1  # Before the first step.
    for stops in itertools.count():
        if rough := train_here(folder, StopAfter(first_looks + stops % 3)):
            break
    points = events_in(capfd.readouterr().out, "metrics")

    def curve(events):
        return [(e["step"], *(v for k, v in e["values"].items() if "loss" in k)) for e in events]

    assert stops > 1 and rough["resumed_from_step"] > 0
    assert rough["weights_sha256"] == calm["weights_sha256"]
    assert curve(points) == curve(expected)


def two_checkpoints(folder):
    make_job(folder, job={"checkpoint_seconds": 0})
    train_here(folder, StopAfter(3))
    return sorted((folder / "checkpoints").iterdir())


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, capfd, damage):
    before, newest = two_checkpoints(tmp_path / "job")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content[:1000] if damage == "cut" else content)
    resumed = train_here(tmp_path / "job")
    assert resumed["resumed_from_step"] == int(before.stem[5:])
    assert resumed["weights_sha256"] == train_here(make_job(tmp_path / "calm"))["weights_sha256"]
    assert "is damaged" in events_in(capfd.readouterr().out, "warning")[0]["message"]


def test_r11_a_save_that_the_disk_cuts_short_loses_no_checkpoint(tmp_path, capfd):
    good = {path: path.read_bytes() for path in two_checkpoints(tmp_path)}
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limit[1]))
    try:
        train_here(tmp_path, StopAfter(4))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()} == good
    assert "File too large" in events_in(capfd.readouterr().out, "warning")[0]["message"]


def test_checkpoints_every_so_many_epochs(tmp_path, capfd):
    train_here(make_job(tmp_path, epochs=5, job={"checkpoint_epochs": 2}))
    assert [e["step"] for e in events_in(capfd.readouterr().out, "checkpoint")] == [8, 16]


def test_another_jobs_checkpoint_is_refused(tmp_path):
    two_checkpoints(tmp_path)
    replace(JobSpec.read(tmp_path), identity="other").write(tmp_path)
    with pytest.raises(ValueError, match="other data or settings"):
        train_here(tmp_path)


def test_a_loss_that_is_not_finite_ends_the_job_unsaved(tmp_path):
    with pytest.raises(PixkilnError, match="The loss is"):
        train_here(make_job(tmp_path, "tutorial", optimizer="sgd", lr=1e30))
    assert not (tmp_path / "model").exists()


def test_validation_picks_the_epoch_and_stops_early(tmp_path, capfd):
    make_job(tmp_path, "tutorial", epochs=30, patience=2, keep="best")
    rows = np.load(tmp_path / "val.npy")
    rows["label"] = (rows["label"] + 1) % 3  # So learning makes it worse.
    np.save(tmp_path / "val.npy", rows)
    done = train_here(tmp_path)
    assert done["steps"] == 4 * (done["kept_epoch"] + 2) < 120
    held_out = PackedImages([tmp_path / "pixels"], rows, Preprocessing(size=16))
    shares = Classifier.load(tmp_path / "model")._probabilities(held_out.take(np.arange(24)))
    loss = -np.log(shares[np.arange(24), held_out.labels]).mean()
    assert loss == pytest.approx(done["validation"]["loss"], rel=1e-4)


def test_head_only_leaves_the_body_alone(tmp_path):
    _, start = read_model(make_model(tmp_path / "start"))
    changes = {"network": "simple_cnn", "head_only": True, "epochs": 30, "lr": 0.01}
    done = train_here(make_job(tmp_path, "finetune", job={"has_start": True}, **changes))
    _, end = read_model(tmp_path / "model")
    assert {name for name in end if not torch.equal(end[name], start[name])} == {
        "fc2.weight",
        "fc2.bias",
    }
    assert done["validation"]["accuracy"] > 0.9


def test_an_epoch_has_each_image_and_mirrors_it_in_turn():
    order = Order(np.zeros(10, int), replace(RECIPES["sprint"], batch_size=4), CPU)
    ways = []
    for step in (0, 3):
        epoch, _ = order.locate(step)
        assert len(epoch.indices) == 12 and sorted(epoch.indices[:10].tolist()) == list(range(10))
        ways.append(epoch.draws[:10, MIRROR][epoch.indices[:10].argsort()])
    assert torch.equal(ways[0], 1 - ways[1])


def test_balancing_draws_classes_equally_and_spreads_the_repeats():
    labels = np.array([0] * 300 + [2] * 10)
    epoch, _ = Order(labels, replace(RECIPES["sprint"], batch_size=31, balance=True), CPU).locate(0)
    assert np.bincount(labels[epoch.indices]).tolist() == [155, 0, 155]
    assert set(np.bincount(epoch.indices)[300:]) == {15, 16}


@pytest.mark.parametrize(("fill", "mode"), [("black", "constant"), ("reflect", "reflect")])
def test_shifts_match_padding_and_cropping_each_image(fill, mode):
    torch.manual_seed(0)
    pixels, draws = torch.randint(256, (20, 8, 8, 3), dtype=torch.uint8), torch.rand(20, 7)
    shifted = augment(pixels, draws, replace(RECIPES["tutorial"], shift=2, shift_fill=fill))
    for image, draw, ours in zip(pixels.numpy(), draws, shifted, strict=True):
        padded = np.pad(
            image[:, :: -1 if draw[MIRROR] >= 0.5 else 1], [(2, 2), (2, 2), (0, 0)], mode
        )
        down, right = int(draw[DOWN] * 5), int(draw[RIGHT] * 5)
        assert np.array_equal(ours, padded[down : down + 8, right : right + 8])


@pytest.mark.parametrize("step", [4, 5])
def test_mixed_labels_have_the_shares_of_the_pixels(step):
    mixed, own = mix(torch.stack([torch.ones(3, 16, 16), torch.zeros(3, 16, 16)]), 0, step)
    assert 0 < own < 1 and mixed[0].mean().item() == pytest.approx(own, abs=1e-6)


def test_the_tutorial_halves_its_rate_every_ten_epochs():
    rates = [rate_factor(RECIPES["tutorial"], step, 1470) for step in (0, 489, 490, 979, 980)]
    assert rates == [1, 1, 0.5, 0.5, 0.25]


def test_muon_evens_out_singular_values():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(
        orthogonalise(torch.randn(2, 32, 200) * torch.linspace(1, 4, 32)[:, None])
    )
    assert values.min() > 0.5 and values.max() < 1.3


def test_beside_the_filters_muon_is_torchs_nesterov_sgd():
    torch.manual_seed(0)
    ours, theirs = (nn.Parameter(torch.ones(5)) for _ in range(2))
    terms = {"lr": 0.1, "momentum": 0.85, "weight_decay": 0.01}
    both = Muon([{"params": [ours], **terms}]), torch.optim.SGD([theirs], nesterov=True, **terms)
    for gradient in torch.randn(4, 5):
        for parameter, optimizer in zip((ours, theirs), both, strict=True):
            parameter.grad = gradient.clone()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_crop_is_the_drawn_box_of_each_image():
    torch.manual_seed(0)
    pixels, draws = torch.randint(256, (2, 40, 40, 3), dtype=torch.uint8), torch.zeros(2, 7)
    draws[:, ASPECT], draws[1, DOWN] = 0.5, 0.999
    cropped = augment(pixels, draws, replace(RECIPES["finetune"], crop_area=0.25))
    for image, top, ours in zip(pixels, (0, 20), cropped, strict=True):
        part = Image.fromarray(image[top : top + 20, :20].numpy())
        expected = np.asarray(part.resize((40, 40), Image.Resampling.BILINEAR), int)
        assert np.abs(ours.numpy() - expected).max() <= 1


def test_fetching_ahead_changes_no_bit(tmp_path, monkeypatch):
    plain = train_here(make_job(tmp_path / "plain", accumulation=2))
    monkeypatch.setattr(supply, "_SMALL_BYTES", 0)
    ahead = train_here(make_job(tmp_path / "ahead", accumulation=2))
    assert ahead["weights_sha256"] == plain["weights_sha256"]


def test_a_slow_disk_shows_as_waiting_for_data(tmp_path, monkeypatch, capfd):
    def shares():
        points = events_in(capfd.readouterr().out, "metrics")
        return [point["values"]["data_wait"] for point in points if "lr" in point["values"]]

    train_here(make_job(tmp_path / "quick", val=0))
    quick, take = shares(), PackedImages.take
    monkeypatch.setattr(PackedImages, "take", lambda *given: time.sleep(0.2) or take(*given))
    train_here(make_job(tmp_path / "slow", val=0))
    assert 0 < np.median(quick) < np.median(shares()) <= 1


def test_the_gauge_averages_what_nvidia_smi_prints(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text('#!/bin/sh\n[ "$1" = --id=GPU-a ] && printf "80\\n[N/A]\\n 100\\n"')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    gauge = BusyGauge("GPU-a")
    wait_for(lambda: len(gauge._samples) == 2, 20)
    assert gauge.read() == {"gpu_busy": pytest.approx(0.9)} and gauge.read() == {}
