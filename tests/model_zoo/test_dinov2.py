import pytest
import timm
import torch

from pixkiln.model_zoo.networks import dinov2
from pixkiln.model_zoo.networks.build import freeze_blocks
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.trainer.optimizers import build_optimizers


@pytest.fixture(scope="module")
def reference():
    """timm's DINOv2, with random weights."""
    torch.manual_seed(0)
    return timm.create_model("vit_small_patch14_dinov2", img_size=70, init_values=0.5).eval()


def loaded(weights, size):
    network = dinov2.Dinov2("dinov2_small", 3, size).eval()
    missing, unexpected = network.load_state_dict(
        dinov2.adapt_weights(weights, network), strict=False
    )
    assert (missing, unexpected) == (["head.weight", "head.bias"], [])
    return network


@torch.no_grad()
def test_the_embedding_is_that_of_timms_network_at_another_image_size(reference):
    network = loaded(reference.state_dict(), 42)
    reference.set_input_size(img_size=42)
    images = torch.randn(2, 3, 42, 42)
    tokens = reference.forward_features(images)
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    assert torch.allclose(network.logits_and_embedding(images)[1], expected, atol=1e-4)


@torch.no_grad()
def test_a_size_that_is_no_multiple_of_the_patch_size_loses_no_edge(reference):
    network = loaded(reference.state_dict(), 32)
    images = torch.zeros(2, 3, 32, 32)
    images[1, :, -1] = 1
    first, second = network(images)
    assert not torch.allclose(first, second, atol=1e-4)


def test_frozen_blocks_are_not_trained_and_earlier_blocks_learn_more_slowly(reference):
    network = loaded(reference.state_dict(), 28)
    freeze_blocks(network, "dinov2_small", 10)
    (optimizer,) = build_optimizers(network, RECIPES["probe"], fused=False)
    rates = {id(each): group["lr"] for group in optimizer.param_groups for each in group["params"]}
    trained = {
        name: rates[id(parameter)] / RECIPES["probe"].lr
        for name, parameter in network.named_parameters()
        if id(parameter) in rates and name.endswith(("fc1.weight", "embed", "head.weight"))
    }
    expected = {"blocks.10.mlp.fc1.weight": 0.8, "blocks.11.mlp.fc1.weight": 1, "head.weight": 1}
    assert trained == pytest.approx(expected)
