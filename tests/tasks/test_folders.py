import os
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._images import read_pixels
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets import checks, manifest, pixel_cache, prepared
from tests.support.data import by_name, labels, look
from tests.support.images import colours, encode, picture, write

pytestmark = pytest.mark.usefixtures("home")


def named(folder, *names):
    return write(folder / "data", {name: picture(i) for i, name in enumerate(names)})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/1.png", "b/2024/may/1.png"], ["a", "b"]),
        (["export/a/1.png", "export/b/1.png", "cover.png"], ["a", "b", ""]),
        (["x/Train/a/1.png", "x/VALID/a/1.png", "x/Test/b/1.png"], ["a", "a", "b"]),
        (["train/a/1.png", "test/1.png", "extra/c/1.png"], ["a", "", ""]),
        (["train/1.png", "car/1.png", "test/1.png"], ["train", "car", "test"]),
        (["test/a/1.png", "test/b/1.png"], ["a", "b"]),
        (["a/1.JPG", "b/no-suffix"], ["a", "b"]),
    ],
)
def test_layouts(tmp_path, names, expected):
    entries = by_name(look(named(tmp_path, *names)))
    assert [entries[name].label for name in names] == expected


def test_d7_d2_every_file_is_accounted_for(tmp_path):
    junk = [".ipynb_checkpoints/a.png", "__MACOSX/red/a.png", "red/._a.png", "red/x/Thumbs.db"]
    files = (
        colours() | dict.fromkeys(junk, picture(99)) | {"red/notes.txt": b"BMW", "README": b"hi"}
    )
    bad = {"red/cut.png": picture(98)[:300], "red/empty.jpg": b"", "blue/page.jpg": b"<html>404"}
    folder = write(tmp_path / "data", files | bad)
    (folder / "blue/gone.png").symlink_to("nowhere")
    (folder / "blue/loop").symlink_to(folder)
    os.mkfifo(folder / "blue/pipe.png")
    found = look(folder)
    counts = prepared.build_dataset(found).counts
    assert found.classes == ["blue", "red"]
    assert (counts["ignored"], counts["skipped"], sum(counts.values())) == (6, 5, 71)
    assert all(entry.reason for entry in found.entries if entry.status != "used")
    assert not checks.too_many_bad(found, 0.1)
    assert "red/cut.png (damaged" in checks.too_many_bad(found, 0.05)[0]


def test_one_spoiled_class_fails_though_the_whole_is_fine(tmp_path):
    files = colours(each=50) | colours(["green"], 3) | {"green/x.png": b"", "green/y.png": b""}
    (fault,) = checks.too_many_bad(look(write(tmp_path / "data", files)), 0.1)
    assert fault.startswith('2 of 5 files in class "green"')


def test_d10_one_class_list_matched_by_name(tmp_path):
    names = "train/1/a.png", "train/2/a.png", "train/10/a.png", "val/2/a.png", "val/10/a.png"
    data = prepared.build_dataset(look(named(tmp_path, *names)))
    assert data.classes == ("1", "2", "10")
    assert sorted(prepared.split_rows(data, "test")["label"]) == [1, 2]


def test_a_class_that_is_spelt_differently_is_named(tmp_path):
    accent = unicodedata.normalize("NFD", "é")
    names = "train/crack/a.png", "train/é/a.png", "val/Crack/a.png", f"val/{accent}/a.png"
    faults = checks.cannot_train(look(named(tmp_path, *names)))
    assert faults[0] == 'val has class "Crack", but train does not. Did you mean "crack"?'
    assert not any("é" in fault for fault in faults)


@pytest.mark.parametrize(
    ("globs", "kept"),
    [
        ({"exclude": ["*_mask.png"]}, "a/1.png a/old/2.png b/1.jpg"),
        ({"exclude": ["old"]}, "a/1.png a/1_mask.png b/1.jpg"),
        ({"include": ["**/*.JPG", "a/old/*"]}, "a/old/2.png b/1.jpg"),
        ({"include": ["a/**/*.png"], "exclude": ["*mask*"]}, "a/1.png a/old/2.png"),
    ],
)
def test_globs(tmp_path, globs, kept):
    folder = named(tmp_path, "a/1.png", "a/1_mask.png", "a/old/2.png", "b/1.jpg")
    assert labels(look(folder, **globs)) == {name: name[0] for name in kept.split()}


