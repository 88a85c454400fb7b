"""Expected failures become one line, and no message shows a password."""

import errno
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.orchestration.steps import step
from pixkiln.tasks.runtime.failures import expected_failures, mask_passwords
from tests.support.commands import run_command
from tests.support.images import colours, write
from tests.support.site import DEAD_ADDRESS

FULL_DISK = Path("/dev/full")


def write_to_a_full_disk(_):
    FULL_DISK.write_bytes(b"x")


def fail_inside_a_library(_):
    try:
        FULL_DISK.write_bytes(b"x")
    except OSError as error:
        raise RuntimeError("unexpected position") from error


def copy_to_a_full_disk(folder):
    write(folder, {"from/file": b"x"})
    shutil.copytree(
        folder / "from", folder / "to", copy_function=lambda *_: write_to_a_full_disk(_)
    )


def fill_a_database(folder):
    with closing(sqlite3.connect(folder / "small.db")) as database:
        database.execute("PRAGMA max_page_count = 2")
        database.execute("CREATE TABLE blobs AS SELECT zeroblob(100000)")


@pytest.mark.parametrize(
    "action", [write_to_a_full_disk, fail_inside_a_library, copy_to_a_full_disk, fill_a_database]
)
def test_a_full_disk_is_one_line_with_a_remedy(action, tmp_path):
    with pytest.raises(PixkilnError, match="Free some space") as failure:
        step(action).fn(tmp_path)
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize(
    ("code", "advice"),
    [(errno.EACCES, "PIXKILN_HOME"), (errno.EROFS, "PIXKILN_HOME"), (errno.ENOSPC, "--prune")],
)
def test_only_a_failure_in_the_home_gets_advice_about_the_home(code, advice, home, tmp_path):
    for folder, is_home in ((home / "cache", True), (tmp_path / "out", False)):
        with pytest.raises(PixkilnError) as failure, expected_failures():
            raise OSError(code, "refused", str(folder))
        assert str(folder) in str(failure.value)
        assert (advice in str(failure.value)) == is_home


def test_a_command_whose_home_cannot_be_made_prints_one_line(tmp_path):
    data = write(tmp_path / "data", colours(each=3))
    home = data / "red/0.png/home"
    failed = run_command("down", status=1, PIXKILN_HOME=str(home))
    (line,) = failed.stderr.splitlines()
    assert line.startswith("Error: ") and "Set PIXKILN_HOME" in line


@pytest.mark.parametrize("error", [KeyError("bug"), FileNotFoundError(errno.ENOENT, "bug")])
def test_a_bug_keeps_its_own_exception(error):
    with pytest.raises(type(error)), expected_failures():
        raise error


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("ftp://ann:hunter2@host/a.zip", "ftp://ann:***@host/a.zip"),
        ("/cwd/ftp:/ann:hunter2@host", "/cwd/ftp:/ann:***@host"),
        ("postgresql://ann:p@ss/w:rd@host:5432/db", "postgresql://ann:***@host:5432/db"),
        ('"redis://:one@a" or s3://k:two@b', '"redis://:***@a" or s3://k:***@b'),
        ("https://h/a?id=1&X-Amz-Signature=f00&b=2", "https://h/a?id=1&X-Amz-Signature=***&b=2"),
        ("https://h/a?sig=f00 failed", "https://h/a?sig=*** failed"),
    ],
)
def test_a_secret_in_an_address_is_masked(text, masked):
    assert mask_passwords(text) == masked


@pytest.mark.parametrize(
    "text",
    ["models:/tiles@champion", "http://host:8080/icon@2x.png", "ssh://ann@host:22", "/a:b@c.png"],
)
def test_text_without_a_secret_is_unchanged(text):
    assert mask_passwords(text) == text


def test_an_exception_for_a_python_caller_has_no_password():
    with pytest.raises(InputError) as failure, expected_failures():
        raise InputError("Cannot read ftp://ann:hunter2@host/a.zip.")
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    "line",
    [
        "inspect {}",
        "train --dataset {}",
        "train --dataset digits --weights {}.pth",
        "train --epochs {}",
        "predict {} --model ./gone --output a.csv",
    ],
)
def test_no_command_echoes_the_password_of_an_unsupported_address(line, home):
    words = line.format("ftp://ann:hunter2@127.0.0.1/a").split()
    refused = run_command(*words, status=2, PREFECT_API_URL=f"{DEAD_ADDRESS}/api")
    assert "127.0.0.1" in refused.stderr and "hunter2" not in refused.stderr
