"""Resized copies, bursts and video frames stay on one side of a split. Look-alikes stay apart."""

import tarfile
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from pixkiln.tasks.data import matching
from tests.support.commands import command_json
from tests.support.images import colours, encode, write
from tests.support.predictions import rows_in
from tests.support.scenes import as_jpeg, landscape, scene, shot, smaller_copy

pytestmark = pytest.mark.usefixtures("home")
COLOURS = ("red", "blue")


def manifest(folder):
    """Each file's row, by its path."""
    path = folder.with_suffix(".csv")
    command_json("inspect", folder, "--manifest", path)
    return {row["path"]: row for row in rows_in(path)}


def splits_by_scene(rows):
    """The splits in which each scene is used. Its files are named SCENE-FRAME."""
    splits = defaultdict(set)
    for path, row in rows.items():
        used_in = splits[path.rpartition("-")[0]]
        if row["status"] == "used":
            used_in.add(row["split"])
    return splits


def bursts(count, frames):
    files = {}
    for number in range(count):
        colour = COLOURS[number % 2]
        for frame in frames:
            rng = np.random.default_rng([number, frame])
            files[f"{colour}/{number}-{frame}.jpg"] = shot(landscape(number, colour), rng)
    return files


def left_out(rows):
    return [path for path, row in rows.items() if row["status"] != "used"]


def test_each_burst_is_used_in_one_split_and_most_are_trained_on(tmp_path):
    splits = splits_by_scene(manifest(write(tmp_path / "data", bursts(60, range(4)))))
    assert {len(each) for each in splits.values()} == {1}
    trained_on = sum(each == {"train"} for each in splits.values())
    assert 35 <= trained_on <= 50


def test_wrong_labels_on_some_frames_do_not_hide_the_bursts(tmp_path):
    files = bursts(60, range(4))
    for number in range(0, 60, 4):
        files[f"blue/{number}-0.jpg"] = files.pop(f"red/{number}-0.jpg")
    rows = manifest(write(tmp_path / "data", files))
    splits = splits_by_scene({path.partition("/")[2]: row for path, row in rows.items()})
    assert {len(each) for each in splits.values()} == {1}


@pytest.mark.full
def test_a_video_is_one_scene_though_its_ends_do_not_overlap(tmp_path):
    rng = np.random.default_rng(0)
    files = {}
    for number in range(8):
        colour = COLOURS[number % 2]
        panorama = landscape(number, colour, (216, 96))
        for frame in range(40):
            view = panorama[:, 3 * frame : 3 * frame + 96] + rng.normal(0, 2, (96, 96, 1))
            files[f"{colour}/{number}-{frame}.jpg"] = as_jpeg(view)
    splits = splits_by_scene(manifest(write(tmp_path / "data", files)))
    assert {len(each) for each in splits.values()} == {1}


def test_a_still_camera_films_one_scene_while_something_moves_through_it(tmp_path):
    files = {}
    for number in range(12):
        for frame in range(6):
            pixels = landscape(number, COLOURS[number % 2])
            pixels[40:52, 12 * frame : 12 * frame + 12] += 40
            files[f"{COLOURS[number % 2]}/{number}-{frame}.jpg"] = as_jpeg(pixels)
    splits = splits_by_scene(manifest(write(tmp_path / "data", files)))
    assert {len(each) for each in splits.values()} == {1}


def test_resized_copies_of_test_images_are_not_trained_on_and_move_nothing(tmp_path):
    files = {
        f"{name}/{number}.png": scene(number, name) for name in COLOURS for number in range(40)
    }
    before = manifest(write(tmp_path / "data", files))
    copies = {
        f"{path}.{scale}.jpg": smaller_copy(files[path], scale)
        for path, row in before.items()
        for scale in (0.5, 0.7, 1.5)
        if row["split"] == "test"
    }
    after = manifest(write(tmp_path / "data", copies))
    assert {path: after[path] for path in before} == before
    assert {after[path]["split"] for path in copies if after[path]["status"] == "used"} == {"test"}
    assert "a near-duplicate is in test" in after[left_out(after)[0]]["reason"]


