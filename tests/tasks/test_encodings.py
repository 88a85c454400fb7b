import struct
import zipfile
import zlib
from itertools import product

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.text import decode
from tests.support.data import look
from tests.support.images import picture, write
from tests.support.label_formats import zipped

pytestmark = pytest.mark.usefixtures("home")


@given(st.lists(st.text(st.characters(categories=["L", "N", "P", "S", "Cf"]), max_size=8)))
@example(["a\u200b", "a"] * 15)
def test_valid_utf8_is_never_taken_for_another_encoding(names):
    text = "path,label\n" + "".join(f"{n}.png,{name}\n" for n, name in enumerate(names))
    assert decode(text.encode()) == (text, None)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
def test_a_table_of_a_few_rows_is_read_as_it_was_saved(encoding):
    assumed = "Windows-1252" if encoding == "cp1252" else None
    for header, label, count in product(["", "path,label\n"], ["thé", "Öl", "€", "“a”"], [1, 2, 3]):
        text = header + "".join(f"{n}.png,{label}\n" for n in range(count))
        assert decode(text.encode(encoding)) == (text, assumed)


def test_an_accent_in_the_last_row_of_a_long_table_counts():
    text = "1.png,cat\n" * 30_000 + "2.png,café\n"
    assert decode(text.encode("cp1252")) == (text, "Windows-1252")


@pytest.mark.parametrize(("content", "text"), [(b"", ""), (b"1.png,cat\r\n\x1a", "1.png,cat\n")])
def test_an_empty_file_and_a_short_dos_file_are_text(content, text):
    assert decode(content) == (text, None)


def table(tmp_path, content, **flags):
    files = {"1.png": picture(1), "2.png": picture(2), "labels.csv": content}
    return look(write(tmp_path, files) / "labels.csv", **flags)


def test_an_assumed_encoding_is_named_and_the_flag_overrides_it(tmp_path):
    content = "path,label\n1.png,лиса\n2.png,сова\n".encode("cp1251")
    assert "read as Windows-1252. To name" in table(tmp_path, content).findings.warnings[0]
    scan = table(tmp_path, content, encoding="cp1251")
    assert (scan.classes, scan.findings.warnings) == (["лиса", "сова"], [])
    with pytest.raises(ValueError, match="not a text encoding"):
        table(tmp_path, content, encoding="hex")


def test_a_stray_byte_in_utf8_is_not_passed_over(tmp_path):
    content = "path,label\n1.png,é\n".encode() + b"2.png,\xe8\n"
    assert "--encoding" in table(tmp_path, content).findings.warnings[0]
    with pytest.raises(InputError, match="line 3 is not utf-8"):
        table(tmp_path, content, encoding="utf-8")


def legacy_zip(tmp_path, names, encoding):
    """zipfile writes only ASCII and UTF-8, so the names replace placeholders of the same length."""
    raw = {
        letter * len(name.encode(encoding)): name for letter, name in zip("QZ", names, strict=True)
    }
    content = zipped({f"{key}/1.png": picture(seed) for seed, key in enumerate(raw)})
    for key, name in raw.items():
        content = content.replace(f"{key}/1".encode(), f"{name}/1".encode(encoding))
    return write(tmp_path, {"a.zip": content}) / "a.zip"


def test_names_whose_bytes_hold_a_backslash_never_merge(tmp_path):
    archive = legacy_zip(tmp_path, ["表紙", "表札"], "cp932")
    scan = look(archive)
    assert len(scan.classes) == 2
    assert "--encoding" in scan.findings.warnings[0]
    assert look(archive, encoding="cp932").classes == ["表札", "表紙"]
    with pytest.raises(InputError, match="is not utf-8"):
        look(archive, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_names_from_windows_in_the_west_and_from_macos_need_no_flag(tmp_path, encoding):
    assert look(legacy_zip(tmp_path, ["Öl", "für"], encoding)).classes == ["für", "Öl"]


def test_a_zips_unicode_path_field_gives_the_name(tmp_path):
    raw = "сова/1.png".encode("cp866")
    field = struct.pack("<BI", 1, zlib.crc32(raw)) + "сова/1.png".encode()
    member = zipfile.ZipInfo("QQQQ/1.png")
    member.extra = struct.pack("<HH", 0x7075, len(field)) + field
    content = zipped({member: picture(1)}).replace(b"QQQQ/1.png", raw)
    scan = look(write(tmp_path, {"a.zip": content}) / "a.zip")
    assert (scan.classes, scan.findings.warnings) == (["сова"], [])
