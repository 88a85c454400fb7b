import json
import re

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data import checks
from pixkiln.tasks.data.decoding import content_digest
from pixkiln.tasks.data.manifest import used
from tests.support.commands import command_json, run_command
from tests.support.data import by_name, labels, look
from tests.support.images import colours, picture, write
from tests.support.label_formats import (
    EXPORTS,
    IMAGES,
    annotation,
    hugging_face_parquet,
    kaggle_tables,
    lines,
    parquet_file,
    workbook,
    zipped,
)
from tests.support.servers import s3_server, upload, web_server

pytestmark = pytest.mark.usefixtures("home")
EXPECTED = {
    (content_digest(content), label, split == "test") for split, _, label, content in IMAGES
}
PHOTOS = {f"{number}.png": picture(number) for number in range(6)}


def outcome(scan):
    assert not scan.multi_label
    assert not checks.bad_files(scan)
    assert not scan.findings.errors + scan.findings.warnings
    return {(entry.digest, entry.label, entry.split == "test") for entry in used(scan.entries)}


@pytest.fixture
def read(tmp_path):
    """Scan a folder with these files, or the one of them that is named."""
    return lambda files, name="", **flags: look(write(tmp_path / "data", files) / name, **flags)


@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_gives_the_same_images_labels_and_splits(tmp_path, export):
    files = export()
    wrapped = {f"leaves/{name}": content for name, content in files.items()}
    write(tmp_path, {"export.zip": zipped(wrapped)})
    assert outcome(look(write(tmp_path / "data", files))) == EXPECTED
    assert outcome(look(tmp_path / "export.zip")) == EXPECTED


@pytest.mark.full
def test_each_export_is_read_from_s3(tmp_path, monkeypatch):
    with s3_server(tmp_path) as (address, client):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        for export in EXPORTS:
            upload(client, export(), f"{export.__name__}/")
            assert outcome(look(f"s3://photos/{export.__name__}")) == EXPECTED, export
        assert len(labels(look("s3://photos/kaggle_tables/train.csv"))) == 4
        assert len(labels(look("s3://photos/converted_parquet/default/test/0000.parquet"))) == 4

        task = {"data": {"image": "s3://photos/excel/photos/test1.png"}}
        tasks = json.dumps([task | {"annotations": [annotation("scab")]}]).encode()
        scan = look(write(tmp_path, {"tasks.json": tasks}) / "tasks.json")
        assert labels(scan) == {task["data"]["image"]: "scab"}


def test_a_parquet_file_is_downloaded(tmp_path):
    content = hugging_face_parquet("{}")["train"]
    with web_server({"/train.parquet": content}) as (address, _):
        assert labels(look(f"{address}/train.parquet"))["train.parquet/2/1.png"] == "scab"


def test_inspect_says_what_it_understood_and_gives_its_warnings_as_json(tmp_path):
    folder = write(tmp_path / "data", kaggle_tables() | {"train_images/9.png": picture(9)})
    printed = run_command("inspect", folder).stdout.splitlines()
    summary = command_json("inspect", folder)
    assert printed[0] == "Format: CSV; one label for each image."
    assert 'train.csv: images from "ImageId"; labels from "target".' in printed
    assert summary["multi_label"] is False
    assert "train_images/9.png (not in the label file)" in summary["warnings"][0]
    warnings = [line.removeprefix("Warning: ") for line in printed if line.startswith("Warning")]
    assert summary["warnings"] == warnings


@pytest.mark.full
def test_the_leaves_photos_need_no_flag(real_data):
    scan = look(real_data / "photos/leaves.tar.gz")
    assert scan.multi_label
    assert scan.classes == ["cercospora", "miner", "phoma", "rust"]
    assert sum(entry.split == "test" for entry in used(scan.entries)) == 500


