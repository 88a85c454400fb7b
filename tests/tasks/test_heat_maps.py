"""Heat maps must find the patch that decides the class, whatever the kind of network."""

import io
import zipfile
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.end_to_end import Normalize
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.model_zoo.networks.custom import code_digest, trust
from pixkiln.model_zoo.networks.dinov2 import adapt_weights
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.evaluation.heat_maps import Explainer
from pixkiln.tasks.evaluation.scores import ScoredImage
from pixkiln.tasks.planning.pretrained import fetch_pretrained
from pixkiln.tasks.prediction.heat_map_files import check_heat_map_folder, write_heat_maps
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.reports.mistakes import Mistake, with_heat_maps
from tests.support import weights
from tests.support.commands import run_command
from tests.support.images import encode, picture, write
from tests.support.models import make_model

pytestmark = pytest.mark.usefixtures("home")
SIZE = 32
PATCH = 8
TRANSFORMER = """
from torchvision.models import VisionTransformer

def build(classes, image_size):
    return VisionTransformer(image_size, 4, 2, 2, 16, 32, num_classes=classes)
"""
NO_GRADIENTS = """
from torch import nn

class Detached(nn.Linear):
    def forward(self, images):
        return super().forward(images.detach().mean((2, 3)))

def build(classes, image_size):
    return Detached(3, classes)
"""


@cache
def planted(count, seed):
    """Noise with a patch somewhere, which is red in class 0 and blue in class 1."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(60, 200, (count, SIZE, SIZE, 3), np.uint8)
    labels = np.arange(count) % 2
    corners = rng.integers(0, SIZE - PATCH + 1, (count, 2))
    for image, label, (top, left) in zip(pixels, labels, corners, strict=True):
        image[top : top + PATCH, left : left + PATCH] = (0, 0, 255) if label else (255, 0, 0)
    return pixels, labels, corners


def trained_model(folder, network, code="", steps=30):
    trust([code_digest(code)])
    torch.manual_seed(0)
    preprocessing = Preprocessing(size=SIZE)
    card = ModelCard(network=network, code=code, classes=("a", "b"), preprocessing=preprocessing)
    model = build_network(card)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        pixels, labels, _ = planted(16, step)
        logits = model(Normalize(preprocessing)(torch.from_numpy(pixels)))
        optimizer.zero_grad()
        functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
        optimizer.step()
    write_model(folder, card, model.state_dict(), b"")
    return folder


def is_on_patch(row, column, corner):
    """Rows and columns count from 0 to 1. A coarse map may miss the patch's edge by a little."""
    offsets = np.array([row, column]) * SIZE - corner
    return bool((np.abs(offsets - PATCH / 2) <= PATCH / 2 + 3).all())


def hits(explainer, images, labels, corners):
    """How many images get the right label, with the hottest place on their patch."""
    count = 0
    for pixels, label, corner in zip(images, labels, corners, strict=True):
        name, heat = explainer.explain(pixels)
        hottest = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / len(heat)
        count += name == "ab"[label] and is_on_patch(*hottest, corner)
    return count


@pytest.mark.parametrize(
    ("network", "code"), [("simple_cnn", ""), ("sprint_net", ""), ("tiny_vit", TRANSFORMER)]
)
def test_the_hottest_place_is_the_patch_that_decides_the_class(tmp_path, network, code):
    explainer = Explainer(trained_model(tmp_path / "model", network, code))
    # By chance it would be about 4. The transformer's count depends on its random start.
    assert hits(explainer, *planted(20, 1000)) >= (11 if code else 16)


def test_of_two_patches_the_map_shows_the_one_that_speaks_for_the_class(tmp_path):
    explainer = Explainer(trained_model(tmp_path / "model", "tiny_vit", TRANSFORMER))
    pixels = np.full((SIZE, SIZE, 3), 130, np.uint8)
    pixels[:PATCH, :PATCH] = (255, 0, 0)
    pixels[-PATCH:, -PATCH:] = (0, 0, 255)

    def is_top_left(*arguments):
        heat = explainer.explain(pixels, *arguments).heat
        return heat[:2, :2].max() > heat[-2:, -2:].max()

    assert [is_top_left("a"), is_top_left("b"), is_top_left("a", True)] == [True, False, False]


