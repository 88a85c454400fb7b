"""Listing a prediction run's sources, and splitting the listing into chunks."""

import os
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.prediction.listing import split_into_chunks, stream_files
from pixkiln.tasks.prediction.output import Output, store_if_long
from pixkiln.tasks.prediction.rows import path_of
from pixkiln.tasks.storage.base import StoredFile
from tests.support.cifar import tar
from tests.support.images import write


@pytest.fixture
def list_paths(tmp_path):
    """A function that lists sources in a small tree of files and archives."""
    names = ["a.jpg", "a/b.jpg", "a/c/d.png", "a-1.jpg", "x [1]/e.jpg"]
    write(tmp_path, dict.fromkeys(names, b"x"))
    write(tmp_path, {"t/1.tar.gz": tar({"z.jpg": b"z", "y.jpg": b"y"})})
    with zipfile.ZipFile(tmp_path / "t/2.zip", "w") as archive:
        archive.writestr("in/w.jpg", "w")

    def relative_paths(*sources):
        files = stream_files([f"{tmp_path}/{source}" for source in sources], Limits())
        return [path_of(file).removeprefix(f"{tmp_path}/") for file in files]

    return relative_paths


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["a/c/d.png", "a", "a.jpg", "a/", "a/*.jpg"], ["a.jpg", "a/b.jpg", "a/c/d.png"]),
        (["*.jpg"], ["a-1.jpg", "a.jpg"]),
        (["**/*.jpg"], ["a-1.jpg", "a.jpg", "a/b.jpg", "x [1]/e.jpg"]),
        (["a*"], ["a-1.jpg", "a.jpg", "a/b.jpg", "a/c/d.png"]),
        (["x [1]"], ["x [1]/e.jpg"]),
        (["t"], ["t/1.tar.gz", "t/2.zip"]),
        (["t/2.zip", "t/*.tar.gz"], ["t/1.tar.gz/z.jpg", "t/1.tar.gz/y.jpg", "t/2.zip/in/w.jpg"]),
    ],
)
def test_each_file_comes_once_in_a_stable_order(list_paths, sources, expected):
    assert list_paths(*sources) == expected
    assert list_paths(*reversed(sources)) == expected


@pytest.mark.parametrize(
    ("source", "message"), [("b", "does not exist"), ("*.gif", "matches nothing")]
)
def test_a_missing_source_is_an_error(list_paths, source, message):
    with pytest.raises(InputError, match=message):
        list_paths("a", source)


@pytest.mark.parametrize("name", ["rows.csv", "rows/"])
def test_a_long_list_of_sources_is_stored_and_a_damaged_one_is_refused(tmp_path, name):
    names = [os.fsdecode(b"%03d\xff" % number) + "x" * 200 for number in range(300)]
    write(tmp_path, dict.fromkeys(names, b"x"))
    sources = [str(tmp_path / name) for name in names]
    output = Output(f"{tmp_path}/{name}")
    assert store_if_long(sources[:3], output) == sources[:3]

    (stored,) = store_if_long(sources, output)
    output.check()  # The list does not make the output look like somebody else's.
    os.truncate(stored, 100)
    with pytest.raises(InputError, match="missing or damaged"):
        list(stream_files([stored], Limits()))

    assert store_if_long(sources, output) == [stored]
    assert [path_of(file) for file in stream_files([stored], Limits())] == sources


def chunks_of(numbers):
    files = (StoredFile(f"{number:05}.jpg", "", 1, "") for number in numbers)
    return [tuple(file.name for file in chunk) for chunk in split_into_chunks(files)]


@given(st.integers(0, 4999))
def test_one_more_file_changes_few_chunks(added):
    before = chunks_of(number for number in range(5000) if number != added)
    after = chunks_of(range(5000))
    assert sum(map(len, after)) == 5000
    assert len(after) > 30
    assert 1 <= len(set(after) - set(before)) <= 4