def test_the_users_test_split_always_wins(tmp_path):
    files = {f"train/{path}": content for path, content in bursts(20, range(4)).items()}
    files |= {f"test/{path}": content for path, content in bursts(6, [9]).items()}
    rows = manifest(write(tmp_path / "data", files))
    splits = splits_by_scene({path.partition("/")[2]: row for path, row in rows.items()})
    assert [splits[f"{COLOURS[number % 2]}/{number}"] for number in range(6)] == [{"test"}] * 6


def test_a_split_that_divides_every_scene_is_refused(tmp_path):
    files = {f"train/{path}": content for path, content in bursts(12, range(2)).items()}
    files |= {f"test/{path}": content for path, content in bursts(12, [9]).items()}
    errors = command_json("inspect", write(tmp_path / "data", files))["errors"]
    assert errors[0].startswith("Every training image of blue, red is a near-duplicate")


@pytest.mark.full
@pytest.mark.parametrize("jitter", [0, 4])
def test_photos_of_identical_parts_stay_distinct(tmp_path, jitter):
    rng = np.random.default_rng(0)
    files = {}
    for number in range(60):
        top, left = rng.integers(0, jitter + 1, 2)
        pixels = landscape(0, size=(100, 100))[top : top + 96, left : left + 96]
        pixels += rng.normal(0, 2, (96, 96, 1))
        if number % 2:
            top, left = rng.integers(10, 80, 2)
            pixels[top : top + 2, left : left + 9] -= 60
        files[f"{'scratched' if number % 2 else 'good'}/{number}.jpg"] = as_jpeg(pixels)
    data = write(tmp_path / "data", files)
    assert left_out(manifest(data)) == []
    assert "photos of identical parts" in " ".join(command_json("inspect", data)["warnings"])


def test_images_that_are_alike_only_from_afar_stay_distinct(tmp_path):
    files = colours(side=96)
    for number in range(12):
        files[f"red/blank-{number}.png"] = encode(Image.new("RGB", (96, 96), (200 + number, 0, 0)))
    assert left_out(manifest(write(tmp_path / "data", files))) == []


@pytest.mark.full
def test_ten_times_the_images_are_at_most_twelve_times_the_comparisons(tmp_path, monkeypatch):
    """All are alike, so that no image is short of candidates."""
    compared = []
    align = matching.align

    def counting(first, *others, **options):
        compared[-1] += len(first)
        return align(first, *others, **options)

    monkeypatch.setattr(matching, "align", counting)
    for each in (150, 1500):
        compared.append(0)
        command_json("inspect", write(tmp_path / str(each), colours(each=each)))
    assert 0 < compared[1] <= 12 * compared[0]


@pytest.mark.full
@pytest.mark.parametrize("name", ["trash", "solar"])
def test_real_photos_stay_distinct_and_their_bursts_do_not(real_data, tmp_path, name):
    with tarfile.open(real_data / f"photos/{name}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    photos = sorted((tmp_path / name).glob("train/*/*"))
    assert len(left_out(manifest(tmp_path / name / "train"))) <= 3

    rng = np.random.default_rng(0)
    files = {}
    for number, path in enumerate(rng.choice(photos, 200, replace=False)):
        pixels = np.asarray(Image.open(path).convert("RGB"))
        files |= {f"{path.parent.name}/{number}-{n}.jpg": shot(pixels, rng) for n in range(4)}
    splits = splits_by_scene(manifest(write(tmp_path / "bursts", files))).values()
    assert sum(len(each) != 1 for each in splits) <= 8
    assert sum(each == {"train"} for each in splits) >= 120


def test_frames_that_arrive_later_join_their_scene_where_the_champion_had_it(site, tmp_path):
    data = write(tmp_path / "data", bursts(60, [0]))
    quick = ("--name", "frames", "--recipe", "sprint", "--image-size", 32, "--epochs", 3)
    assert command_json("train", data, *quick, "--output", tmp_path / "first")["promoted"]
    write(data, bursts(60, range(1, 5)))
    second = command_json("train", data, *quick, "--output", tmp_path / "second")

    before, after = (
        splits_by_scene({row["path"]: row for row in rows_in(tmp_path / name / "manifest.csv")})
        for name in ("first", "second")
    )
    assert after == before
    assert second["comparison"]["groups"] == sum(each == {"test"} for each in before.values())
