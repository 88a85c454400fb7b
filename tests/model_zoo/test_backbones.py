"""Every row of the table of backbones works, with random weights and no download."""

import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.model.classifier import Classifier
from pixkiln.model_zoo.model.weights import load_start_weights, write_model
from pixkiln.model_zoo.networks import backbones, local
from pixkiln.model_zoo.networks.backbones import BACKBONES, Backbone
from pixkiln.model_zoo.networks.build import build_network, freeze_blocks
from pixkiln.model_zoo.networks.heads import SplitNetwork, linear_heads
from tests.support.jobs import make_job, train_in_process

SIZE = 32
TIMM_ROW = Backbone(
    name="timm/convnext_atto",
    repository="timm/convnext_atto.d2_in1k",
    cost=lambda size: size**2,
    block_names=r"stages\.\d\.blocks\.\d+",
    depth=12,
)


@pytest.fixture(autouse=True)
def with_a_row_from_timm(monkeypatch):
    monkeypatch.setitem(BACKBONES, TIMM_ROW.name, TIMM_ROW)


def card_of(name):
    return ModelCard(network=name, classes=("a", "b"), preprocessing=Preprocessing(size=SIZE))


def network_of(name):
    return build_network(card_of(name)).eval()


@pytest.mark.parametrize("name", [*sorted(BACKBONES.keys() - {local.NAME}), TIMM_ROW.name])
@torch.no_grad()
def test_a_row_splits_into_features_and_a_head_that_a_probe_can_fit(name):
    network = network_of(name)
    split = SplitNetwork(network, name)
    (head,) = linear_heads(network, name)
    torch.nn.init.normal_(head.weight)  # A ViT's starts at zero.
    images = torch.randn(2, 3, SIZE, SIZE)

    features = split.features(images)
    logits, embedding = split.classify(features)

    assert features.shape == (2, split.width)
    assert not torch.equal(features[0], features[1])
    assert torch.allclose(logits, network(images))
    assert embedding.shape[1] == split.embedding_width > 0
    assert head.bias is not None
    assert len(backbones.blocks(network, name)) == BACKBONES[name].depth
    assert 0 < BACKBONES[name].cost(112) < BACKBONES[name].cost(224)


PROBE_ROWS = [
    pytest.param(name, marks=pytest.mark.full)
    for name in filter(backbones.is_probe_backbone, BACKBONES)
]


@pytest.mark.parametrize("name", [*PROBE_ROWS, TIMM_ROW.name])
def test_a_probe_on_a_row_learns_and_predicts(tmp_path, name):
    job = make_job(tmp_path, "probe", images=24, val=6, size=SIZE, network=name)
    assert train_in_process(job)

    pixels = np.fromfile(job / "pixels", np.uint8).reshape(-1, SIZE, SIZE, 3)
    predictions = Classifier.load(job / "model", device="cpu").predict(pixels[:6])
    assert [each.label for each in predictions] == ["r", "g", "b"] * 2


@pytest.mark.parametrize(("count", "first_trained"), [(4, "stages.2.blocks.0"), (12, "head.fc")])
def test_freezing_takes_the_layers_between_blocks_and_spares_the_head(count, first_trained):
    network = network_of(TIMM_ROW.name)
    freeze_blocks(network, TIMM_ROW.name, count)
    trained = [name for name, each in network.named_parameters() if each.requires_grad]
    assert trained[0].startswith(first_trained)


@pytest.mark.parametrize("name", ["convnext_tiny", "convnext_atto"])
@torch.no_grad()
def test_a_convnext_is_torchvisions_network_and_computes_what_timms_does(tmp_path, name):
    published = timm.create_model(name, num_classes=2, ls_init_value=0.5).eval()
    weights = backbones.renamed(published.state_dict(), BACKBONES[name].renames)
    write_model(tmp_path / "start", card_of(name), weights, b"")
    network = network_of(name)
    load_start_weights(network, card_of(name), tmp_path / "start")

    images = torch.randn(2, 3, SIZE, SIZE)
    assert isinstance(network, torchvision.models.ConvNeXt)
    assert torch.allclose(network(images), published(images), atol=1e-4)


@torch.no_grad()
def test_the_mobilenets_embedding_is_that_of_timms(tmp_path):
    name = "mobilenet_v3_pooled"
    published = timm.create_model("mobilenetv3_large_100", num_classes=0)
    images = torch.randn(8, 3, SIZE, SIZE)
    for _ in range(30):  # Without batch norm's statistics, the activations would fade to nothing.
        published(images)
    weights = backbones.renamed(published.state_dict(), BACKBONES[name].renames)
    write_model(tmp_path / "start", card_of(name), weights, b"")
    network = network_of(name)
    load_start_weights(network, card_of(name), tmp_path / "start")

    expected = published.eval()(images)
    assert expected.std(0).mean() > 0.01
    assert torch.allclose(network.logits_and_embedding(images)[1], expected, atol=1e-3)


def test_a_query_a_key_and_a_value_are_fused_in_that_order():
    weights = {"a.key.bias": torch.tensor([2]), "a.value.bias": torch.tensor([3])}
    weights["a.query.bias"] = torch.tensor([1])
    fused = backbones.renamed(weights, (("query|key|value", "qkv"),))
    assert {name: each.tolist() for name, each in fused.items()} == {"a.qkv.bias": [1, 2, 3]}


def test_the_table_needs_no_torch():
    program = f"import sys, {backbones.__name__}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
