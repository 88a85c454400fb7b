"""Finding copies by their pixels, and what they do to a test score."""

import io

import numpy as np
import pytest
from PIL import Image

from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets import near_duplicates
from pixkiln.tasks._datasets.leakage import joined_groups, leakage_warning
from pixkiln.tasks._datasets.prepared import build_dataset
from pixkiln.tasks._inference.evaluation import TEST_SPLIT, evaluate_model
from pixkiln.tasks._reports.scores import score_caveats
from tests.support.calibrated import finished_job
from tests.support.data import look
from tests.support.images import encode, write
from tests.support.scenes import scene, smaller_copy

pytestmark = pytest.mark.usefixtures("home")


class Images:
    def __init__(self, pictures, size=96):
        resized = [Image.open(io.BytesIO(each)).resize((size, size)) for each in pictures]
        self.take = np.stack(resized).__getitem__
        self.size = size
        self._count = len(resized)

    def __len__(self):
        return self._count


def groups_of(*pictures):
    return near_duplicates.near_duplicate_groups(Images(pictures), side=96).tolist()


def as_png(values):
    return encode(Image.fromarray(np.clip(values, 0, 255).astype(np.uint8)))


def test_resized_and_recompressed_copies_join_their_original_and_nothing_else():
    originals = [scene(seed) for seed in range(60)]
    copies = [smaller_copy(picture) for picture in originals[:20]]
    assert groups_of(*originals, *copies) == [*range(60), *range(20)]


def test_images_that_are_alike_only_from_afar_are_no_copies():
    rng = np.random.default_rng(0)
    grain = [as_png(rng.normal(128, 8, (96, 96, 3))) for _ in range(20)]
    assert groups_of(*grain) == list(range(20))

    whole = np.array(Image.open(io.BytesIO(scene(0))), float)
    dented = whole.copy()
    dented[42:48, 42:48] += 35
    assert groups_of(as_png(whole), as_png(dented)) == [0, 1]


def test_blank_images_are_copies_only_if_they_have_one_colour():
    colours = [(9, 9, 9), (10, 10, 10), (200, 200, 200), (0, 0, 80)]
    assert groups_of(*(as_png(np.full((96, 96, 3), each)) for each in colours)) == [0, 0, 2, 3]


def test_the_pairs_to_confirm_grow_with_the_images_even_if_all_are_alike():
    signatures = np.random.default_rng(0).normal(0, 0.5, (3000, 48)).astype(np.float32)
    signatures[1000:] = 0
    assert 3000 <= len(near_duplicates._candidates(signatures)) <= 3 * 3000


def test_near_duplicates_share_a_fold_unless_they_are_most_of_their_class(tmp_path):
    files = {f"train/scene/{seed}.jpg": scene(seed) for seed in range(6)}
    files["train/scene/copy.jpg"] = smaller_copy(scene(0))
    files |= {f"train/blank/{n}.png": as_png(np.full((96 + n, 96, 3), 9)) for n in range(4)}
    files |= {"val/scene/a.jpg": scene(6), "test/scene/b.jpg": scene(7)}
    groups = joined_groups(build_dataset(look(write(tmp_path / "data", files))), "train")
    assert sorted(np.unique(groups, return_counts=True)[1]) == [1] * 9 + [2]


def test_a_score_is_also_given_without_the_test_images_that_have_a_copy_in_training(tmp_path):
    files = {}
    for number in range(12):
        colour = ("red", "green", "blue")[number % 3]
        files[f"train/{colour}/{number}.png"] = picture = scene(number, colour)
        if number < 3:
            files[f"test/{colour}/copy.jpg"] = smaller_copy(picture)
    # The model goes by colour, so it gets the first of these wrong.
    files["test/red/wrong.png"] = scene(20, "blue")
    files["test/red/right.png"] = scene(21, "red")
    data = build_dataset(look(write(tmp_path / "data", files), size=64))

    assert "3 of the 5 test images" in leakage_warning(data)
    assert "test/blue/copy.jpg" in leakage_warning(data)
    model = finished_job(tmp_path, data) / "model"
    scores = evaluate_model(model, data, TEST_SPLIT, Limits())
    assert (scores.accuracy, scores.near_duplicates) == (0.8, 3)
    assert scores.accuracy_without_near_duplicates == 0.5
    assert "Without them, accuracy is 50.00%" in score_caveats(scores, data.classes)[0]

    assert leakage_warning(build_dataset(look(tmp_path / "data", exclude=["*copy*"]))) is None
