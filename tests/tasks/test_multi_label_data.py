import gzip
import json

import pytest

from pixkiln.tasks.data import checks, manifest, prepared
from tests.support.data import look
from tests.support.images import colours, picture, write

pytestmark = pytest.mark.usefixtures("home")


def stored_version(data):
    with gzip.open(data.folder / manifest.MANIFEST_FILE) as lines:
        return json.loads(next(lines))["format_version"]


def test_an_image_in_two_class_folders_has_both_labels(tmp_path):
    files = {"dirty/1.png": picture(1), "cracked/1.png": picture(1), "dirty/2.png": picture(2)}
    scan = look(write(tmp_path / "data", files), multi_label=True)
    data = prepared.build_dataset(scan)
    targets = prepared.label_matrix(data)[prepared.split_rows(data, *manifest.SPLITS)["label"]]
    assert data.multi_label
    assert data.classes == ("cracked", "dirty")
    assert {tuple(row) for row in targets.tolist()} == {(True, True), (False, True)}

    stored = manifest.read_manifest(data.folder / manifest.MANIFEST_FILE)
    assert [entry.label for entry in stored] == ['["cracked", "dirty"]'] * 2 + ['["dirty"]']
    assert stored_version(data) == 2


def test_the_kind_of_labels_moves_no_image_to_another_split(tmp_path):
    folder = write(tmp_path / "data", colours())
    single = prepared.build_dataset(look(folder))
    multi = prepared.build_dataset(look(folder, multi_label=True))
    for split in manifest.SPLITS:
        assert prepared.split_digests(single, split) == prepared.split_digests(multi, split)
    assert single.digest != multi.digest
    assert prepared.label_sets(single) == [(0,), (1,)]
    assert stored_version(single) == 1


def test_copies_and_images_of_one_object_share_a_group_number(tmp_path):
    contents = {"p1_a": 1, "p1_b": 2, "p2_a": 2, "p2_b": 3, "p3_a": 4, "loose": 5, "copy": 5}
    files = {f"train/a/{name}.png": picture(seed) for name, seed in contents.items()}
    files |= {"val/a/v.png": picture(6), "test/a/t.png": picture(7)}
    data = prepared.build_dataset(look(write(tmp_path / "data", files), group_by=r"(p\d)_"))
    groups = prepared.split_groups(data, *manifest.SPLITS).tolist()
    assert sorted(map(groups.count, set(groups))) == [1, 1, 1, 2, 4]


def test_only_the_first_classes_that_training_lacks_are_compared_with_all_others(tmp_path):
    files = {f"train/part{n}/a.png": picture(n) for n in range(20)}
    files |= {f"test/parts{n}/a.png": picture(20 + n) for n in range(20)}
    errors = checks.cannot_train(look(write(tmp_path / "data", files)))
    assert len(errors) == 20
    assert sum("Did you mean" in error for error in errors) == 5
