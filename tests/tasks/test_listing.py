import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._inference.listing import path_of, stream_files
from pixkiln.tasks._inference.planning import stretches
from pixkiln.tasks._storage.base import StoredFile
from tests.support.cifar import tar
from tests.support.images import write


@pytest.fixture
def listed(tmp_path):
    names = ["a.jpg", "a/b.jpg", "a/c/d.png", "a-1.jpg", "x [1]/e.jpg"]
    write(
        tmp_path, dict.fromkeys(names, b"x") | {"t/1.tar.gz": tar({"z.jpg": b"z", "y.jpg": b"y"})}
    )
    with zipfile.ZipFile(tmp_path / "t/2.zip", "w") as archive:
        archive.writestr("in/w.jpg", "w")

    def paths(*sources):
        files = stream_files([f"{tmp_path}/{source}" for source in sources], Limits())
        return [path_of(file).removeprefix(f"{tmp_path}/") for file in files]

    return paths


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
def test_each_file_comes_once_in_a_stable_order(listed, sources, expected):
    assert listed(*sources) == listed(*reversed(sources)) == expected


@pytest.mark.parametrize(("source", "fault"), [("b", "does not exist"), ("*.gif", "matches noth")])
def test_a_source_that_is_not_there(listed, source, fault):
    with pytest.raises(InputError, match=fault):
        listed("a", source)


@given(st.integers(0, 4999))
def test_one_more_file_changes_few_stretches(new):
    def cut(numbers):
        files = (StoredFile(f"{n:05}.jpg", "", 1, "") for n in numbers)
        return [tuple(file.name for file in stretch) for stretch in stretches(files)]

    before, after = cut(n for n in range(5000) if n != new), cut(range(5000))
    assert sum(map(len, after)) == 5000 and len(after) > 30
    assert len(set(after) - set(before)) <= 4
