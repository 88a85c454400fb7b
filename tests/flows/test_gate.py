"""What the promotion gate lets through, on the first night and on later ones."""

import pytest

from pixkiln import flows
from tests.support.commands import command_json
from tests.support.images import write
from tests.support.scenes import scene, smaller_copy

QUICK = {"recipe": "sprint", "image_size": 16, "epochs": 4, "batch_size": 16}


def tiles(split, colour, numbers, name="{}"):
    return {f"{split}/{colour}/{name.format(n)}.png": scene(n, colour) for n in numbers}


def red_and_blue(folder):
    for colour in ("red", "blue"):
        write(folder, tiles("train", colour, range(40)) | tiles("test", colour, range(40, 50)))
    return folder


def champion(name):
    versions = command_json("models", name)["versions"]
    return next((row["version"] for row in versions if "champion" in row["aliases"]), None)


def test_a_first_model_that_cannot_beat_guessing_is_promoted_only_by_hand(site, tmp_path):
    files = {}
    for number in range(80):  # The labels say nothing about the images.
        split = "test" if number < 20 else "train"
        label = "rare" if number % 5 == 0 else "common"
        files[f"{split}/{label}/{number}.png"] = scene(number)
    result = flows.train(str(write(tmp_path / "coin-toss", files)), **QUICK)
    assert not result.promoted and champion("coin-toss") is None
    assert 'always answering "common" gives 80.00%' in result.reason
    assert "pixkiln promote coin-toss 1" in result.reason
    command_json("promote", "coin-toss", 1)
    assert champion("coin-toss") == 1


def test_a_gain_on_two_groups_is_noise_unless_equal_is_enough(site, tmp_path):
    data = red_and_blue(tmp_path / "two-shots")
    assert flows.train(str(data), **QUICK).promoted

    write(data, tiles("train", "green", range(40)))
    write(data, tiles("test", "green", range(40, 45), "shot1-{}"))
    write(data, tiles("test", "green", range(45, 50), "shot2-{}"))
    write(data, {"test/red/leak.jpg": smaller_copy(scene(3, "red"))})  # The champion knows it.
    grouped = {"dataset": str(data), "group_by": r"(shot\d|\w+/\w+\.\w+)"}
    noise = flows.train(**grouped, **QUICK)
    found = noise.comparison
    assert (found.count, found.groups) == (30, 22)
    assert found.candidate - found.champion == pytest.approx(1 / 3)
    assert not noise.promoted and "within noise" in noise.reason and champion("two-shots") == 1

    by_group = flows.compare("two-shots/1", candidate="two-shots/2", **grouped)
    by_image = flows.compare("two-shots/1", candidate="two-shots/2", dataset=str(data))
    assert (by_group.count, by_group.near_duplicates, by_group.fixed) == (30, 1, 10)
    assert by_group.interval[0] < 0 < by_image.interval[0]

    flags = "--group-by", grouped["group_by"], "--recipe", "sprint", "--image-size", 16
    equal = command_json("train", data, *flags, "--epochs", 4, "--min-gain", "-0.001")
    assert equal["promoted"] and champion("two-shots") == 3


def test_an_earlier_target_accuracy_comes_back_without_promote(site, tmp_path):
    data = str(red_and_blue(tmp_path / "to-and-fro"))
    results = [flows.train(data, **QUICK, target_accuracy=target) for target in (0.7, 0.99, 0.7)]
    assert [(each.version, each.promoted) for each in results] == [(1, True), (2, True), (1, True)]
    assert len({each.job_id for each in results}) == 1 and champion("to-and-fro") == 1


def test_tune_leaves_the_standard_augmentation_alone_if_it_is_asked_for(site, tmp_path, run_log):
    data = str(red_and_blue(tmp_path / "plain-tiles"))
    for fixed in ({}, {"augment": "standard"}):
        flows.tune(data, **QUICK, **fixed, dry_run=True)
    spaces = [line for line in run_log if line.startswith("The search space")]
    assert ["augment" in line for line in spaces] == [True, False]
