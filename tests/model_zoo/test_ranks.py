"""Several ranks under real torchrun."""

import os
import signal

import numpy as np
import pytest
import torch

from pixkiln.model_zoo._weights import read_model
from tests.support.jobs import (
    StopAfter,
    events_in,
    make_job,
    result,
    start_ranks,
    train_here,
    train_ranks,
)

# No batch norm and no dropout, so nothing depends on which images share a rank.
NO_NORM = {"recipe": "resnet", "network": "timm/test_vit", "lr": 0.01, "size": 32, "balance": True}


def assert_close(one, other):
    torch.testing.assert_close(
        *(read_model(f / "model")[1] for f in (one, other)), atol=1e-5, rtol=1e-4
    )


def test_two_ranks_give_the_update_of_one_and_take_over_its_checkpoint(tmp_path):
    uneven = {"batch_size": 25, "val": 1, **NO_NORM}  # And S2: one validation image on two ranks.
    train_here(make_job(tmp_path / "one", **uneven))
    assert train_here(make_job(tmp_path / "two", accumulation=2, **uneven), StopAfter(1)) is None
    events = train_ranks(tmp_path / "two", 2)
    assert [(e["ranks"], e["step"]) for e in events if e["kind"] == "start"] == [(2, 1)]
    assert_close(tmp_path / "one", tmp_path / "two")


def test_s1_each_validation_image_counts_once(tmp_path):
    rows = np.load(make_job(tmp_path, val=3, epochs=3) / "val.npy")
    rows["row"], rows["label"] = rows["row"][0], [0, 1, 2]  # One picture, so one label is right.
    np.save(tmp_path / "val.npy", rows)
    train_ranks(tmp_path, 2)
    assert result(tmp_path)["validation"]["accuracy"] == pytest.approx(1 / 3)


@pytest.mark.full
def test_r12_one_signalled_rank_stops_all_at_one_step_and_the_resume_is_exact(tmp_path):
    count = 3  # With two, the order of a sum could not matter.
    train_ranks(make_job(tmp_path / "calm", epochs=60), count)
    process, pids = start_ranks(make_job(tmp_path / "rough", epochs=60), count), {}
    for line in process.stdout:
        pids |= {event["rank"]: event["pid"] for event in events_in(line, "rank")}
        if events_in(line, "pulse"):
            break
    os.kill(pids[count - 1], signal.SIGTERM)
    (stopped,) = events_in(process.stdout.read(), "stopped")
    process.wait()
    train_ranks(tmp_path / "rough", count)
    assert 0 < result(tmp_path / "rough")["resumed_from_step"] == stopped["step"] < 240
    assert (
        result(tmp_path / "rough")["weights_sha256"] == result(tmp_path / "calm")["weights_sha256"]
    )