def test_r5_reuse_follows_content_and_a_missing_cache_is_rebuilt(tmp_path, home):
    folder = write(tmp_path / "data", colours())

    def prepare():
        found = look(folder)
        data = prepared.build_dataset(found)
        images, digests = prepared.load_images(data, manifest.SPLITS, 16, Limits())
        stored = dict(zip(digests, images.take(np.arange(len(images))), strict=True))
        for entry in found.entries:
            assert np.array_equal(
                stored[entry.digest], read_pixels(entry.file.location, Preprocessing(size=16))
            )
        return found.decoded, data.digest

    (decoded, first), again = prepare(), prepare()
    assert (decoded, again) == (60, (0, first))
    (folder / "red/0.png").rename(folder / "red/renamed.png")
    assert prepare() == (0, first)
    write(folder, {"red/new.bmp": encode(Image.new("RGB", (9, 9), "red"), "BMP")})
    decoded, grown = prepare()
    assert decoded == 1 and grown != first
    before = (folder / "red/new.bmp").stat()
    write(folder, {"red/new.bmp": encode(Image.new("RGB", (9, 9), "pink"), "BMP")})
    os.utime(folder / "red/new.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    decoded, edited = prepare()
    assert decoded == 1 and edited != grown
    os.truncate(max(home.glob("cache/pixels/*/*/pixels"), key=lambda p: p.stat().st_size), 10)
    assert prepare() == (60, edited)
    (home / "cache/files.db").write_bytes(b"not a database" * 99)
    assert prepare() == (0, edited)
    shutil.rmtree(home / "cache")
    assert prepare() == (61, edited)


def test_preparations_side_by_side_decode_once(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_cache, "_PACK_BYTES", 7 * 768)
    folder = write(tmp_path / "data", colours())
    with ThreadPoolExecutor(3) as pool:
        assert sorted(found.decoded for found in pool.map(look, [folder] * 3)) == [0, 0, 60]


def test_the_manifest_is_frozen_and_a_changed_file_is_not_swapped_in(tmp_path):
    folder = write(tmp_path / "data", colours())
    found = look(folder)
    data, victim = (
        prepared.build_dataset(found),
        next(e for e in found.entries if e.split == "test"),
    )
    write(folder, colours(first=100) | {victim.file.name: picture(77, "green")})
    _, digests = prepared.load_images(data, ("test",), 24, Limits())
    assert set(prepared.split_digests(data, "test")) - set(digests) == {victim.digest}


def test_findings(tmp_path):
    mask = Image.new("L", (16, 16))
    mask.paste(255, (4, 4, 9, 9))
    files = colours(("red", "Reds", "blue"), 4) | {"red/shape.png": encode(mask)}
    files |= {"red/copy.png": files["red/0.png"], "blue/wrong.png": files["red/1.png"]}
    found = look(write(tmp_path / "data", files | {"blue/2_mask.png": picture(50)}))
    assert checks.similar_names(found.classes) == [["Reds", "red"]]
    assert checks.likely_masks(found) == ["blue/2_mask.png", "red/shape.png"]
    assert len(checks.duplicates(found)) == 2
    assert [e.file.name for e in checks.bad_files(found)] == ["blue/wrong.png", "red/1.png"]
    assert checks.few_held_out(checks.counts_by_class(found)) == found.classes


def test_refusals(tmp_path, home):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="has no labelled images: it is empty"):
        look(tmp_path / "empty")
    folder = named(tmp_path, "a/1.png", "b/1.png", "c/1.png")
    with pytest.raises(ValueError, match="group_by matches no path"):
        look(folder, group_by="(zzz)")
    (home / "pixkiln.toml").write_text("[limits]\nclasses = 2")
    with pytest.raises(ValueError, match="has 3 classes"):
        look(folder)
