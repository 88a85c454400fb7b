"""A prediction row belongs to an image's bytes, and no row is ever lost.

`counts` gives the files scored, reused, ignored and failed.
"""

import hashlib
import itertools
import os
import shutil
import tarfile
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from PIL import Image
from pyarrow import parquet

from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.storage.store import LocalStore
from tests.support.cifar import tar
from tests.support.images import encode, picture, write
from tests.support.models import make_model
from tests.support.predictions import counts, predict, rows_in

pytestmark = pytest.mark.usefixtures("shared_home")


@pytest.fixture(scope="module")
def model(tmp_path_factory, shared_home):
    folder = make_model(tmp_path_factory.mktemp("models") / "model")
    return replace(resolve_model(str(folder)), name="m", version="1", key="1")


def photos(night, count=3):
    """Each night's photos have the same names and the same size."""
    return {
        f"IMG_{number:04}.bmp": encode(Image.new("RGB", (8, 8), (night, number, 9)), "BMP")
        for number in range(count)
    }


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def saved_rows(output):
    sidecar = output / "_pixkiln" if output.is_dir() else Path(f"{output}.pixkiln")
    return [row for table in sidecar.glob("dropped-*") for row in rows_in(table)]


def in_order(rows):
    return sorted(rows, key=str)


@pytest.fixture
def files_read(monkeypatch):
    """The names of the local images that are read from here on."""
    names = set()
    read_file = LocalStore.read_file

    def spy(store, file, max_bytes):
        names.add(Path(file.location).name)
        return read_file(store, file, max_bytes)

    monkeypatch.setattr(LocalStore, "read_file", spy)
    return names


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet", "rows"])
def test_refills_with_the_same_names_sizes_and_times_lose_no_row(
    model, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(time, "strftime", lambda *_: "20270101")  # All in one second.
    output = tmp_path / name
    earlier_rows = []
    for night in range(3):
        for path in write(tmp_path / "in", photos(night)).iterdir():
            os.utime(path, (0, 0))
        started = datetime.now(UTC)
        result = predict(model, tmp_path / "in", output, shards=2)
        assert (counts(result), result.dropped) == ((3, 0, 0, 0), 3 if night else 0)
        assert in_order(saved_rows(output)) == in_order(earlier_rows)

        rows = rows_in(output)
        assert [row["sha256"] for row in rows] == list(map(sha256, photos(night).values()))
        assert started <= datetime.fromisoformat(rows[0]["scored_at"]) <= datetime.now(UTC)
        earlier_rows += rows


def test_a_row_follows_its_bytes_and_only_files_that_may_match_are_read(
    model, tmp_path, files_read
):
    images = write(tmp_path / "in", photos(0, 200))
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    before = rows_in(output)
    newer = replace(model, version="2", key="2")

    files_read.clear()
    assert counts(predict(newer, images, output)) == (0, 200, 0, 0)
    assert not files_read
    write(images, {"IMG_0000a.bmp": photos(1)["IMG_0000.bmp"]})
    assert counts(predict(newer, images, output)) == (1, 200, 0, 0)
    assert files_read == {"IMG_0000a.bmp"}

    (images / "IMG_0001.bmp").touch()
    result = predict(newer, images, output)
    assert (counts(result), result.dropped) == ((0, 201, 0, 0), 0)

    moved = images / "sorted/first.bmp"
    moved.parent.mkdir()
    (images / "IMG_0002.bmp").rename(moved)
    (images / "IMG_0003.bmp").rename(images / ".hidden.bmp")
    result = predict(newer, images, output)
    assert (counts(result), result.versions) == ((0, 200, 1, 0), {"1": 199, "2": 1})
    assert rows_in(output)[-1] == before[2] | {"path": str(moved)}
    assert (result.dropped, saved_rows(output)) == (2, before[2:4])


def test_copies_of_one_image_each_keep_their_own_row(model, tmp_path):
    images = write(tmp_path / "in", {"a.png": picture(0)})
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    newer = replace(model, version="2", key="2")
    predict(newer, write(images, {"b.png": picture(0)}), output)
    before = rows_in(output)
    assert [row["model_version"] for row in before] == ["1", "2"]

    write(images, {"a.png": picture(0), "b.png": picture(0)})
    assert predict(newer, images, output).dropped == 0
    assert rows_in(output) == before
    (images / "a.png").unlink()
    predict(newer, images, output)
    assert saved_rows(output) == before[:1]


def test_a_refilled_or_renamed_archive_loses_no_row(model, tmp_path):
    output = tmp_path / "rows.csv"
    write(tmp_path, {"in.tar.gz": tar(photos(0))})
    predict(model, tmp_path / "in.tar.gz", output)
    first = rows_in(output)
    write(tmp_path, {"in.tar.gz": tar(photos(1))})
    assert predict(model, tmp_path / "in.tar.gz", output).dropped == 3
    second = rows_in(output)
    assert [row["sha256"] for row in second] == list(map(sha256, photos(1).values()))

    renamed = (tmp_path / "in.tar.gz").rename(tmp_path / "old.tar.gz")
    assert counts(predict(model, renamed, output)) == (0, 3, 0, 0)
    assert in_order(saved_rows(output)) == in_order(first + second)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"version": "2", "key": "2"}, {"rescore": True}),
        ({"name": "another"}, {}),
        ({}, {"top_k": 1}),
    ],
)
def test_rows_that_are_scored_again_are_saved(model, tmp_path, change, options):
    images = write(tmp_path / "in", photos(0))
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    before = rows_in(output)
    for expected in (3, 0):
        result = predict(replace(model, **change), images, output, **options)
        assert result.scored == result.dropped == expected
        assert saved_rows(output) == before


