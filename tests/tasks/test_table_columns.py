"""Which columns, labels and images a table's cells stand for."""

import re

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data import checks, manifest
from tests.support.data import by_name, labels, look
from tests.support.images import picture, write
from tests.support.label_formats import lines, zipped

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def read(tmp_path):
    folder = write(tmp_path / "data", {f"img/{number}.png": picture(number) for number in range(6)})

    def read_table(content, name="labels.csv", **flags):
        content = content.encode() if isinstance(content, str) else content
        return look(write(folder, {name: content}) / name, **flags)

    return read_table


def column(heading, cells):
    return lines(["id", heading], *enumerate(cells), separator="\t")


def label_sets(scan):
    return ["+".join(entry.labels) for entry in manifest.used(scan.entries)]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("id,breed\n0,a\n1,b\n2,a\n3,b\n", {}),
        ("id,label\n0.0,a\n1.0,b\n2.0,a\n3.0,b\n", {}),
        ("img/0.png a\nimg/1.png b\nimg/2.png a\nimg/3.png b\n", {}),
        ("id,Foto,label\n9,0.png,a\n8,1.png,b\n7,2.png,a\n6,3.png,b\n", {}),
        ("id,a,b\n0,1,0\n1,,x\n2,TRUE,FALSE\n3,0.0,1.0\n", {}),
        ("id,a,b,size\n0,1,0,7\n1,0,1,7\n2,1,0,7\n3,0,1,7\n", {"label_column": "a,b"}),
        ("a;0;x\nb;1;x\na;2;x\nb;3;x\n", {"path_column": 2, "label_column": 1}),
        ("Art;Nr\na;0\nb;1\na;2\nb;3\n", {"path_column": "2", "label_column": "1"}),
        ("Week 3\nArt;Nr\na;0\nb;1\na;2\nb;3\n", {"path_column": "nr", "label_column": "Art"}),
        ("path,label\nC:\\x\\0.png,a\nC:\\x\\1.png,b\nC:\\x\\2.png,a\nC:\\x\\3.png,b\n", {}),
        ("path,label\n0.png,a\n1.png,b\n2.png,a\n3.png,b\n", {"image_folder": "img"}),
    ],
)
def test_other_headings_and_none_and_bare_ids_are_read(read, content, flags):
    assert labels(read(content, **flags)) == {f"img/{n}.png": "ab"[n % 2] for n in range(4)}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("id,a,b,size\n0,1,0,7\n", {}, r'4 "size" \(7\).* --label-column a --label-column b\.'),
        ("id,split,notes\n0,val,ok\n1,val,ok\n", {}, "None holds labels"),
        ("Nr,label\n0,a\n", {}, r'1 "Nr" \(0\).* --path-column 1'),
        ("id,label\n0,a\n", {"label_column": "kind"}, 'None of them is "kind"'),
        ("id,a,b\n0,1,2\n", {"label_column": ["a", "b"]}, 'line 2: "b" is "2"'),
        ("id,label\n77,a\n", {}, 'none of the images .* "77".* --image-folder'),
    ],
)
def test_an_ambiguous_table_shows_its_columns_and_the_flag_to_give(read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, **flags)


@pytest.mark.parametrize(
    ("heading", "cells", "flags"),
    [
        ("label", ["a|b", "a", ""], {}),
        ("labels", ["b a", "a", ""], {}),
        ("tags", ["a, b", "a", ""], {}),
        ("label", ["a;b", "a", ""], {"multi_label": True}),
        ("label", ["a / b", "a", ""], {"label_separator": "/"}),
        ("label", ['["a", "b"]', "['a']", "[]"], {}),
        ("label", ["['a' 'b']", "['a']", "[]"], {}),
    ],
)
def test_a_cell_may_hold_several_labels_or_none(read, tmp_path, heading, cells, flags):
    scan = read(column(heading, [*cells, "#N/A"]), **flags)
    assert scan.multi_label
    assert label_sets(scan) == ["a+b", "a", ""]
    manifest.export_csv(tmp_path / "data/manifest.csv", scan.entries)
    assert labels(look(tmp_path / "data/manifest.csv")) == labels(scan)


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["big cat", "dog"], "^$"),
        (["hot dog", "hot", "dog"], "\"hot dog\" was read as one class.* --label-separator ' '"),
        (["pet|cat", "pet|dog"], r"--label-separator '\|'"),
    ],
)
def test_a_doubtful_separator_splits_nothing(read, cells, warning):
    scan = read(column("label", cells))
    assert label_sets(scan) == cells
    assert re.search(warning, "".join(scan.findings.warnings))


