"""Files that common tools write, and that were once refused or misread."""

import io
import json
import struct
import tarfile
import zipfile

import openpyxl
import pytest
from PIL import Image, PngImagePlugin

from pixkiln.model_zoo import read_image
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data import checks
from pixkiln.tasks.data.manifest import used
from tests.support.data import by_name, labels, look
from tests.support.images import encode, picture, write
from tests.support.label_formats import annotation, lines, zipped

pytestmark = pytest.mark.usefixtures("home")
PHOTOS = {f"{number}.png": picture(number) for number in range(4)}


@pytest.fixture
def read(tmp_path):
    return lambda files, name="", **flags: look(write(tmp_path / "data", files) / name, **flags)


def as_json(value):
    return json.dumps(value).encode()


def tasks(*annotations, image="{}.png"):
    rows = enumerate(annotations)
    return as_json([{"data": {"image": image.format(n)}, "annotations": a} for n, a in rows])


def label_sets(scan):
    return ["+".join(entry.labels) for entry in used(scan.entries)]


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def test_label_studios_answer_is_never_an_imported_label_and_is_never_split(read):
    def export(heading):
        rows = [[1, '"rust, severe"', "0.png", "old"], [2, "rust", "1.png", "old"]]
        return PHOTOS | {"export.csv": lines(["annotation_id", heading, "image", "label"], *rows)}

    assert label_sets(read(export("choice"), multi_label=True)) == ["rust, severe", "rust"]
    with pytest.raises(InputError, match=r"--label-column defect\."):
        read(export("defect"))
    assert read({}, label_column="defect").classes == ["rust", "rust, severe"]


def test_ground_truth_wins_and_each_class_has_its_own_vote(read):
    export = tasks(
        [annotation("a"), annotation("a"), annotation("b") | {"ground_truth": True}],
        [annotation("a", "b"), annotation("a"), annotation("a", "c")],
        [annotation("a"), annotation("b"), annotation("c")],
        [annotation(), annotation("b"), annotation()],
    )
    scan = read(PHOTOS | {"export.json": export}, multi_label=True)
    assert labels(scan) == {"0.png": '["b"]', "1.png": '["a"]', "3.png": "[]"}


def test_a_class_in_a_taxonomy_has_its_parents_name_only_if_it_needs_it(read):
    answers = [[["pet"], ["pet", "cat"]], [["pet", "other"]], [["plant", "other"]]]
    export = tasks(*([{"result": [{"value": {"taxonomy": each}}]}] for each in answers))
    assert label_sets(read(PHOTOS | {"export.json": export})) == ["cat", "pet/other", "plant/other"]


def test_an_upload_is_found_under_the_name_that_django_gave_it(read):
    """HumanSignal/label-studio 5438."""
    names = ["my photo (1).png", "cafe\u0301.png", "x" * 99 + ".png", "a b.png", "a_b.png"]
    stored = ["my_photo_1.png", "cafe.png", "x" * 70 + "_Ab3dEf9.png", "a_b.png"]
    files = {f"photos/{name}": picture(number) for number, name in enumerate(names)}
    rows = ([1, "a", f"/data/upload/3/0a1b2c3d-{name}"] for name in stored)
    scan = read(files | {"a.csv": lines(["annotation_id", "choice", "image"], *rows)}, "a.csv")
    assert labels(scan).keys() == {f"photos/{name}" for name in names[:3]}
    assert "matches several files" in checks.bad_files(scan)[0].reason


def test_a_tools_folder_of_unlabelled_images_is_no_class(read):
    names = ["a/1.png", "b/1.png", "_unlabeled/1.png", "Unlabeled/1_jpg.rf.0a.png"]
    assert read({name: picture(n) for n, name in enumerate(names)}).classes == ["a", "b"]


def test_a_merged_cell_labels_all_of_its_rows(read):
    book = openpyxl.Workbook()
    for row in [["Week 3"], ["file", "label"], [], ["0.png", "a"], ["1.png"], ["2.png", "b"]]:
        book.active.append(row)
    book.active.append(["3.png"])
    for cells in ("A1:B1", "A2:A3", "B2:B3", "B4:B5"):
        book.active.merge_cells(cells)
    book.save(content := io.BytesIO())
    scan = read(PHOTOS | {"labels.xlsx": content.getvalue()}, "labels.xlsx")
    assert [entry.label for entry in scan.entries] == ["a", "a", "b", ""]


@pytest.mark.parametrize(
    ("classes", "answers", "expected"),
    [
        (["a", "b"], [1, 0, None], ["b", "a"]),
        (None, ["b", {"label": "a", "confidence": 1}], ["b", "a"]),
        (["a", "b"], [[0, 1], [{"label": 1}]], ["a+b", "b"]),
    ],
)
def test_fiftyones_classification_is_read_with_its_splits(read, classes, answers, expected):
    """voxel51/fiftyone 1377."""
    files = {}
    for seed, split in enumerate(("test", "train")):
        files |= {f"{split}/data/{n}.png": picture(10 * seed + n) for n in range(3)}
        document = {"classes": classes, "labels": dict(enumerate(answers))}
        files[f"{split}/labels.json"] = as_json(document)
    scan = read(files)
    assert label_sets(scan) == expected * 2
    assert [entry.split == "test" for entry in used(scan.entries)] == [True, True, False, False]
    assert label_sets(read({}, "test/labels.json")) == expected


