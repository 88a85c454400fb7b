"""The recipes for hard images: local features, and a convnet that keeps its last epoch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.job import JobSpec
from pixkiln.model_zoo.model.classifier import Classifier
from pixkiln.model_zoo.model.end_to_end import tta_logits
from pixkiln.model_zoo.model.weights import load_start_weights, read_model, write_model
from pixkiln.model_zoo.networks.build import build_network
from tests.support.constants import set_constants
from tests.support.jobs import StopAfter, events_in, make_job, result, train_in_process, train_ranks

SIZE = 40
"""Not a multiple of the stride."""


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    set_constants(monkeypatch, local_head_steps=100, probe_heartbeat_seconds=0)


def spotted_job(folder, **changes):
    """Each image is grey, with a spot of its class's colour that may be anywhere."""
    make_job(folder, "local_features", images=48, val=12, size=SIZE, **changes)
    pixels = np.full((60, SIZE, SIZE, 3), 100, np.uint8)
    for image, (top, left) in enumerate(np.random.default_rng(0).integers(0, SIZE - 12, (60, 2))):
        pixels[image, top : top + 12, left : left + 12, image % 3] = 255
    pixels.tofile(folder / "pixels")
    return pixels


def test_local_features_find_a_spot_anywhere_and_resume_exactly(tmp_path):
    pixels = spotted_job(tmp_path / "whole")
    whole = train_in_process(tmp_path / "whole")
    assert whole["validation"]["accuracy"] > 0.8
    predictions = Classifier.load(tmp_path / "whole/model", device="cpu").predict(pixels)
    assert [each.label for each in predictions] == ["r", "g", "b"] * 20
    assert read_card(tmp_path / "whole/model").format_version == 4

    spotted_job(tmp_path / "stopped")
    assert train_in_process(tmp_path / "stopped", StopAfter(10)) is None
    assert train_in_process(tmp_path / "stopped")["weights_sha256"] == whole["weights_sha256"]


def test_the_held_out_logits_do_not_know_their_own_labels(tmp_path):
    make_job(tmp_path, "local_features", images=48, val=12, size=SIZE)
    noise = np.random.default_rng(0).integers(0, 256, (60, SIZE, SIZE, 3), np.uint8)
    noise.tofile(tmp_path / "pixels")
    assert train_in_process(tmp_path)["validation"]["accuracy"] < 0.55
    predictions = Classifier.load(tmp_path / "model", device="cpu").predict(noise)
    assert [each.label for each in predictions] == ["r", "g", "b"] * 20


@pytest.mark.full
def test_two_ranks_share_the_feature_maps_and_then_fine_tune(tmp_path):
    spotted_job(tmp_path, head_only=False, epochs=1)
    events = train_ranks(tmp_path, 2)
    assert [event["ranks"] for event in events if event["kind"] == "start"] == [2]
    assert result(tmp_path)["validation"]["accuracy"] > 0.8


def test_a_warm_start_with_many_classes_takes_only_the_rows_of_classes(tmp_path):
    card = JobSpec.read(make_job(tmp_path, "local_features", size=SIZE)).card
    card = replace(card, classes=tuple(map(str, range(200))))
    write_model(tmp_path / "start", card, build_network(card).state_dict(), b"")
    network = build_network(card)
    load_start_weights(network, card, tmp_path / "start")
    assert network.head.weight.equal(read_model(tmp_path / "start")[1]["head.weight"])


@pytest.mark.usefixtures("heartbeat_at_each_step")
def test_a_convnet_keeps_its_last_epoch_and_resumes_exactly(tmp_path, capfd):
    changes = {"network": "simple_cnn", "images": 48, "epochs": 4, "lr": 0.3, "rotation": 180}
    whole = train_in_process(make_job(tmp_path / "whole", "convnet", **changes))
    values = [event["values"] for event in events_in(capfd.readouterr().out, "metrics")]
    losses = [each["val_loss"] for each in values if "val_loss" in each]
    assert (whole["kept_epoch"], whole["validation"]["loss"]) == (4, losses[-1])

    stopped = make_job(tmp_path / "stopped", "convnet", **changes)
    assert train_in_process(stopped, StopAfter(4)) is None
    assert train_in_process(stopped)["weights_sha256"] == whole["weights_sha256"]


def test_with_turns_an_image_and_its_half_turn_get_the_same_logits():
    images, weights = torch.randn(2, 3, 4, 4), torch.randn(48, 3)

    def logits(batch, views):
        return tta_logits(lambda view: view.flatten(1) @ weights, batch, views)

    turned = images.rot90(2, (2, 3))
    assert torch.allclose(logits(images, "turns"), logits(turned, "turns"), atol=1e-5)
    assert not torch.allclose(logits(images, "mirror"), logits(turned, "mirror"), atol=1e-2)
