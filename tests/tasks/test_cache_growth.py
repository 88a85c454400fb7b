"""The caches of features and pixels over many nights of retraining, and across hardware."""

import os
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.embeddings import store
from pixkiln.tasks.embeddings.store import EmbeddingStore
from tests.support.data import look
from tests.support.images import colours, write

pytestmark = pytest.mark.usefixtures("home")
CARD = ModelCard(network="dinov2_small", classes=("a", "b"), preprocessing=Preprocessing(size=28))
PLAN = TrainingPlan(recipe=RECIPES["probe"], card=CARD, start=None, gpu=False, backbone_digest="1")
DAY = 86400


def train(folder, images, plan=PLAN):
    """Use the cache as a job does. Returns the number of images whose features it computed."""
    images = np.array(images)
    digests = [int(image).to_bytes(16, "little") for image in images]
    features = np.column_stack([images // 100, images % 100, images * 0 + 1]).astype(np.float16)
    cache = EmbeddingStore.for_training(plan)
    is_cached = cache.get(digests, folder / "cached.npy")
    if is_cached.any():
        assert np.array_equal(np.load(folder / "cached.npy"), features[is_cached])
    cache.add([digests[index] for index in np.flatnonzero(~is_cached)], features[~is_cached])
    return int((~is_cached).sum())


def let_days_pass(home, days):
    for entry in home.glob("cache/features/[!.]*"):
        last_use = entry.stat().st_mtime - days * DAY
        os.utime(entry, (time.time(), last_use))


@pytest.mark.full
@pytest.mark.parametrize(("kept_nights", "max_rows"), [(365, 365 * 5), (30, 600)])
def test_a_year_of_nightly_retraining_leaves_few_entries_and_no_open_file(
    tmp_path, home, kept_nights, max_rows
):
    open_files = psutil.Process().num_fds()
    for night in range(365):
        images = range(5 * max(0, night + 1 - kept_nights), 5 * (night + 1))
        assert train(tmp_path, [*images, images[0]]) == (5 if night else 6)
        let_days_pass(home, 1)
    assert psutil.Process().num_fds() <= open_files
    stored = [len(np.load(file)) for file in home.glob("cache/features/*/features.npy")]
    assert len(stored) < 40
    assert sum(stored) <= max_rows + 1


def test_a_monthly_model_keeps_its_features_and_a_replaced_backbone_does_not(tmp_path, home):
    replaced = replace(PLAN, backbone_digest="2")
    train(tmp_path, range(5))
    train(tmp_path, range(5), replaced)
    for _ in range(3):
        let_days_pass(home, 31)
        train(tmp_path, range(5), replace(PLAN, backbone_digest="nightly"))
        assert train(tmp_path, range(5)) == 0
    assert len(list(home.glob("cache/features/*/features.npy"))) == 2
    assert train(tmp_path, range(5), replaced) == 5


def test_features_are_reused_only_in_the_precision_that_they_were_computed_in(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "cpu_prefers_bfloat16", lambda _: True)
    assert train(tmp_path, range(5)) == 5
    monkeypatch.setattr(store, "cpu_prefers_bfloat16", lambda _: False)
    assert train(tmp_path, range(5)) == 5
    assert train(tmp_path, range(5), replace(PLAN, remote_target="cluster")) == 5
    for precision in ("bf16", "fp32"):
        plan = replace(PLAN, recipe=replace(PLAN.recipe, precision=precision))
        assert train(tmp_path, range(5), plan) == 0


@pytest.mark.full
def test_a_folder_that_grows_every_night_needs_few_packs_and_keeps_its_pixels(tmp_path):
    folder = tmp_path / "data"
    for night in range(70):
        scan = look(write(folder, colours(each=1, first=night)))
        assert scan.decoded == 2
        packs, rows = scan.pixels.locate([entry.digest for entry in scan.entries])
        assert len(packs) <= 32
    pixels = PackedImages(packs, rows, scan.preprocessing).take(np.arange(len(rows)))
    expected = [read_pixels(entry.file.location, scan.preprocessing) for entry in scan.entries]
    assert np.array_equal(pixels, expected)
