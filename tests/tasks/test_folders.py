import os
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import checks, manifest, prepared
from tests.support.constants import set_constants
from tests.support.data import by_name, labels, look
from tests.support.images import colours, encode, picture, write

pytestmark = pytest.mark.usefixtures("home")


def folder_with(folder, *names):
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
def test_the_folder_layout_gives_the_labels(tmp_path, names, expected):
    entries = by_name(look(folder_with(tmp_path, *names)))
    assert [entries[name].label for name in names] == expected


def test_every_file_is_used_ignored_or_skipped_with_a_reason(tmp_path):
    """pytorch/vision issue 2831, and ultralytics/ultralytics issue 4496."""
    junk = [".ipynb_checkpoints/a.png", "__MACOSX/red/a.png", "red/._a.png", "red/x/Thumbs.db"]
    not_images = {"red/notes.txt": b"BMW", "README": b"hi"}
    files = colours() | dict.fromkeys(junk, picture(99)) | not_images
    bad = {"red/cut.png": picture(98)[:300], "red/empty.jpg": b"", "blue/page.jpg": b"<html>404"}
    folder = write(tmp_path / "data", files | bad)
    (folder / "blue/gone.png").symlink_to("nowhere")
    (folder / "blue/loop").symlink_to(folder)
    os.mkfifo(folder / "blue/pipe.png")
    scan = look(folder)
    counts = prepared.build_dataset(scan).counts
    assert scan.classes == ["blue", "red"]
    assert counts["ignored"] == 6
    assert counts["skipped"] == 5
    assert sum(counts.values()) == 71
    assert all(entry.reason for entry in scan.entries if entry.status != "used")
    assert not checks.too_many_bad(scan, 0.1)
    assert "red/cut.png (damaged" in checks.too_many_bad(scan, 0.05)[0]


def test_too_many_bad_files_in_one_class_is_an_error(tmp_path):
    files = colours(each=50) | colours(["green"], 3) | {"green/x.png": b"", "green/y.png": b""}
    (error,) = checks.too_many_bad(look(write(tmp_path / "data", files)), 0.1)
    assert error.startswith('2 of 5 files in class "green"')


def test_all_splits_share_one_class_list_matched_by_name(tmp_path):
    """ultralytics/ultralytics issue 13936."""
    names = "train/1/a.png", "train/2/a.png", "train/10/a.png", "val/2/a.png", "val/10/a.png"
    data = prepared.build_dataset(look(folder_with(tmp_path, *names)))
    assert data.classes == ("1", "2", "10")
    assert sorted(prepared.split_rows(data, "test")["label"]) == [1, 2]


def test_a_class_that_is_spelt_differently_is_named(tmp_path):
    accent = unicodedata.normalize("NFD", "é")
    names = "train/crack/a.png", "train/é/a.png", "val/cracks/a.png", f"val/{accent}/a.png"
    errors = checks.cannot_train(look(folder_with(tmp_path, *names)))
    assert errors[0] == 'val has class "cracks", but train does not. Did you mean "crack"?'
    assert not any("é" in error for error in errors)


def test_a_hint_lists_its_choices_in_alphabetical_order(tmp_path):
    classes = list("abcdefgh")
    names = [f"train/{name}/a.png" for name in classes]
    errors = checks.cannot_train(look(folder_with(tmp_path, *names, "val/zzz/a.png")))
    assert errors[0].endswith(f"Choose from: {', '.join(classes)}.")


@pytest.mark.parametrize(
    ("globs", "kept"),
    [
        ({"exclude": ["*_mask.png"]}, "a/1.png a/old/2.png b/1.jpg"),
        ({"exclude": ["old"]}, "a/1.png a/1_mask.png b/1.jpg"),
        ({"include": ["**/*.JPG", "a/old/*"]}, "a/old/2.png b/1.jpg"),
        ({"include": ["a/**/*.png"], "exclude": ["*mask*"]}, "a/1.png a/old/2.png"),
    ],
)
def test_include_and_exclude_select_files(tmp_path, globs, kept):
    folder = folder_with(tmp_path, "a/1.png", "a/1_mask.png", "a/old/2.png", "b/1.jpg")
    assert labels(look(folder, **globs)) == {name: name[0] for name in kept.split()}