def test_fiftyones_own_dataset_has_its_splits_in_tags_and_its_labels_in_ground_truth(read):
    def sample(number, tag):
        fields = {"prediction": "wrong", "ground_truth": "ab"[number]}
        fields = {name: {"_cls": "Classification", "label": v} for name, v in fields.items()}
        return {"filepath": f"data/{number}.png", "tags": [tag], "_media_type": "image", **fields}

    files = {f"data/{name}": content for name, content in PHOTOS.items()}
    scan = read(
        files | {"samples.json": as_json({"samples": [sample(0, "train"), sample(1, "test")]})}
    )
    assert scan.user_splits == {"train": {"a"}, "test": {"b"}}


def test_a_damaged_export_is_named(read):
    with pytest.raises(InputError, match=r"not in FiftyOne's format \(it has no 7\)"):
        read(
            PHOTOS | {"labels.json": as_json({"classes": ["a"], "labels": {"0": 7}})}, "labels.json"
        )
    with pytest.raises(InputError, match=r"line 1 has the class 2, but synsets\.txt has 2 lines"):
        read({"synsets.txt": b"a\nb\n", "train.txt": b"0.png 2\n"}, "train.txt")


def test_webdataset_shards_are_read_alone_in_a_folder_in_an_archive_and_unpacked(read):
    """mlfoundations/open_clip 569."""

    def samples(first):
        images = {f"s{n}.png": picture(first + n) for n in range(2)}
        return images | {"s0.cls": b"0", "s1.cls": b"1"}

    shards = {"train/0.tar": tarred(samples(0)), "test/0.tar": tarred(samples(2))}
    read({f"shards/{name}": content for name, content in shards.items()}, "shards")
    unpacked = {f"unpacked/train/{name}": content for name, content in samples(0).items()}
    unpacked |= {f"unpacked/test/{name}": content for name, content in samples(2).items()}
    for name in ("shards", "shards.zip", "unpacked"):
        scan = read(unpacked | {"shards.zip": zipped(shards)}, name)
        assert scan.user_splits == {"train": {"0", "1"}, "test": {"0", "1"}}, name
    assert labels(read({}, "shards/test/0.tar")) == {"s0.png": "0", "s1.png": "1"}
    shard = tarred({"a.png": picture(0), "a.json": b'{"label": "rust"}'})
    assert labels(read({"one.tar": shard}, "one.tar")) == {"a.png": "rust"}


def patients(cells_of, header=("Crack", "Dent")):
    paths = [f"train/patient{n // 2:03}/study1/view{n % 2}.png" for n in range(24)]
    rows = ([f"release/{path}", "MF"[n % 2], 30 + n, *cells_of(n)] for n, path in enumerate(paths))
    table = lines(["Path", "Sex", "Age", *header], *rows)
    return {path: picture(n) for n, path in enumerate(paths)} | {"train.csv": table}


@pytest.mark.parametrize("flags", [{}, {"label_column": ["Crack", "Dent"]}])
def test_a_table_labels_the_patients_folders_and_each_patient_is_in_one_split(read, flags):
    """stanfordmlgroup/chexpert-labeler 9."""
    cells = [("1.0", "-1.0"), ("", ""), ("0.0", "1.0")]
    scan = read(patients(lambda n: cells[n] if n < 3 else ("1.0", "")), **flags)
    assert label_sets(scan) == ["", "Dent", *["Crack"] * 21]
    assert scan.entries[1].reason == '"Dent" is -1, for uncertain, on line 2'
    assert len({(entry.group, entry.split) for entry in used(scan.entries)}) == 12
    assert "Change each -1" in checks.too_many_bad(scan, 0)[0]


def test_patients_are_no_classes_if_their_tables_columns_are_unclear(read):
    scan = read(patients(lambda n: ("ab"[n % 2], "xy"[n % 3 > 0]), ("Finding", "Ward")))
    assert "do not look like classes" in checks.cannot_train(scan)[0]
    assert read({}, label_column="Finding").classes == ["a", "b"]
    assert not read({}, exclude="train.csv").findings.errors


def test_minus_one_is_a_negative_in_a_table_without_zeros(read):
    scan = read(PHOTOS | {"a.csv": lines(["id", "a", "b"], [0, 1, -1], [1, -1, -1], [2, 1, 1])})
    assert label_sets(scan) == ["a", "", "a+b"]


@pytest.mark.parametrize(
    ("offset", "value", "cause"), [(10, 9, "Deflate64"), (10, 93, "Zstandard"), (8, 1, "password")]
)
def test_a_zip_that_python_cannot_read_says_why_and_to_unpack_it(read, offset, value, cause):
    """ImageMarkup/isic-archive 454."""
    content = bytearray(zipped({"a/0.png": PHOTOS["0.png"]}))
    struct.pack_into("<H", content, zipfile.ZipFile(io.BytesIO(content)).start_dir + offset, value)
    with pytest.raises(InputError, match=f"{cause}.* Unpack it first"):
        read({"a.zip": content}, "a.zip")


def test_a_png_with_megabytes_of_metadata_is_read_upright_up_to_the_limit(read):
    """python-pillow/Pillow 8363."""

    def with_text(megabytes):
        text = PngImagePlugin.PngInfo()
        xmp = '<x tiff:Orientation="6"/>' + " " * megabytes * 2**20
        text.add_itxt("XML:com.adobe.xmp", xmp, zip=True)
        return encode(Image.new("RGB", (8, 4)), pnginfo=text)

    assert read_image(with_text(2)).size == (4, 8)
    profile = encode(Image.new("RGB", (8, 8)), icc_profile=bytes(2**21))
    scan = read({"a/profile.png": profile, "b/huge.png": with_text(65)})
    assert labels(scan) == {"a/profile.png": "a"}
    assert "over the limit of 64 MB" in by_name(scan)["b/huge.png"].reason
