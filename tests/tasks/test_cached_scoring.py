"""A probe is scored from cached features, with the results that its network gives."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks import dinov2
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.evaluation.evaluation import predict_unseen
from tests.support.calibrated import CLASSES, swatch_dataset
from tests.support.constants import set_constants

pytestmark = pytest.mark.usefixtures("home")
CARD = ModelCard(network="dinov2_small", classes=CLASSES, preprocessing=Preprocessing(size=28))


@pytest.fixture
def computed(monkeypatch):
    """The sizes of the batches that went through a backbone, which has only one block."""
    set_constants(monkeypatch, dinov2_depth=1, dinov2_pooled_blocks=(1,))
    sizes = []
    features = dinov2.Dinov2.features

    def counting(network, images):
        sizes.append(len(images))
        return features(network, images)

    monkeypatch.setattr(dinov2.Dinov2, "features", counting)
    return sizes


def probe(folder, *, backbone_seed=0, head_seed=0, is_frozen=True):
    torch.manual_seed(backbone_seed)
    network = build_network(CARD)
    torch.manual_seed(head_seed)
    network.head.reset_parameters()
    card = replace(CARD, provenance={"backbone_was_trained": not is_frozen})
    write_model(folder, card, network.state_dict(), b"")
    return folder


def confidences(model, data):
    predictions = predict_unseen(model, data, ("train", "val", "test"), Limits())
    return [image.confidence for image in predictions.values()]


def test_a_new_head_runs_the_backbone_only_on_new_images(tmp_path, computed):
    confidences(probe(tmp_path / "old"), swatch_dataset(tmp_path / "few", each=10))
    assert sum(computed) == 30
    more = swatch_dataset(tmp_path / "more", each=12)
    found = confidences(probe(tmp_path / "new", head_seed=1), more)
    assert sum(computed) == 36

    expected = confidences(probe(tmp_path / "uncached", head_seed=1, is_frozen=False), more)
    assert sum(computed) == 72
    assert found == pytest.approx(expected, abs=1e-5)


def test_another_backbone_shares_no_features(tmp_path, computed):
    data = swatch_dataset(tmp_path / "data", each=10)
    confidences(probe(tmp_path / "one"), data)
    confidences(probe(tmp_path / "other", backbone_seed=1), data)
    assert sum(computed) == 60


def test_a_nearly_full_disk_is_not_used_for_features(tmp_path, home, computed, monkeypatch):
    data = swatch_dataset(tmp_path / "data", each=10)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**20))
    assert len(confidences(probe(tmp_path / "model"), data)) == 30
    assert not (home / "cache/features").exists()