def test_reuse_follows_the_content_and_a_missing_cache_is_rebuilt(tmp_path, home):
    """PrefectHQ/prefect issue 15559."""
    folder = write(tmp_path / "data", colours())
    preprocessing = Preprocessing(size=16)

    def prepare():
        """Check the cached pixels. Returns how many images were decoded, and the data's digest."""
        scan = look(folder)
        data = prepared.build_dataset(scan)
        images, digests = prepared.load_images(data, manifest.SPLITS, preprocessing, Limits())
        cached = dict(zip(digests, images.take(np.arange(len(images))), strict=True))
        for entry in scan.entries:
            expected = read_pixels(entry.file.location, preprocessing)
            assert np.array_equal(cached[entry.digest], expected)
        return scan.decoded, data.digest

    decoded, first = prepare()
    assert decoded == 60
    assert prepare() == (0, first)
    (folder / "red/0.png").rename(folder / "red/renamed.png")
    assert prepare() == (0, first)

    write(folder, {"red/new.bmp": encode(Image.new("RGB", (9, 9), "red"), "BMP")})
    decoded, grown = prepare()
    assert decoded == 1
    assert grown != first

    # An edit that keeps the file's size and modification time.
    before = (folder / "red/new.bmp").stat()
    write(folder, {"red/new.bmp": encode(Image.new("RGB", (9, 9), "pink"), "BMP")})
    os.utime(folder / "red/new.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    decoded, edited = prepare()
    assert decoded == 1
    assert edited != grown

    largest_pack = max(home.glob("cache/pixels/*/*/pixels"), key=lambda path: path.stat().st_size)
    os.truncate(largest_pack, 10)
    assert prepare() == (60, edited)
    (home / "cache/files.db").write_bytes(b"not a database" * 99)
    assert prepare() == (0, edited)
    shutil.rmtree(home / "cache")
    assert prepare() == (61, edited)


def test_concurrent_scans_decode_each_image_once(tmp_path, monkeypatch):
    set_constants(monkeypatch, pack_bytes=7 * 768)
    folder = write(tmp_path / "data", colours())
    with ThreadPoolExecutor(3) as pool:
        assert sorted(scan.decoded for scan in pool.map(look, [folder] * 3)) == [0, 0, 60]


def test_the_manifest_is_frozen_and_a_changed_file_is_not_swapped_in(tmp_path):
    folder = write(tmp_path / "data", colours())
    scan = look(folder)
    data = prepared.build_dataset(scan)
    changed = next(entry for entry in scan.entries if entry.split == "test")
    write(folder, colours(first=100) | {changed.file.name: picture(77, "green")})
    _, digests = prepared.load_images(data, ("test",), Preprocessing(size=24), Limits())
    assert set(digests) == set(prepared.split_digests(data, "test")) - {changed.digest}


def test_leaked_and_misplaced_images_get_warnings_and_are_not_bad_files(tmp_path):
    files = {
        "train/a/1.png": picture(1),
        "train/a/leak.png": picture(2),
        "test/a/2.png": picture(2),
        "test/loose.png": picture(3),
        "extra/a/4.png": picture(4),
    }
    scan = look(write(tmp_path / "data", files))
    assert checks.bad_files(scan) == []
    assert checks.file_warnings(scan) == [
        "Left out 1 image(s) to prevent data leakage, because a copy or an image of the same group "
        "is in val or test: train/a/leak.png.",
        "Ignored 2 image(s) outside the class folders: extra/a/4.png, test/loose.png.",
    ]


def test_a_stored_manifest_keeps_the_text_of_each_reason(tmp_path):
    files = {"a/{1}.png": picture(1), "a/{2}.png": picture(1), "a/3.png": b"", "a/notes.txt": b""}
    scan = look(write(tmp_path / "data/test", files).parent)
    path = tmp_path / manifest.MANIFEST_FILE
    manifest.write_manifest(path, scan.entries)
    assert {entry.file.name: entry.reason for entry in manifest.read_manifest(path)} == {
        "test/a/3.png": "empty file",
        "test/a/notes.txt": "not an image",
        "test/a/{1}.png": "",
        "test/a/{2}.png": "duplicate of test/a/{1}.png",
    }


def test_checks_find_similar_classes_masks_duplicates_and_label_conflicts(tmp_path):
    mask = Image.new("L", (16, 16))
    mask.paste(255, (4, 4, 9, 9))
    files = colours(("red", "Reds", "blue"), 4) | {"red/shape.png": encode(mask)}
    files |= {"red/copy.png": files["red/0.png"], "blue/wrong.png": files["red/1.png"]}
    scan = look(write(tmp_path / "data", files | {"blue/2_mask.png": picture(50)}))
    assert checks.similar_names(scan.classes) == [["Reds", "red"]]
    assert checks.likely_masks(scan) == ["blue/2_mask.png", "red/shape.png"]
    assert len(checks.duplicates(scan)) == 2
    assert [entry.file.name for entry in checks.bad_files(scan)] == ["blue/wrong.png", "red/1.png"]
    assert checks.classes_with_few_test_images(checks.counts_by_class(scan)) == scan.classes


def test_an_empty_folder_an_unmatched_group_by_and_too_many_classes_are_refused(tmp_path, home):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="has no labelled images: it is empty"):
        look(tmp_path / "empty")
    folder = folder_with(tmp_path, "a/1.png", "b/1.png", "c/1.png")
    with pytest.raises(ValueError, match="group_by matches no path"):
        look(folder, group_by="(zzz)")
    (home / "pixkiln.toml").write_text("[limits]\nclasses = 2")
    with pytest.raises(ValueError, match="has 3 classes"):
        look(folder)
