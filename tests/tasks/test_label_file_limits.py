import zipfile
from io import BytesIO

import pytest

from pixkiln.model_zoo.errors import InputError
from tests.support.data import look
from tests.support.images import write
from tests.support.label_formats import parquet_file, workbook, zipped

pytestmark = pytest.mark.usefixtures("home")


def with_sheet(xml):
    with zipfile.ZipFile(BytesIO(workbook(A=[["path", "label"]]))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return zipped(members | {"xl/worksheets/sheet1.xml": xml.encode()})


def sheet(rows, prologue=""):
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    xml = f'{prologue}<worksheet xmlns="{namespace}"><sheetData>{rows}</sheetData></worksheet>'
    return with_sheet(xml)


ENTITIES = '<!DOCTYPE a [<!ENTITY b "bbbb"><!ENTITY c "&b;&b;&b;">]>'
FAR_CELLS = "".join(f'<row r="{n}"><c r="XFD{n}"><v>1</v></c></row>' for n in range(1, 600))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", lambda: f"{ENTITIES}<annotations>&c;</annotations>".encode(), "XML entities"),
        ("a.xlsx", lambda: sheet("<row>&c;</row>", ENTITIES), "not a valid .xlsx"),
        ("a.xlsx", lambda: with_sheet(" " * 65 * 2**20), "limits.archive_expansion"),
        ("a.xlsx", lambda: sheet('<row r="999999999"/>'), "over 1,048,576 rows"),
        pytest.param("a.xlsx", lambda: sheet(FAR_CELLS), "archive_exp", marks=pytest.mark.full),
        (
            "a.parquet",
            lambda: parquet_file({"path": [bytes(65 * 2**20)]}, codec="zstd"),
            "expansion",
        ),
        (
            "a.parquet",
            lambda: parquet_file({"path": ["a" * 2**20] * 70}, codec="zstd"),
            "expansion",
        ),
        ("a.xlsx", lambda: b"path,label", "not a valid .xlsx"),
        ("a.parquet", lambda: b"path,label", "as parquet"),
        ("a.json", lambda: b'[{"path": "a"},\n{]', "not valid JSON.*line 2"),
        ("a.xls", lambda: b"", "Save it as .xlsx or CSV"),
        ("a.zip", lambda: zipped({}), "it is empty, with no files"),
        ("a.zip", lambda: b"", "an empty file, of 0 bytes"),
    ],
)
def test_a_damaged_empty_or_expanding_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        look(write(tmp_path, {name: content()}) / name)


def test_a_label_file_over_the_size_limit_is_refused(tmp_path, home):
    (home / "pixkiln.toml").write_text("[limits]\nfile_mb = 0.001")
    with pytest.raises(InputError, match=r"over limits\.file_mb"):
        look(write(tmp_path, {"a.xml": b" " * 2000}) / "a.xml")