def test_a_file_that_turns_unreadable_loses_no_row_and_drops_no_more(model, tmp_path):
    images = write(tmp_path / "in", photos(0))
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    before = rows_in(output)
    write(images, {"IMG_0000.bmp": b"<html>"})
    (images / "IMG_0001.bmp").unlink()
    (images / "IMG_0001.bmp").symlink_to(tmp_path / "nothing")
    for expected in (2, 0):
        result = predict(model, images, output)
        assert (counts(result), result.dropped) == ((0, 1, 0, 2), expected)
        assert saved_rows(output) == before[:2]
    assert [row["sha256"] for row in rows_in(output)[:2]] == [sha256(b"<html>"), ""]


def test_a_file_that_is_replaced_during_the_run_gets_no_wrong_digest(model, tmp_path):
    images = write(tmp_path / "in", photos(0, 2))
    output = tmp_path / "rows.csv"
    same_size = photos(1)["IMG_0000.bmp"]
    larger = photos(1)["IMG_0001.bmp"] + b"more"
    others = {"IMG_0000.bmp": same_size, "IMG_0001.bmp": larger}
    predict(model, images, output, after_listing=lambda: write(images, others))
    assert [row["sha256"] for row in rows_in(output)] == [sha256(same_size), ""]
    assert counts(predict(model, images, output)) == (1, 1, 0, 0)
    assert [row["sha256"] for row in rows_in(output)] == [sha256(same_size), sha256(larger)]


@contextmanager
def killed_at(step):
    """Interrupt the run before it writes or removes a file for the `step`th time."""
    steps = itertools.count()
    writing, remove = LocalStore.writing, LocalStore.remove

    def take_step():
        if next(steps) == step:
            raise KeyboardInterrupt

    def write_file(store, location):
        take_step()
        return writing(store, location)

    def remove_files(store, folder, names):
        for name in names:
            take_step()
            remove(store, folder, [name])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "writing", write_file)
        patch.setattr(LocalStore, "remove", remove_files)
        yield


@pytest.mark.parametrize("name", ["rows.csv", pytest.param("rows", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "last_night", [pytest.param(1, marks=pytest.mark.full), 2], ids=["rerun", "refilled again"]
)
def test_a_run_that_is_killed_at_any_step_saves_each_row_once(model, tmp_path, name, last_night):
    for step in itertools.count():
        output = tmp_path / str(step) / name
        images = write(output.parent / "in", photos(0))
        predict(model, images, output)
        first_rows = rows_in(output)
        write(images, photos(1))
        scored = []
        try:
            with killed_at(step):
                predict(model, images, output, on_part=scored.extend)
            break
        except KeyboardInterrupt:
            pass

        result = predict(model, write(images, photos(last_night)), output)
        saved = saved_rows(output)
        assert all(row in saved for row in first_rows)
        assert result.dropped == len(saved)
        nights = {0, 1 if scored else 0, last_night}
        expected = [sha256(photo) for night in nights for photo in photos(night).values()]
        assert sorted(row["sha256"] for row in saved + rows_in(output)) == sorted(expected)
    assert step > 10


def test_rows_of_a_killed_run_are_saved_even_if_the_output_is_up_to_date(model, tmp_path):
    images = write(tmp_path / "in", photos(0))
    output = tmp_path / "rows.csv"
    predict(model, images, output)

    def kill(rows):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(model, write(images, {"new.png": picture(0)}), output, on_part=kill)
    (images / "new.png").unlink()
    assert predict(model, images, output).dropped == 1
    assert [row["sha256"] for row in saved_rows(output)] == [sha256(picture(0))]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_killed_run_does_not_hide_that_a_part_is_lost(model, tmp_path, damage):
    images = write(tmp_path / "in", photos(0))
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    published = output.read_text()
    damage(*tmp_path.glob("rows.csv.pixkiln/parts/*"))
    with pytest.raises(KeyboardInterrupt), killed_at(3):  # Once its part is written.
        predict(model, write(images, photos(1)), output)
    assert counts(predict(model, images, output)) == (0, 3, 0, 0)
    (backup,) = tmp_path.glob("rows.csv.pixkiln/changed-*")
    assert backup.read_text() == published


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_rows_of_a_released_output_are_saved_without_a_digest(model, tmp_path, release):
    with tarfile.open(Path(__file__).parents[1] / f"stored/{release}/formats.tar.xz") as archive:
        archive.extractall(tmp_path / "sample", filter="data")
    output = shutil.copytree(tmp_path / "sample/predictions", tmp_path / "out") / "rows.csv"
    released = rows_in(output)
    assert predict(model, tmp_path / "sample/images", output).dropped == 7
    for saved, row in zip(saved_rows(output), released, strict=True):
        assert saved.items() >= (row | {"sha256": "", "scored_at": ""}).items()


def test_a_row_of_format_2_is_reused_unread_and_never_gets_a_digest(model, tmp_path, files_read):
    images = write(tmp_path / "in", photos(0))
    output = tmp_path / "rows.csv"
    predict(model, images, output)
    (part,) = tmp_path.glob("rows.csv.pixkiln/parts/*")
    parquet.write_table(parquet.read_table(part).drop_columns(["sha256", "scored_at"]), part)

    files_read.clear()
    refill = photos(1, 1)
    assert counts(predict(model, write(images, refill), output)) == (1, 2, 0, 0)
    assert files_read == set(refill)
    assert [row["sha256"] for row in rows_in(output)] == [sha256(*refill.values()), "", ""]
    assert [(row["path"], row["sha256"]) for row in saved_rows(output)] == [
        (str(images / "IMG_0000.bmp"), "")
    ]
