"""What `auto` tries, in which time, and what it finds out about the images beforehand."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.symmetry import Symmetry, find_symmetry
from pixkiln.tasks.planning.selection import Candidate, new_selection
from pixkiln.tasks.tuning.candidates import GPU_SPEED, REFERENCE_SPEED, Problem
from pixkiln.tasks.tuning.evidence import Evidence, margin, trial_splits
from tests.support.data import look
from tests.support.images import colours, encode, write

PROBE = replace(RECIPES["probe"], image_size=224)
SPRINT = replace(RECIPES["sprint"], image_size=64, epochs=15)


def problem(images=700, **changes):
    facts = {"classes": 4, "side": 640, "symmetry": Symmetry(True, False), "gpu": False}
    facts |= {"speed": REFERENCE_SPEED, "has_time_limit": False}
    return Problem(images=images, scored_images=round(0.7 * images), **facts | changes)


def tried_in(problem, first=PROBE, *, seconds=None, is_good_enough=False):
    """All that is tried while the first candidate leads."""
    tried = [first]
    while True:
        left = seconds or problem.default_seconds_left(tried)
        recipe = problem.next_candidate(tried, first, left, is_good_enough=is_good_enough)
        if recipe is None:
            return tried
        tried.append(recipe)


def names(recipes):
    return [f"{recipe.network}@{recipe.image_size}" for recipe in recipes[1:]]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["resnet18_local@448", "convnext_tiny@224"]),
        ({"side": 224}, ["resnet18_local@224", "convnext_tiny@224", "convnext_atto@64"]),
        ({"side": 128}, ["convnext_atto@64", "convnext_tiny@224"]),
        ({"classes": 81}, ["convnext_tiny@224", "convnext_atto@64"]),
        ({"images": 100_000}, ["convnext_tiny@224", "convnext_atto@224"]),
    ],
)
def test_what_photos_get_without_a_time_limit(changes, expected):
    assert names(tried_in(problem(**changes))) == expected


def test_thumbnails_get_pretrained_networks_and_leave_most_time_to_a_convnet():
    cells = problem(side=64, symmetry=Symmetry(True, True))
    tried = tried_in(cells, SPRINT)
    assert names(tried) == ["dinov2_small@112", "convnext_atto@96"]
    winner = cells.winner(tried[-1], cells.default_seconds_left(tried))
    assert winner.epochs >= 3 * tried[-1].epochs
    assert (winner.rotation, winner.views, winner.keep) == (180, "turns", "end")


def test_images_with_a_left_and_a_right_are_never_flipped():
    letters = problem(side=32, symmetry=Symmetry(False, False))
    convnet = tried_in(letters, SPRINT)[-1]
    assert (convnet.mirror, convnet.views, convnet.rotation) == ("never", "plain", 10)
    x_rays = problem(symmetry=Symmetry(False, False), has_time_limit=True)
    assert x_rays.winner(PROBE, 3600).mirror == "never"


def test_more_time_buys_a_larger_backbone_and_then_fine_tuning():
    limited = problem(has_time_limit=True)
    assert tried_in(problem(), is_good_enough=True) == [PROBE]
    assert tried_in(limited, seconds=150) == [PROBE]
    assert names(tried_in(limited, seconds=3000, is_good_enough=True)) == [
        "convnext_tiny@224",
        "dinov2_base@224",
        "dinov2_small@336",
    ]
    assert limited.winner(PROBE, 200) == PROBE == problem().winner(PROBE, 3000)
    tuned = limited.winner(PROBE, 3000)
    assert (tuned.head_only, tuned.frozen_blocks, tuned.epochs) == (False, 8, 40)


def test_the_leading_probe_is_tried_at_a_larger_size_unless_the_images_are_small():
    tiny, base = (replace(PROBE, network=name) for name in ("convnext_tiny", "dinov2_base"))

    def after(leader, **changes):
        tried = [PROBE, tiny, base]
        return problem(**changes).next_candidate(tried, leader, 9000, is_good_enough=True)

    assert after(base, has_time_limit=True) == replace(base, image_size=336)
    assert after(tiny, has_time_limit=True) == replace(tiny, image_size=320)
    assert after(base, has_time_limit=True, side=128) is None


@pytest.mark.parametrize(
    ("side", "seconds", "expected"),
    [
        (64, 900, ("convnext_atto", 128)),
        (64, 2000, ("convnext_tiny", 96)),
        (64, 90_000, ("convnext_tiny", 128)),
        (640, 4000, ("convnext_atto", 224)),
        (640, 90_000, ("convnext_tiny", 224)),
    ],
)
def test_more_time_buys_a_larger_convnet_and_not_more_epochs(side, seconds, expected):
    limited = problem(side=side, has_time_limit=True, symmetry=Symmetry(True, True))
    winner = limited.winner(replace(RECIPES["convnet"], image_size=96), seconds)
    assert (winner.network, winner.image_size) == expected
    assert (winner.epochs, winner.views) == (40, "turns")


def test_a_time_limit_is_planned_from_the_time_that_the_leaders_trial_took():
    limited = problem(side=64, has_time_limit=True)
    trial = tried_in(limited, SPRINT, seconds=2000)[2]
    assert limited.winner(trial, 2000).network == "convnext_tiny"
    assert limited.paced_by(trial, 200).winner(trial, 2000).network == "convnext_atto"
    assert problem(side=64).paced_by(trial, 200) == problem(side=64)

    assert limited.winner(PROBE, 500).head_only
    assert not limited.paced_by(PROBE, 60).winner(PROBE, 500).head_only
    assert limited.paced_by(PROBE, 1).winner(PROBE, 300).head_only  # The features were cached.

    many = problem(20_000, has_time_limit=True)
    on_sample = many.paced_by(PROBE, 400).pace
    assert many.paced_by(PROBE, 4000, is_first=True).pace == pytest.approx(on_sample)


def test_a_gpu_tries_everything_at_full_size_and_fine_tunes_the_winner():
    on_gpu = problem(gpu=True, speed=GPU_SPEED)
    first = replace(PROBE, network="dinov2_base", head_only=False)
    tried = tried_in(on_gpu, first)
    assert names(tried) == ["resnet18_local@640", "convnext_tiny@224", "convnext_atto@224"]
    assert not on_gpu.winner(tried[1], 300).head_only
    assert on_gpu.winner(first, 300) == first
    convnet = on_gpu.winner(tried[3], 300)
    assert (convnet.network, convnet.epochs) == ("convnext_tiny", 40)


def evidence(is_correct, labels, metric="accuracy"):
    count = len(labels)
    return Evidence(
        images=np.arange(count),
        brier=1 - np.array(is_correct, np.float32),
        is_correct=np.array(is_correct, bool),
        is_first_fold=np.arange(count) % 5 == 0,
        labels=np.array(labels),
        metric=metric,
    )


def test_a_probe_that_only_names_the_largest_class_is_not_good_enough():
    is_correct = [1] * 92 + [0] * 8
    assert evidence(is_correct, [0, 1] * 50).is_good_enough(is_probe=True)
    assert not evidence(is_correct, [0, 1] * 50).is_good_enough(is_probe=False)
    assert not evidence(is_correct, [0] * 92 + [1] * 8).is_good_enough(is_probe=True)


def test_the_metric_decides_how_much_a_rare_class_counts():
    is_correct, labels = [1] * 9 + [0], [0] * 9 + [1]
    assert evidence(is_correct, labels).score.brier == pytest.approx(0.1)
    assert evidence(is_correct, labels, "macro_f1").score.brier == pytest.approx(0.5)


def test_the_margin_grows_with_the_images_on_which_two_candidates_differ():
    labels = [0] * 100
    leader = evidence([1, 0] * 50, labels)
    assert margin(leader, leader) == 0
    assert margin(evidence([0, 1] * 50, labels), leader) == pytest.approx(0.25 * 0.1)


def dataset(folder, files, **options):
    return prepared.build_dataset(look(write(folder, files), **options))


def test_a_trial_sees_no_test_image_and_no_group_of_its_held_out_images(home, tmp_path):
    data = dataset(tmp_path / "data", colours(each=60), group_by=r"(\w+/\d)")
    count = data.counts["train"] + data.counts["val"]
    train, val = trial_splits(data, evidence([1] * count, [0] * count).among(np.arange(12)))
    trial = prepared.resized(prepared.resplit(data, train, val), 16, Limits())
    assert len(train) and len(val)
    assert not prepared.split_digests(trial, "test")
    own = set(prepared.split_digests(trial, "train", "val"))
    assert own <= set(prepared.split_digests(data, "train", "val"))
    assert set(prepared.split_groups(trial, "train")).isdisjoint(
        prepared.split_groups(trial, "val")
    )


def test_a_resized_dataset_keeps_its_splits_and_labels(home, tmp_path):
    data = dataset(tmp_path / "data", colours())
    larger = prepared.resized(data, 24, Limits())
    assert (larger.digest, larger.counts) == (data.digest, data.counts)
    for split in ("train", "val", "test"):
        images = prepared.split_images(larger, split)
        pixels = images.take(np.arange(len(images)))
        assert pixels.shape[1] == 24
        is_red = pixels.mean((1, 2)).argmax(1) == 0
        assert np.array_equal(is_red, images.labels == data.classes.index("red"))


def arrows(turns, mirrored):
    """An L with noise. Each image has one of these quarter turns, and is perhaps mirrored."""
    rng = np.random.default_rng(0)
    files = {}
    for number in range(200):
        pixels = rng.uniform(0, 150, (16, 16))
        pixels[2:14, 3:5] = pixels[12:14, 3:9] = 255
        pixels = np.rot90(pixels[:, :: rng.choice([1, -1]) if mirrored else 1], rng.choice(turns))
        files[f"{'ab'[number % 2]}/{number}.png"] = encode(Image.fromarray(pixels.astype("u1")))
    return files


@pytest.mark.parametrize(
    ("turns", "mirrored", "expected"),
    [([0], False, (False, False)), ([0], True, (True, False)), (range(4), True, (True, True))],
)
def test_the_images_show_whether_they_may_be_mirrored_and_turned(
    home, tmp_path, turns, mirrored, expected
):
    assert find_symmetry(dataset(tmp_path / "data", arrows(turns, mirrored))) == expected


def test_only_a_run_that_leaves_the_model_open_has_a_choice(home, tmp_path):
    small = dataset(tmp_path / "data", colours())
    data = replace(small, counts={"train": 630, "val": 70})

    def selection(data=data, **parameters):
        return new_selection(TrainParameters(**parameters).model_spec(), data, gpu=False)

    assert selection(seed=1, metric="macro_f1", augment="no_flip", time_limit_minutes=9)
    for closed in ({"epochs": 2}, {"model": "resnet18"}, {"recipe": "probe"}, {"image_size": 32}):
        assert selection(**closed) is None
    assert selection(small) is None
    assert selection(replace(data, counts={"train": 45_000, "val": 5000})) is None

    last = selection()
    last.candidates = [Candidate(recipe=PROBE, job_id="", state=s) for s in ("lost", "leads")]
    assert last.holds_for(selection(replace(data, counts={"train": 700, "val": 80})))
    assert last.holds_for(selection(target_accuracy=0.9))
    assert not last.holds_for(selection(replace(data, counts={"train": 1400, "val": 80})))
    assert not last.holds_for(selection(replace(data, classes=("a", "b", "c"))))
    assert not last.holds_for(selection(time_limit_minutes=30))
    last.candidates[0].state = "failed"
    assert not last.holds_for(selection())
