"""FSDP and ZeRO against DDP, on two real ranks."""

import pytest
import torch

from pixkiln.model_zoo._weights import read_model
from tests.support.jobs import make_job, result, train_here, train_ranks

pytestmark = pytest.mark.full
# Batch norm, frozen weights, uneven shares, two passes, and a rank with no validation image.
RECIPE = {
    "optimizer": "adamw",
    "lr": 1e-3,
    "epochs": 3,
    "batch_size": 25,
    "accumulation": 2,
    "val": 1,
}


def train(folder, **job):
    make_job(folder, job={"checkpoint_epochs": 1, "log_every": 1, **job}, **RECIPE)
    values = [event.get("values", {}) for event in train_ranks(folder, 2)]
    return [point[key] for point in values for key in ("train_loss", "val_loss") if key in point]


def back_one_epoch(folder):
    for name in ("result.json", "checkpoints/step-000000012.pt"):
        (folder / name).unlink()


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    return train(folder := tmp_path_factory.mktemp("ddp")), read_model(folder / "model")[1]


@pytest.mark.parametrize(
    "job",
    [{"strategy": "fsdp"}, *({"strategy": "deepspeed", "zero_stage": n} for n in (1, 2, 3))],
    ids=["fsdp", "zero1", "zero2", "zero3"],
)
def test_it_matches_ddp_and_resumes(tmp_path, ddp, job):
    losses = train(tmp_path, **job)
    assert len(losses) == 15 and losses == pytest.approx(ddp[0], rel=1e-4)
    torch.testing.assert_close(read_model(tmp_path / "model")[1], ddp[1], atol=1e-3, rtol=1e-3)
    whole = result(tmp_path)["weights_sha256"]

    back_one_epoch(tmp_path)
    assert train(tmp_path, **job) == losses[-5:]
    assert result(tmp_path)["weights_sha256"] == whole

    back_one_epoch(tmp_path)  # Its checkpoint also serves one plain rank.
    assert train_here(make_job(tmp_path, **RECIPE))["resumed_from_step"] == 8
