"""Several ranks under real torchrun."""

import os
import signal

import numpy as np
import pytest
import torch

from pixkiln.model_zoo.model.weights import read_model
from tests.support.images import write
from tests.support.jobs import (
    StopAfter,
    events_in,
    make_job,
    result,
    start_ranks,
    train_in_process,
    train_ranks,
)
from tests.support.launching import before_each_step

pytestmark = pytest.mark.full

# No batch norm and no dropout, so nothing depends on which images share a rank.
NO_NORM = {"recipe": "resnet", "network": "timm/test_vit", "lr": 0.01, "size": 32, "balance": True}


def give_one_val_image_every_label(folder):
    """Exactly one of the three predictions is then correct."""
    rows = np.load(folder / "val.npy")
    rows["row"] = rows["row"][0]
    rows["label"] = [0, 1, 2]
    np.save(folder / "val.npy", rows)


def test_two_ranks_resume_from_one_match_its_weights_and_count_each_val_image_once(tmp_path):
    """pytorch/pytorch issue 25162 is the case of three validation images on two ranks."""
    settings = {"batch_size": 25, "val": 3, **NO_NORM}
    one_rank = make_job(tmp_path / "one", **settings)
    two_ranks = make_job(tmp_path / "two", accumulation=2, **settings)
    give_one_val_image_every_label(one_rank)
    give_one_val_image_every_label(two_ranks)
    train_in_process(one_rank)
    assert train_in_process(two_ranks, StopAfter(1)) is None
    events = train_ranks(two_ranks, 2)

    (start,) = [event for event in events if event["kind"] == "start"]
    assert (start["ranks"], start["step"]) == (2, 1)
    _, expected = read_model(one_rank / "model")
    _, weights = read_model(two_ranks / "model")
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=1e-4)
    assert result(two_ranks)["validation"]["accuracy"] == pytest.approx(1 / 3)


def test_a_signal_to_one_rank_stops_all_at_one_step_and_the_resume_is_exact(tmp_path, monkeypatch):
    """pytorch/pytorch issue 154849"""
    world_size = 3  # With two ranks, the order of a sum could not matter.
    uninterrupted = make_job(tmp_path / "uninterrupted", epochs=5)
    interrupted = make_job(tmp_path / "interrupted", epochs=5)
    train_ranks(uninterrupted, world_size)

    pause = {"sitecustomize.py": before_each_step("time.sleep(0.5)").encode()}
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(write(tmp_path / "slow", pause)), prepend=os.pathsep)
        process = start_ranks(interrupted, world_size)
    pids = {}
    for line in process.stdout:
        for event in events_in(line, "rank"):
            pids[event["rank"]] = event["pid"]
        if events_in(line, "pulse"):
            break
    os.kill(pids[world_size - 1], signal.SIGTERM)
    (stopped,) = events_in(process.stdout.read(), "stopped")
    process.wait()
    assert 0 < stopped["step"] < result(uninterrupted)["steps"]

    train_ranks(interrupted, world_size)
    assert result(interrupted)["resumed_from_step"] == stopped["step"]
    assert result(interrupted)["weights_sha256"] == result(uninterrupted)["weights_sha256"]
