"""Starting from the weights of timm's networks, which are tiny and random here."""

import argparse
from dataclasses import replace

import numpy as np
import pytest
import torch

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.model.weights import load_start_weights, read_model, write_model
from pixkiln.model_zoo.networks.build import build_network, full_name
from pixkiln.tasks.registry.state_dicts import read_state_dict
from tests.support.jobs import make_job, train_in_process

pytestmark = pytest.mark.full  # timm is slow to import.
DINO = "vit_small_patch14_dinov2"
DEIT = "deit_tiny_distilled_patch16_224"
LEVIT = "levit_128s"


@pytest.fixture(autouse=True)
def one_block_deep(monkeypatch):
    import timm

    create_model = timm.create_model
    depths = {DINO: {"depth": 1}, DEIT: {"depth": 1}, LEVIT: {"depth": (1, 1, 1)}}
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create_model(name, **options, **depths[name])
    )


def card_of(name, size, classes=("r", "g", "b")):
    return ModelCard(
        network=f"timm/{name}", classes=classes, preprocessing=Preprocessing(size=size)
    )


def published(name, size):
    """Weights as somebody else trained them, for seven classes."""
    torch.manual_seed(0)
    return build_network(card_of(name, size, tuple("1234567"))).state_dict()


def start_from(weights, card, folder):
    """The weights of the network, once it has loaded `weights` as a run does."""
    write_model(folder, replace(card, classes=()), weights, b"")
    network = build_network(card)
    load_start_weights(network, card, folder)
    return network.state_dict()


def test_position_embeddings_are_resampled_as_timm_does(tmp_path):
    """facebookresearch/dinov2 issue 120"""
    import timm

    weights = published(DINO, 518)
    loaded = start_from(weights, card_of(DINO, 56), tmp_path / "start")
    options = {"img_size": 56, "pretrained_cfg_overlay": {"state_dict": weights}}
    expected = timm.create_model(DINO, pretrained=True, num_classes=3, **options).state_dict()
    body = [name for name in expected if not name.startswith("head.")]
    assert all(torch.equal(loaded[name], expected[name]) for name in body)


@pytest.mark.parametrize("head_only", [False, True])
@pytest.mark.parametrize(("name", "size"), [(DEIT, 224), (LEVIT, 64)])
def test_both_heads_of_a_distilled_network_are_new_and_trained(tmp_path, name, size, head_only):
    card = card_of(name, 64)
    weights = published(name, size)
    write_model(tmp_path / "start", replace(card, classes=()), weights, b"")
    changes = {"network": card.network, "head_only": head_only, "size": 64, "images": 24, "val": 6}
    trained = train_in_process(make_job(tmp_path, "finetune", job={"has_start": True}, **changes))

    _, after = read_model(tmp_path / "model")
    biases = [tensor for key, tensor in after.items() if key.endswith("bias") and len(tensor) == 3]
    assert len(biases) == 2 and all(bias.any() for bias in biases)  # timm starts them at zero.
    pixels = np.fromfile(tmp_path / "pixels", np.uint8).reshape(-1, 64, 64, 3)[24:]
    probabilities = Engine(tmp_path / "model").outputs(pixels)[0]
    loss = -np.log(probabilities[np.arange(6), np.arange(6) % 3]).mean()
    assert loss == pytest.approx(trained["validation"]["loss"], rel=1e-4)


@pytest.mark.parametrize("prefix", ["", "model.", "net.backbone."])
def test_a_checkpoint_of_timm_or_lightning_is_loaded(tmp_path, prefix):
    weights = published(DINO, 28)
    state_dict = {prefix + name: tensor for name, tensor in weights.items()}
    checkpoint = {"epoch": 3, "state_dict": state_dict | {"loss.weight": torch.ones(7)}}
    if not prefix:
        checkpoint["args"] = argparse.Namespace(model=DINO, lr=0.1)
    torch.save(checkpoint, tmp_path / "model_best.pth.tar")

    tensors = read_state_dict(tmp_path / "model_best.pth.tar").tensors
    loaded = start_from(tensors, card_of(DINO, 28), tmp_path / "start")
    body = [name for name in weights if not name.startswith("head.")]
    assert all(torch.equal(loaded[name], weights[name]) for name in body)


def test_weights_that_timm_cannot_resample_are_refused_with_the_size_to_use(tmp_path):
    with pytest.raises(InputError, match=r"attention_biases.*made it for image_size 224"):
        start_from(published(LEVIT, 224), card_of(LEVIT, 64), tmp_path / "start")


def test_a_missing_tensor_is_never_left_random(tmp_path):
    weights = published(DINO, 56)
    del weights["norm.weight"]
    with pytest.raises(InputError, match=r'"norm.weight" is missing'):
        start_from(weights, card_of(DINO, 28), tmp_path / "start")


def test_an_unknown_tag_gets_a_suggestion():
    assert full_name("resnet18.a1_in1k") == "timm/resnet18.a1_in1k"
    with pytest.raises(
        InputError, match=r'no weights "a1_in1" for resnet18. Did you mean "a1_in1k"'
    ):
        full_name("resnet18.a1_in1")
