"""FSDP and ZeRO against DDP, on two real ranks."""

from functools import cache

import pytest
import torch

from pixkiln.model_zoo.model.weights import read_model
from tests.support.jobs import make_job, result, train_in_process, train_ranks

pytestmark = pytest.mark.full
# Batch norm, uneven shards, gradient accumulation, and a rank with no validation image.
SETTINGS = {"epochs": 3, "batch_size": 25, "accumulation": 2, "val": 1}
RECIPES = {
    "frozen weights": {"optimizer": "adamw", "lr": 1e-3, **SETTINGS},
    "odd sizes": {"recipe": "resnet", "network": "simple_cnn", "lr": 0.003, **SETTINGS},
}


def train(folder, recipe, **job):
    """Train on two ranks, and return all training and validation losses in order."""
    make_job(folder, job={"checkpoint_epochs": 1, "log_every": 1, **job}, **RECIPES[recipe])
    losses = []
    for event in train_ranks(folder, 2):
        values = event.get("values", {})
        losses += [values[name] for name in ("train_loss", "val_loss") if name in values]
    return losses


def undo_last_epoch(folder):
    for name in ("result.json", "checkpoints/step-000000012.pt"):
        (folder / name).unlink()


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    """Gives DDP's losses and weights for a recipe, and trains each recipe only once."""

    @cache
    def reference(recipe):
        folder = tmp_path_factory.mktemp("ddp")
        losses = train(folder, recipe)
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
def test_a_sharded_strategy_matches_ddp_and_resumes(tmp_path, ddp, strategy, stage, recipe):
    """One rank has no validation image, as in ultralytics/ultralytics issue 23385."""
    job = {"strategy": strategy, "zero_stage": stage}
    ddp_losses, ddp_weights = ddp(recipe)
    losses = train(tmp_path, recipe, **job)
    assert len(losses) == 15
    assert losses == pytest.approx(ddp_losses, rel=1e-4)
    _, weights = read_model(tmp_path / "model")
    torch.testing.assert_close(weights, ddp_weights, atol=1e-3, rtol=1e-3)
    digest = result(tmp_path)["weights_sha256"]

    if stage > 1:  # ZeRO's stage 1 stores its optimizer as stage 2 does, so it needs no run.
        undo_last_epoch(tmp_path)
        assert train(tmp_path, recipe, **job) == losses[-5:]
        assert result(tmp_path)["weights_sha256"] == digest

    undo_last_epoch(tmp_path)  # A single DDP rank can also resume from its checkpoint.
    assert train_in_process(make_job(tmp_path, **RECIPES[recipe]))["resumed_from_step"] == 8


def test_deepspeed_gets_the_users_options_and_resumes_with_an_offloaded_optimizer(tmp_path, ddp):
    options = {
        "gradient_clipping": 1e-6,
        "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
    }
    job = {"strategy": "deepspeed", "deepspeed_options": options}
    losses = train(tmp_path, "odd sizes", **job)
    unclipped_losses, _ = ddp("odd sizes")
    assert losses[0] == pytest.approx(unclipped_losses[0], rel=1e-4)
    assert losses[-1] > unclipped_losses[-1] + 1e-3

    undo_last_epoch(tmp_path)
    assert train(tmp_path, "odd sizes", **job) == losses[-5:]