def test_parquet_rows_may_lack_a_label_or_the_bytes_and_have_several_labels(read):
    images = [{"bytes": PHOTOS["0.png"]}, {"bytes": PHOTOS["1.png"]}, {"path": "2.png"}, None]
    features = {"label": {"_type": "ClassLabel", "names": ["a", "b"]}}
    shard = parquet_file({"image": images, "label": [0, -1, 1, 0]}, features)
    scan = read({"s.parquet": shard, "2.png": PHOTOS["2.png"]}, "s.parquet")
    assert labels(scan) == {"s.parquet/1": "a", "2.png": "b"}
    assert by_name(scan)["s.parquet/2"].reason == "not labelled yet"
    assert by_name(scan)["s.parquet/4"].reason == "no such file"

    features = {"tags": {"_type": "List", "feature": features["label"]}}
    shard = parquet_file({"image": images[:2], "tags": [[1, 0], []]}, features)
    scan = read({"s.parquet": shard}, "s.parquet")
    assert labels(scan) == {"s.parquet/1": '["a", "b"]', "s.parquet/2": "[]"}


def test_parquet_with_two_label_columns_or_configurations_names_the_choices(read):
    names = {"_type": "ClassLabel", "names": ["a", "b"]}
    columns = {"img": [{"bytes": PHOTOS["0.png"]}], "fine": [0], "coarse": [1]}
    shard = parquet_file(columns, {"fine": names, "coarse": names})
    with pytest.raises(InputError, match=r'3 "coarse" \(b\).*--label-column fine'):
        read({"big/train-0.parquet": shard})
    assert read({}, label_column="coarse").classes == ["b"]
    with pytest.raises(InputError, match="several configurations: big, small"):
        read({"small/train-0.parquet": shard}, label_column="coarse")
    assert read({}, label_column="fine", exclude="big").classes == ["a"]


def test_label_studio_takes_the_majority_and_leaves_out_what_is_undecided(read):
    annotations = [
        [annotation("a"), annotation("b", cancelled=True)],
        [annotation("a"), annotation("b"), annotation("b")],
        [annotation("a"), annotation("b")],
        [],
        [annotation()],
    ]
    tasks = [{"data": {"image": f"{n}.png"}, "annotations": a} for n, a in enumerate(annotations)]
    scan = read(PHOTOS | {"tasks.json": json.dumps(tasks).encode()}, "tasks.json")
    assert labels(scan) == {"0.png": "a", "1.png": "b"}
    reasons = ["its annotations disagree: a or b", "not labelled yet", "has no tag"]
    assert [entry.reason for entry in scan.entries[2:]] == reasons
    assert "the majority decided: 1.png" in checks.file_warnings(scan)[0]
    scan = read({}, "tasks.json", multi_label=True)
    assert labels(scan) == {"0.png": '["a"]', "1.png": '["b"]', "4.png": "[]"}


def test_label_studio_with_two_questions_asks_which(read):
    answers = annotation("a")["result"] + annotation("sharp", control="quality")["result"]
    tasks = json.dumps([{"data": {"image": "0.png"}, "annotations": [{"result": answers}]}])
    with pytest.raises(InputError, match=r'"disease", "quality". Name one with --label-column'):
        read(PHOTOS | {"tasks.json": tasks.encode()})
    assert read({}, label_column="quality").classes == ["sharp"]


def test_several_choices_in_a_label_studio_cell_are_several_labels(read):
    rows = [(1, '"{""choices"": [""b"", ""a""]}"', "0.png"), (1, "a", "1.png"), ("", "", "2.png")]
    scan = read(PHOTOS | {"export.csv": lines(["annotator", "choice", "image"], *rows)})
    assert labels(scan) == {"0.png": '["a", "b"]', "1.png": '["a"]'}


def test_an_untagged_cvat_frame_is_unlabelled_or_with_several_tags_a_negative(read):
    def export(tags):
        xml = f'<annotations><image name="0.png">{tags}</image><image name="1.png"/></annotations>'
        return {"annotations.xml": xml.encode()} | {f"images/{n}": p for n, p in PHOTOS.items()}

    assert labels(read(export('<tag label="a"/>'))) == {"images/0.png": "a"}
    scan = read(export('<tag label="a"/><tag label="b"/>'))
    assert labels(scan) == {"images/0.png": '["a", "b"]', "images/1.png": "[]"}


