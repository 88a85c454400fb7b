import csv

import pytest

from pixkiln.tasks.data import manifest
from tests.support.data import by_name, labels, look
from tests.support.images import picture, write

PLAIN = "path,label\nimg/1.png,cat\nimg/é 2.png,crème\n"


@pytest.fixture
def table(tmp_path, home):
    write(tmp_path, {"img/1.png": picture(1), "img/é 2.png": picture(2)})

    def read(content):
        content = content.encode() if isinstance(content, str) else content
        return look(write(tmp_path, {"labels.csv": content}) / "labels.csv")

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r").encode("cp1252"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        "Labels, week 3,\n,\n\n" + PLAIN.replace("cat\n", "cat\n,\n\n") + ",\n",
        PLAIN.replace("path,label", " File Path , LABEL ").replace(",c", ", c"),
        PLAIN.replace("img/", ".\\img\\"),
        'note,label,path\n"a, b",cat,"img/1.png"\n,crème,img/é 2.png',
    ],
)
def test_a_table_is_read_however_a_spreadsheet_saved_it(table, content):
    assert labels(table(content)) == {"img/1.png": "cat", "img/é 2.png": "crème"}


def test_groups_and_splits_are_read_and_unusable_rows_get_a_reason(table):
    rows = "img/1.png,a,g,Training\nimg/é 2.png,a,h,valid\nimg/3.png,a\nimg/4.png,\n"
    entries = by_name(table("path,label,group,split\n" + rows))
    assert entries["img/é 2.png"].group == "h"
    assert entries["img/é 2.png"].split == "test"
    assert entries["img/3.png"].reason == "no such file"
    assert entries["img/4.png"].reason == "no label on line 5"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("img/1.png,cat\n", r"columns 1 \(img/1.png\), 2 \(cat\).* --label-column 2"),
        ("path,label,split\nimg/1.png,a,trian\n", 'line 2: "trian" is not a split. Did you mean'),
        ("path,label\nimg/1.png,big, red\n", "line 2 has more cells"),
    ],
)
def test_an_unclear_table_is_refused(table, content, message):
    with pytest.raises(ValueError, match=message):
        table(content)


def test_a_manifest_keeps_formulas_as_text_and_reads_back(tmp_path, home):
    folder = write(tmp_path / "data", {"=1+1/a.png": picture(1), "-1/b.png": picture(2)})
    first = look(folder)
    manifest.export_csv(folder / "m.csv", first.entries)
    with (folder / "m.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["-1", "'=1+1"]
    assert labels(look(folder / "m.csv")) == labels(first)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('path,label,notes\nimg/1.png,a,"chipped\nimg/é 2.png,b,\n', 2),
        ('path,label,notes\nimg/1.png,a,"chipped\nimg/é 2.png,b,5"\nimg/3.png,b,\n', 2),
        ('notes;path;label\n"chipped;img/1.png;a\n5";img/é 2.png;b\n', 2),
        ('path,label,"notes\nimg/1.png,a,5" wide\nimg/é 2.png,b,\n', 1),
        ('path,label,notes\nimg/1.png,a,\nimg/é 2.png,"b,', 3),
        ('path,label,notes\nimg/1.png,a,"chipped\n' + "img/3.png,b,\n" * 11_000, 2),
    ],
    ids=["one", "two", "first-column", "header", "last-row", "long"],
)
def test_a_stray_quote_that_would_hide_rows_is_refused_with_its_line(table, content, line):
    with pytest.raises(ValueError, match=f"line {line} .*quote"):
        table(content)


@pytest.mark.parametrize(
    "content",
    [
        'path,label,notes\nimg/1.png,a,5" wide\nimg/é 2.png,b,"big" crack',
        'path,label,notes\nimg/1.png,a,"chipped, as in\nimg/é 2.png"\nimg/é 2.png,b,\n',
        'notes,path,label\n"two\nlines, and ""more""",img/1.png,a\n,img/é 2.png,b\n',
    ],
)
def test_harmless_quotes_and_notes_of_several_lines_are_read(table, content):
    assert labels(table(content)) == {"img/1.png": "a", "img/é 2.png": "b"}


@pytest.mark.parametrize(
    ("content", "used"),
    [
        ("path,label,status\nimg/1.png,a,checked\nimg/é 2.png,b,skipped\n", 2),
        ("path,label,status\nimg/1.png,a,\nimg/é 2.png,b,ignored\n", 2),
        ("path,label,status\nimg/1.png,a,used\nimg/é 2.png,b,skipped\n", 1),
        ("path,label,split,group,status,reason\nimg/1.png,a,,,ok\nimg/é 2.png,b,,,ignored\n", 1),
    ],
)
def test_only_the_status_column_of_a_manifest_leaves_rows_out(table, content, used):
    assert len(labels(table(content))) == used