def test_a_comma_in_a_name_splits_nothing_under_a_plural_heading(read):
    cells = ["Pepper,_bell___healthy", "Pepper,_bell___spot", "Tomato___healthy"]
    scan = read(column("labels", cells))
    assert label_sets(scan) == cells
    assert "was read as one class" in scan.findings.warnings[0]


@pytest.mark.parametrize(
    "cells", [["[1, 0, 0]", "[0, 1, 1]", "[0, 0, 0]"], ["[1. 0. 0.]", "[0. 1. 1.]", "[0. 0. 0.]"]]
)
def test_each_position_of_a_multi_hot_list_is_a_class(read, cells):
    assert label_sets(read(column("labels", cells))) == ["0", "1+2", ""]


def test_a_row_of_zeros_is_a_negative_unless_the_user_says_otherwise(read):
    table = "id,a,b\n0,1,0\n1,0,0\n2,1,1\n"
    assert label_sets(read(table)) == ["a", "", "a+b"]
    assert label_sets(read(table, multi_label=False)) == ["a"]


def test_an_empty_row_is_no_negative_in_a_table_that_writes_its_zeros(read):
    scan = read("id,a,b\n0,1,1\n1,,\n2,0,0\n3,1,\n")
    assert label_sets(scan) == ["a+b", "", "a"]
    assert "empty label cells count as 0, on line 5" in scan.findings.warnings[0]
    assert label_sets(read("id,a,b\n0,x,x\n1,,\n")) == ["a+b", ""]


def test_a_label_column_with_an_unusual_heading_is_not_taken_in_silence(read):
    table = "id,breed\n0,a\n1,b\n2,a\n3,b\n"
    assert '"breed" was used' in read(table).findings.warnings[0]
    assert read(table, label_column="breed").findings.warnings == []


def test_an_id_that_lost_its_leading_zeros_finds_its_image(read, tmp_path):
    write(tmp_path / "data", {"img/0070.png": picture(70)})
    assert labels(read("id,label\n70,a\n")) == {"img/0070.png": "a"}


def test_a_row_for_each_label_needs_multi_label_and_the_error_says_so(read):
    table = "id,label\n0,a\n0,b\n1,a\n"
    assert "give --multi-label" in checks.too_many_bad(read(table), 0.1)[0]
    assert label_sets(read(table, multi_label=True)) == ["a+b", "a"]


def test_slips_in_labels_are_named_and_an_error_value_is_no_class(read):
    scan = read(column("label", ["1", "01", "1.0", "10", "n/a", "#N/A"]), merge_labels=False)
    assert by_name(scan)["img/5.png"].reason == "no label, but #N/A, on line 7"
    assert checks.similar_names(scan.classes) == [["01", "1", "1.0"]]
    assert "may stand for a missing label: 'n/a'" in checks.class_warnings(scan)[1]
    assert checks.similar_names(["cat", "cat\u200b", "1.5", "15"]) == [["cat", "cat\u200b"]]


def test_no_other_image_takes_the_place_of_a_missing_or_ambiguous_one(read, tmp_path):
    names = ["cat/7.png", "dog/8.png", "test/9.png", "train/6.png", "masks/0.png"]
    write(tmp_path / "data", {name: picture(10 + n) for n, name in enumerate(names)})
    assert labels(read("path,label\ncat/7.png,a\n8.png,a\n")) == {"cat/7.png": "a"}
    assert labels(read("path,label\n/old/cat/7.png,a\n/old/cat/8.png,a\n")) == {"cat/7.png": "a"}
    assert labels(read("id,label\n6,a\n9,a\n", "train.csv")) == {"train/6.png": "a"}
    scan = read("id,label\n0,a\n1,a\n")
    assert by_name(scan)["0"].reason == "matches several files: img/0.png, masks/0.png"
    assert len(labels(read("id,label\n0,a\n1,a\n", image_folder="img"))) == 2


def test_a_table_in_an_archive_cannot_name_a_file_on_the_worker(read, tmp_path):
    rows = [["a.png", "a"], [tmp_path / "data/img/0.png", "a"], ["../data/img/1.png", "a"]]
    files = {"labels.csv": lines(["path", "label"], *rows), "a.png": picture(9)}
    assert labels(read(zipped(files), "data.zip")) == {"a.png": "a"}