def test_roboflow_variants_share_a_split_and_other_images_keep_theirs(read):
    """Photos of two classes that have one name are not variants of each other."""
    files = {f"train/a/p{n // 3}_jpg.rf.{n:x}.png": picture(n) for n in range(90)}
    scan = read(files | {"train/a/single_jpg.rf.1.png": picture(99)})
    assert len(labels(scan)) == 91
    assert len({(entry.group, entry.split) for entry in scan.entries}) == 31
    assert by_name(scan)["train/a/single_jpg.rf.1.png"].group == ""

    scan = read({"test/a/p0_jpg.rf.f.png": picture(100), "test/b/p1_jpg.rf.f.png": picture(101)})
    skipped = [entry.file.name for entry in scan.entries if entry.status == "skipped"]
    assert skipped == [f"train/a/p0_jpg.rf.{n}.png" for n in range(3)]


def test_label_from_takes_labels_from_names_and_keeps_the_split_folders(read):
    names = ["train/cat.1.png", "train/dog.1.png", "test/cat.2.png", "test/7.png"]
    files = {name: picture(seed) for seed, name in enumerate(names)}
    assert "look like splits" in checks.cannot_train(read(files))[0]
    scan = read({}, label_from=r"(cat|dog)\.")
    assert labels(scan) == dict(zip(names, ["cat", "dog", "cat"], strict=False))
    assert scan.user_splits == {"train": {"cat", "dog"}, "test": {"cat"}}
    with pytest.raises(InputError, match="label_from matches no path"):
        read({}, label_from="(bird)")


@pytest.mark.parametrize(
    ("folders", "warning"),
    [
        (["day1/cat", "day1/dog", "day2/cat"], "hold only other folders.*--label-from"),
        (["valid", "test", "extra"], "look like splits: test, valid"),
        (["label", "no_label"], '"no_label" counts as a class'),
        (["train", "car", "bus"], "^$"),
        (["valid", "invalid"], "^$"),
        (["train_station/2024", "test_tube"], "^$"),
    ],
)
def test_classes_that_may_be_something_else_get_a_warning(read, folders, warning):
    scan = read({f"{folder}/1.png": picture(seed) for seed, folder in enumerate(folders)})
    assert set(scan.classes) == {folder.partition("/")[0] for folder in folders}
    assert re.search(warning, "".join(scan.findings.warnings))


def test_class_folders_keep_their_labels_beside_a_table_until_a_column_is_named(read):
    table = lines(["path", "label"], ["red/0.png", "warm"], ["blue/0.png", "cold"])
    captions = lines(["file_name", "text"], ["red/0.png", "A square"], ["red/1.png", "Noise"])
    scan = read(colours(each=2) | {"labels.csv": table, "metadata.csv": captions, "a.json": b"{"})
    assert scan.classes == ["blue", "red"]
    assert "labels.csv, metadata.csv was not used" in scan.findings.warnings[0]
    assert read({}, label_column="label").classes == ["cold", "warm"]


def test_two_label_files_are_not_mixed_and_a_damaged_one_is_not_passed_over(read):
    table = lines(["path", "label"], ["0.png", "a"])
    with pytest.raises(InputError, match=r"Several files hold labels: new\.csv, old\.csv"):
        read(PHOTOS | {"old.csv": table, "new.csv": table})
    assert labels(read({}, exclude="old.csv")) == {"0.png": "a"}
    assert "opens a quote" in checks.cannot_train(read({"new.csv": table + b'"1.png,b'}))[0]


def test_workbook_sheets_named_after_splits_are_all_read_and_numbers_are_whole(read):
    header = ["id", "label"]
    book = workbook(Train=[header, [0, 1.0]], Test=[header, [1, 2]], Draft=[header, [2, 3]])
    scan = read(PHOTOS | {"labels.xlsx": book})
    assert scan.user_splits == {"train": {"1"}, "test": {"2"}}
    assert '"Draft", which were not read' in scan.findings.warnings[0]
