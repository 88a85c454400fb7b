"""Loading a model folder, predicting with it, and building its network."""

import io
import json
import pickle

import pytest
import torch
from PIL import Image

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, ModelCard, Preprocessing, read_card
from pixkiln.model_zoo.model.weights import load_start_weights, read_model
from pixkiln.model_zoo.networks.build import build_network, fold_batch_norm, full_name
from tests.support.images import picture
from tests.support.models import make_model


@pytest.mark.parametrize(
    "network", [*BUILT_IN_NETWORKS, "resnet18", "squeezenet1_1", "googlenet", "timm/test_vit"]
)
def test_paths_bytes_and_pillow_images_agree(tmp_path, network):
    classifier = Classifier.load(make_model(tmp_path / "m", network=network, size=32))
    content = picture(0, side=50)
    (tmp_path / "a.png").write_bytes(content)
    results = classifier.predict(
        [tmp_path / "a.png", content, Image.open(io.BytesIO(content))], top_k=9
    )
    (alone,) = classifier.predict(str(tmp_path / "a.png"))
    assert [r.confidence for r in results] == pytest.approx([alone.confidence] * 3, abs=1e-5)
    assert sorted(label for label, _ in results[0].top_k) == classifier.classes
    assert sum(confidence for _, confidence in results[0].top_k) == pytest.approx(1)
    assert classifier.predict([]) == []


@pytest.mark.parametrize(("views", "is_flip_invariant"), [("plain", False), ("mirror", True)])
def test_the_stored_test_time_augmentation_is_used(tmp_path, views, is_flip_invariant):
    image = Image.open(io.BytesIO(picture(0)))
    classifier = Classifier.load(make_model(tmp_path / "m", views=views))
    flipped_image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    original, flipped = classifier.predict([image, flipped_image])
    assert (abs(original.confidence - flipped.confidence) < 1e-6) == is_flip_invariant


def test_weights_that_do_not_match_the_card_are_refused(tmp_path):
    folder = make_model(tmp_path / "m")
    weights = torch.load(folder / "weights.pt")
    weights["fc2.bias"] += 1
    torch.save(weights, folder / "weights.pt")
    with pytest.raises(ValueError, match="is not the file that"):
        Classifier.load(folder)


def test_pickled_code_in_the_weights_file_never_runs(tmp_path):
    folder = make_model(tmp_path / "m")

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (folder / "weights.pt").write_bytes(pickle.dumps(Trap(), 2))
    with pytest.raises(ValueError, match="holds more than tensors"):
        Classifier.load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_model_of_a_newer_format_is_refused(tmp_path):
    folder = make_model(tmp_path / "m")
    card = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(card | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade pixkiln"):
        Classifier.load(folder)


def test_a_warm_start_matches_classes_by_name(tmp_path):
    _, old = read_model(make_model(tmp_path / "old", ("ant", "bee", "cat")))
    card = read_card(make_model(tmp_path / "new", ("cat", "dog", "eel", "ant")))
    network = build_network(card)
    initial_row = network.fc2.weight[1].clone()
    load_start_weights(network, card, tmp_path / "old")
    assert torch.equal(network.conv1.weight, old["conv1.weight"])
    assert torch.equal(network.fc2.weight[[0, 3]], old["fc2.weight"][[2, 0]])
    assert torch.equal(network.fc2.weight[1], initial_row)


def test_only_a_network_that_torchvision_lacks_gets_the_timm_prefix():
    assert full_name("resnet50") == "resnet50"
    assert full_name("resnet10t") == "timm/resnet10t"


def test_a_misspelt_network_gets_a_suggestion():
    with pytest.raises(ValueError, match='Did you mean "resnet18"'):
        full_name("resnt18")


@pytest.mark.parametrize("name", ["simple_cnn", "resnet50", "mobilenet_v3_small", "densenet121"])
def test_folding_batch_norm_changes_no_prediction(name):
    card = ModelCard(network=name, classes=("a", "b"), preprocessing=Preprocessing(size=32))
    torch.manual_seed(0)
    # In double precision, the tolerance can be far below the small logits of an untrained network.
    network = build_network(card).double()
    images = torch.randn(4, 3, 32, 32, dtype=torch.float64)
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.momentum = None
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.uniform_(-0.5, 0.5)
        network(images)  # This sets the running statistics.
        expected = network.eval()(images)
        fold_batch_norm(network)
        torch.testing.assert_close(network(images), expected, atol=1e-6, rtol=1e-6)
    assert sum(isinstance(m, torch.nn.BatchNorm2d) for m in network.modules()) < len(norms)