@pytest.mark.full
def test_the_default_probe_points_at_the_patch_too(tmp_path, need):
    need(weights.cached("dinov2_small"), "weights from: python -m tests.support.weights")
    preprocessing = Preprocessing(size=112)
    card = ModelCard(network="dinov2_small", classes=("a", "b"), preprocessing=preprocessing)
    network = build_network(card).requires_grad_(False)
    pretrained = adapt_weights(fetch_pretrained(card.network).tensors, network)
    network.load_state_dict(pretrained, strict=False)

    def enlarged(pixels):
        return np.stack([Image.fromarray(image).resize((112, 112)) for image in pixels])

    pixels, labels, _ = planted(40, 0)
    features = network.features(Normalize(preprocessing)(torch.from_numpy(enlarged(pixels))))
    direction = (features[labels == 1].mean(0) - features[labels == 0].mean(0)) / features.var(0)
    network.head.weight.copy_(torch.stack([-direction, direction]))
    network.head.bias.copy_(-network.head.weight @ features.mean(0))
    write_model(tmp_path / "model", card, network.state_dict(), b"")

    pixels, labels, corners = planted(10, 1000)
    assert hits(Explainer(tmp_path / "model"), enlarged(pixels), labels, corners) >= 9


@pytest.mark.parametrize("network", ["resnet18", "timm/convnext_atto"])
def test_a_convolutional_network_is_explained_by_its_last_fine_feature_map(tmp_path, network):
    model = make_model(tmp_path / "model", network=network, size=128)
    heat = Explainer(model).explain(np.asarray(Image.open(io.BytesIO(picture(0, side=128))))).heat
    assert heat.shape == (8, 8)
    assert 0 <= heat.min() < heat.max() == 1


@pytest.mark.usefixtures("shortcuts")
def test_the_command_draws_the_heat_over_the_patch_in_the_images_own_proportions(tmp_path):
    model = trained_model(tmp_path / "model", "sprint_net")
    pixels, _, corners = planted(20, 1000)
    images = write(
        tmp_path / "in", {"a.png": encode(Image.fromarray(pixels[0]).resize((640, 320)))}
    )
    run_command("predict", images, "--model", model, "--explain", tmp_path / "maps")

    (file,) = (tmp_path / "maps").glob("a-*.png")
    drawn = np.asarray(Image.open(file), int)
    assert drawn.shape == (320, 640, 3)
    redness = drawn[..., 0] - drawn[..., 1]
    row, column = np.unravel_index(redness.argmax(), redness.shape)
    assert is_on_patch(row / 320, column / 640, corners[0])


def test_each_image_gets_its_own_file_once(tmp_path):
    model = resolve_model(str(make_model(tmp_path / "model")))
    files = {"a/1.png": picture(1), "b/1.png": picture(2), "bad.png": b"x", "notes.txt": b"x"}
    sources = [str(write(tmp_path / "in", files)), str(tmp_path / "more.zip")]
    with zipfile.ZipFile(sources[1], "w") as archive:
        archive.writestr("c/1.png", picture(3))

    def counts():
        result = write_heat_maps(model, sources, str(tmp_path / "maps"), Limits())
        return result.written, result.kept

    assert counts() == (3, 0)
    write(tmp_path / "in", {"a/1.png": picture(4, side=20)})
    assert counts() == (1, 2)
    assert len(list((tmp_path / "maps").glob("1-*.png"))) == 3


def test_a_folder_among_the_images_is_refused(tmp_path):
    with pytest.raises(InputError, match="would be read as input images"):
        check_heat_map_folder(str(tmp_path / "maps"), [str(tmp_path)])
    check_heat_map_folder(str(tmp_path / "maps"), [str(tmp_path / "*.jpg")])


def test_a_reports_mistakes_get_heat_maps_unless_the_network_has_no_gradients(tmp_path, run_log):
    mistake = Mistake(ScoredImage("a", "b", True, 0.9), "x.png", planted(1, 0)[0][0])
    (explained,) = with_heat_maps(make_model(tmp_path / "cnn", size=SIZE), [mistake])
    assert explained.heat_map.shape == mistake.pixels.shape

    (plain,) = with_heat_maps(trained_model(tmp_path / "no", "mine", NO_GRADIENTS, 0), [mistake])
    assert plain.heat_map is None
    assert "The report has no heat maps. mine gives no gradients" in run_log[-1]


def test_a_gpu_gives_the_map_that_the_cpu_gives(gpus, tmp_path):
    model = make_model(tmp_path / "model", size=SIZE, views="mirror")
    pixels = planted(1, 0)[0][0]
    expected = Explainer(model).explain(pixels)
    found = Explainer(model, "cuda:1").explain(pixels)
    assert gpus.contexts == {1}
    assert found.heat.max() > 0
    assert found.heat == pytest.approx(expected.heat, abs=1e-4)
