"""Label files that could be passed over, or misread, without a word."""

import json

import pytest

from pixkiln.tasks.data import checks
from pixkiln.tasks.data.manifest import used
from tests.support.data import labels, look
from tests.support.images import picture, write
from tests.support.label_formats import lines

pytestmark = pytest.mark.usefixtures("home")


def images(*names):
    return {name: picture(number) for number, name in enumerate(names)}


def warnings_of(scan):
    return " ".join(checks.file_warnings(scan))


def test_a_table_with_unclear_columns_beside_batch_folders_is_named(tmp_path):
    """HAM10000 has this layout."""
    rows = lines(["image_id", "dx", "age"], ["a", "mel", 40], ["b", "nv", 50])
    write(tmp_path, images("part_1/a.png", "part_2/b.png") | {"meta.csv": rows, "notes.txt": b"x"})
    assert "do not look like classes" in checks.cannot_train(look(tmp_path))[0]
    (tmp_path / "part_1").rename(tmp_path / "moles")
    assert "and meta.csv was not used" in warnings_of(look(tmp_path))


def test_a_damaged_export_beside_batch_folders_is_a_reason_not_to_train(tmp_path):
    write(tmp_path, images("1/a.png", "2/b.png") | {"annotations.xml": b"<annotations><image na"})
    assert "annotations.xml is not valid XML" in checks.cannot_train(look(tmp_path))[0]


def test_a_table_about_licence_plates_is_no_licence(tmp_path):
    rows = lines(["path", "label"], ["a.png", "eu"], ["b.png", "us"])
    write(tmp_path, images("a.png", "b.png") | {"license_plates.csv": rows})
    assert labels(look(tmp_path)) == {"a.png": "eu", "b.png": "us"}


def test_a_test_table_without_answers_gives_no_negatives(tmp_path):
    tables = {
        "train.csv": lines(["image", "labels"], ["a.png", "rust|scab"], ["b.png", "rust"]),
        "test.csv": lines(["image", "labels"], ["c.png", ""]),
    }
    write(tmp_path, images("a.png", "b.png", "c.png") | tables)
    assert [entry.file.name for entry in used(look(tmp_path).entries)] == ["a.png", "b.png"]


def test_a_table_in_a_folder_that_is_no_split_is_named(tmp_path):
    rows = lines(["file_name", "label"], ["a.png", "x"])
    tables = {"train/metadata.csv": rows, "more/metadata.csv": rows}
    write(tmp_path, images("train/a.png", "more/a.png") | tables)
    assert "count as training images: more/metadata.csv" in warnings_of(look(tmp_path))


def test_label_studios_project_number_is_not_taken_for_a_folder(tmp_path):
    folder = write(tmp_path / "photos", images("0/a.png", "1/b.png"))
    answer = {"result": [{"from_name": "choice", "value": {"choices": ["x"]}}]}
    tasks = [
        {
            "data": {"image": f"/data/upload/1/ab12cd34-{name}"},
            "annotations": [answer],
        }
        for name in ("a.png", "b.png")
    ]
    export = write(tmp_path, {"export.json": json.dumps(tasks).encode()}) / "export.json"
    assert labels(look(export, image_folder=str(folder))) == {"0/a.png": "x", "1/b.png": "x"}
