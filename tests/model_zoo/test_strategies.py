"""FSDP and ZeRO against DDP, on two real ranks."""

from functools import cache

import pytest
import torch

from pixkiln.model_zoo._weights import read_model
from tests.support.jobs import make_job, result, train_here, train_ranks

pytestmark = pytest.mark.full
# Batch norm, uneven shares, two passes, and a rank with no validation image.
SHAPE = {"epochs": 3, "batch_size": 25, "accumulation": 2, "val": 1}
RECIPES = {
    "frozen weights": {"optimizer": "adamw", "lr": 1e-3, **SHAPE},
    "odd sizes": {"recipe": "resnet", "network": "simple_cnn", "lr": 0.003, **SHAPE},
}


def train(folder, recipe, **job):
    make_job(folder, job={"checkpoint_epochs": 1, "log_every": 1, **job}, **RECIPES[recipe])
    values = [event.get("values", {}) for event in train_ranks(folder, 2)]
    return [point[key] for point in values for key in ("train_loss", "val_loss") if key in point]


def back_one_epoch(folder):
    for name in ("result.json", "checkpoints/step-000000012.pt"):
        (folder / name).unlink()


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    @cache
    def reference(recipe):
        losses = train(folder := tmp_path_factory.mktemp("ddp"), recipe)
        return losses, read_model(folder / "model")[1]

    return reference


@pytest.mark.parametrize(
    ("strategy", "stage", "recipe"),
    [
        ("fsdp", 2, "frozen weights"),
        ("deepspeed", 1, "odd sizes"),
        ("deepspeed", 2, "frozen weights"),
        ("deepspeed", 3, "odd sizes"),
    ],
)
def test_it_matches_ddp_and_resumes(tmp_path, ddp, strategy, stage, recipe):
    job, (expected, weights) = {"strategy": strategy, "zero_stage": stage}, ddp(recipe)
    losses = train(tmp_path, recipe, **job)
    assert len(losses) == 15 and losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(read_model(tmp_path / "model")[1], weights, atol=1e-3, rtol=1e-3)
    whole = result(tmp_path)["weights_sha256"]

    if stage > 1:  # The second stage stores its optimizer as the first does.
        back_one_epoch(tmp_path)
        assert train(tmp_path, recipe, **job) == losses[-5:]
        assert result(tmp_path)["weights_sha256"] == whole

    back_one_epoch(tmp_path)  # Its checkpoint also serves one plain rank.
    assert train_here(make_job(tmp_path, **RECIPES[recipe]))["resumed_from_step"] == 8
