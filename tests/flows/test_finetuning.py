"""Real pretrained weights, on a few real photos."""

import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from pixkiln import flows, tasks
from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.model.end_to_end import Normalize
from pixkiln.model_zoo.model.weights import load_start_weights
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.model_zoo.networks.heads import SplitNetwork
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.plan import make_plan
from tests.support import weights
from tests.support.data import look
from tests.support.images import write
from tests.support.jobs import result as job_result

pytestmark = pytest.mark.full


@pytest.fixture
def insects(real_data, tmp_path):
    kept = {}
    with tarfile.open(real_data / "ants-bees.tar.gz") as archive:
        for member in sorted(archive, key=lambda member: member.name):
            folder = member.name.rpartition("/")[0]
            if member.name.endswith(".jpg") and sum(folder in name for name in kept) < 20:
                kept[member.name] = archive.extractfile(member).read()
    return str(write(tmp_path / "insects", kept))


def test_fine_tuned_weights_from_the_hub_tell_ants_from_bees(site, need, insects, tmp_path):
    need(weights.cached("resnet18"), "weights from: python -m tests.support.weights")
    model = {"model": weights.BY_HUB_NAME, "head_only": False, "image_size": 128}
    result = flows.train(insects, name=tmp_path.name, output=str(tmp_path), epochs=12, **model)
    assert result.accuracy >= 0.75
    assert read_card(tmp_path / "model").network == model["model"]


def test_the_renamed_weights_of_a_vit_tell_ants_from_bees(need, insects, home):
    """Each photo's features are nearest to those of a photo of its own class."""
    need(weights.cached("vit_b_16"), "weights from: python -m tests.support.weights")
    params = tasks.TrainParameters(dataset=insects, model="vit_b_16")
    chooser = RecipeChooser(params.model_spec(), Settings())
    plan = make_plan(chooser, build_dataset(look(insects, size=224)), None, gpu=False)
    network = build_network(plan.card).eval().requires_grad_(False)
    load_start_weights(network, plan.card, plan.start)

    photos = [sorted(Path(insects).rglob(f"train/{name}/*.jpg"))[:5] for name in ("ants", "bees")]
    preprocessing = plan.card.preprocessing
    pixels = np.stack([read_pixels(photo, preprocessing) for photo in photos[0] + photos[1]])
    images = Normalize(preprocessing)(torch.from_numpy(pixels))
    features = functional.normalize(SplitNetwork(network, "vit_b_16").features(images))
    nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
    assert (nearest // 5 == torch.arange(10) // 5).sum() >= 9


def test_the_default_for_photos_is_a_probe_and_retraining_computes_only_new_features(
    site, need, insects, tmp_path
):
    for network in ("dinov2_small", "mobilenet_v3_pooled"):
        need(weights.cached(network), "weights from: python -m tests.support.weights")
    new_image = min(Path(insects).rglob("train/ants/*.jpg"))
    held_back = new_image.rename(tmp_path / "held_back")
    common = {"name": tmp_path.name, "image_size": 112}
    first = flows.train(insects, output=str(tmp_path), processes=2, **common)
    assert first.accuracy >= 0.85
    assert read_card(tmp_path / "model").network == "dinov2_small"

    held_back.rename(new_image)
    second = flows.train(insects, warm_start=True, **common)
    jobs = [job_result(site.home / "jobs" / run.job_id) for run in (first, second)]
    assert [job["steps"] for job in jobs] == [39, 1]
    assert second.comparison.champion == first.accuracy

    compact = flows.train(insects, name=tmp_path.name, recipe="compact", output=str(tmp_path))
    assert read_card(tmp_path / "model").network == "mobilenet_v3_pooled"
    assert compact.accuracy >= 0.75
    report = (tmp_path / "report.html").read_text()
    assert "Prediction speed" in report
    assert re.search(r"\d times", report)


def test_weights_from_a_file_and_upright_photos(site, need, insects, real_data, tmp_path):
    """fastai/fastai issue 3565."""
    file = tmp_path / "resnet18.safetensors"
    file.symlink_to(need(weights.cached("resnet18"), "the weights of resnet18"))
    result = flows.train(insects, model="resnet18", weights=str(file), output=str(tmp_path))
    assert result.accuracy >= 0.75

    # The eight files differ only in their EXIF orientation and one printed digit.
    rotated = sorted(str(path) for path in (real_data / "orientation").glob("*.jpg"))
    predictions = Classifier.load(tmp_path / "model").predict(rotated, top_k=2)
    confidences = [dict(prediction.top_k)["ants"] for prediction in predictions]
    assert len(confidences) == 8 and max(confidences) - min(confidences) < 0.15

    # Another model takes another size, and the gate gives each its own.
    scratch = flows.train(insects, recipe="sprint", epochs=1)
    assert not scratch.promoted and scratch.comparison.champion == result.accuracy
