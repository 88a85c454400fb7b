"""The worker's side of a probe: its folds, and the cache of features."""

import os
from dataclasses import replace

import numpy as np
import pytest

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.splits import assign_folds
from pixkiln.tasks.embeddings.store import EmbeddingStore
from pixkiln.tasks.jobs.housekeeping import discard_weights
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.jobs.probe_files import collect_features, stage_probe
from pixkiln.tasks.jobs.staging import job_settings
from tests.support.data import look
from tests.support.images import colours, write

pytestmark = pytest.mark.usefixtures("home")
CARD = ModelCard(network="dinov2_small", classes=("a", "b"), preprocessing=Preprocessing(size=28))
PLAN = TrainingPlan(recipe=RECIPES["probe"], card=CARD, start=None, gpu=False, backbone_digest="1")


@pytest.fixture
def data(tmp_path):
    return prepared.build_dataset(look(write(tmp_path / "data", colours())))


def digests(*numbers):
    return [bytes([number]) * 16 for number in numbers]


def add(*numbers):
    rows = np.array([[number] * 3 for number in numbers], np.float16)
    EmbeddingStore.for_training(PLAN).add(digests(*numbers), rows)


def test_folds_keep_groups_together_and_spread_each_class():
    groups = np.arange(200) // 4
    labels = groups % 5
    folds = assign_folds(labels, groups, 0)
    assert all(len(set(folds[groups == group])) == 1 for group in range(50))
    assert all(np.bincount(labels[folds == fold]).tolist() == [8] * 5 for fold in range(5))


def test_the_two_images_of_a_class_are_in_different_folds():
    folds = assign_folds(np.arange(2000) // 2, np.arange(2000), 0)
    assert (folds[::2] != folds[1::2]).all()


@pytest.mark.parametrize(
    ("groups", "held_out"),
    [(np.zeros(9), 0), (np.arange(6000), 1200), (np.arange(400_000), 20_000)],
)
def test_one_group_gives_no_fold_and_a_large_dataset_gives_one(groups, held_out):
    folds = assign_folds(np.zeros(len(groups), int), groups, 0)
    assert folds.max() <= 0
    assert (folds == 0).sum() == held_out


def test_a_large_dataset_of_few_groups_holds_out_every_class():
    groups = np.arange(6000) % 8
    assert (assign_folds(groups // 2, groups, 0) >= 0).all()


def test_the_half_filled_file_of_an_interrupted_attempt_is_not_cached(tmp_path):
    add(1, 0)
    assert not EmbeddingStore.for_training(PLAN).get(digests(1), tmp_path / "cached.npy").any()


def test_features_are_found_by_content_across_the_entries_of_several_jobs(tmp_path):
    add(1, 2, 3)
    add(3, 4)
    is_cached = EmbeddingStore.for_training(PLAN).get(
        digests(4, 9, 3, 1, 1), tmp_path / "cached.npy"
    )
    assert is_cached.tolist() == [True, False, True, True, True]
    assert np.load(tmp_path / "cached.npy")[:, 0].tolist() == [4, 3, 1, 1]


@pytest.mark.parametrize(
    "change",
    [
        {"backbone_digest": "2"},
        {"gpu": True},
        {"card": replace(CARD, preprocessing=Preprocessing(size=56))},
    ],
)
def test_other_weights_precision_or_preprocessing_share_no_features(tmp_path, change):
    add(1)
    assert (
        not EmbeddingStore.for_training(replace(PLAN, **change))
        .get(digests(1), tmp_path / "x.npy")
        .any()
    )


def test_damaged_features_are_computed_again(tmp_path, home):
    add(1, 2)
    (file,) = home.glob("cache/features/*/features.npy")
    os.truncate(file, file.stat().st_size - 2)
    assert not EmbeddingStore.for_training(PLAN).get(digests(1, 2), tmp_path / "cached.npy").any()
    add(1, 2)
    assert EmbeddingStore.for_training(PLAN).get(digests(1, 2), tmp_path / "cached.npy").all()


@pytest.mark.parametrize("rented", [False, True])
def test_a_jobs_features_are_cached_unless_a_rented_server_made_them(tmp_path, data, rented):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    stage_probe(first, PLAN, data)
    images = data.counts["train"] + data.counts["val"]
    np.save(first / "new_features.npy", np.ones((images, 3), np.float16))
    collect_features(first, PLAN, data, rented=rented)
    stage_probe(second, PLAN, data)
    assert np.load(second / "probe.npy")["is_cached"].sum() == (0 if rented else images)


def test_a_lost_trial_that_train_resumes_gets_its_cached_features_again(tmp_path, data):
    EmbeddingStore.for_training(PLAN).add(
        prepared.split_digests(data, "train")[:1], np.ones((1, 3), np.float16)
    )
    job = Job("trial", JobRecord(settings={}, state="stopped"))
    job.save()
    stage_probe(job.folder, PLAN, data)
    discard_weights(job)
    stage_probe(job.folder, PLAN, data)
    assert np.load(job.folder / "probe.npy")["is_cached"].sum() == 1
    assert len(np.load(job.folder / "cached_features.npy")) == 1


def test_a_backbone_that_was_fine_tuned_is_scored_on_validation_images_alone(tmp_path, data):
    stage_probe(tmp_path, replace(PLAN, backbone_was_trained=True), data)
    folds = np.load(tmp_path / "probe.npy")["fold"].tolist()
    assert folds == [-1] * data.counts["train"] + [0] * data.counts["val"]


def test_a_job_of_a_released_recipe_has_no_setting_that_the_release_lacked(data):
    """Otherwise a job that the release began would not resume."""
    settings = job_settings("a", replace(PLAN, recipe=RECIPES["sprint"]), data)
    assert settings.keys().isdisjoint({"probe", "frozen_blocks", "layer_decay", "time_limit"})
    limited = job_settings("a", replace(PLAN, time_limit_minutes=5), data)
    assert (limited["probe"], limited["time_limit"]) == (True, 5)
