import io
import pickle
import tarfile
import zipfile
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets import prepared
from tests.support import cifar
from tests.support.data import by_name, labels, look
from tests.support.images import colours, picture, write

pytestmark = pytest.mark.usefixtures("home")


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def read(tmp_path, content, **options):
    return look(write(tmp_path, {"archive": content}) / "archive", **options)


@pytest.mark.parametrize("pack", [zipped, cifar.tar, lambda files: cifar.tar(files, "w:xz")])
@pytest.mark.parametrize("prefix", ["", "./", "export\\"])
def test_an_archive_is_the_same_data_as_its_folder(tmp_path, pack, prefix):
    expected = prepared.build_dataset(look(write(tmp_path / "data", colours(each=5)))).digest
    assert (
        prepared.build_dataset(read(tmp_path, pack(colours(each=5, prefix=prefix)))).digest
        == expected
    )


@pytest.mark.parametrize("pack", [zipped, cifar.tar])
def test_no_member_is_written_outside_the_cache(tmp_path, pack):
    names = "../../../../escaped/a.png", f"{tmp_path}/escaped/b.png"
    found = read(tmp_path, pack({name: picture(i) for i, name in enumerate(names)}))
    assert len(found.entries) == 2 and not list(tmp_path.rglob("escaped"))


def test_links_lead_only_to_other_members(tmp_path):
    write(tmp_path, {"private.png": picture(9), "a.tar": cifar.tar({"a/1.png": picture(1)}, "w")})
    with tarfile.open(tmp_path / "a.tar", "a") as archive:
        for name, target in (("a/in.png", "1.png"), ("a/out.png", str(tmp_path / "private.png"))):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    entries = by_name(look(tmp_path / "a.tar"))
    assert entries["a/in.png"].digest == entries["a/1.png"].digest
    assert entries["a/out.png"].reason == "no such file"


@pytest.mark.parametrize(
    "content",
    [
        cifar.tar(colours())[:9000],
        cifar.tar(colours(), "w")[: 1536 * 4],
        zipped(colours())[:9000],
        b"<html>Please sign in</html>",
    ],
    ids=["gzip", "between-members", "zip", "html"],
)
def test_a_cut_archive_is_refused_and_leaves_no_entry(tmp_path, home, content):
    with pytest.raises(ValueError, match="not a whole tar or zip archive"):
        read(tmp_path, content)
    assert not list(home.glob("cache/archives/*"))


@pytest.mark.parametrize("pack", [zipped, cifar.tar])
def test_an_archive_that_swells_is_refused(tmp_path, pack):
    with pytest.raises(ValueError, match="archive_expansion"):
        read(tmp_path, pack({"a/1.png": bytes(70 * 2**20)}))


@pytest.mark.parametrize(
    "layout",
    ["cifar-10-batches-bin", "cifar-10-batches-py", "cifar-100-binary", "cifar-100-python"],
)
def test_official_layouts_give_the_exact_pixels_and_labels(tmp_path, layout):
    classes = ["ant", "bee", "cat"]
    pixels, numbers = cifar.sample(40, classes)
    found = read(tmp_path, cifar.archive(layout, pixels, numbers, classes, tests=9), size=32)
    data = prepared.build_dataset(found)
    images, _ = prepared.load_images(data, ("test",), 32, Limits())
    assert data.classes == tuple(classes) and len(labels(found)) == 40
    ours = dict(zip(map(bytes, images.take(np.arange(9))), images.labels, strict=True))
    assert ours == dict(zip(map(bytes, pixels[-9:]), numbers[-9:], strict=True))


def test_no_code_runs_from_a_pickle(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match="never run"):
        read(tmp_path, cifar.tar({"cifar-10-batches-py/batches.meta": pickle.dumps(Trap())}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_fashion_mnist_from_a_mirror_with_checksums_of_its_own(home, need):
    """Debian compresses the files anew, so they do not have the published checksums."""
    from tests.support.servers import web_server

    found = need(list(Path("/usr/share/datasets/fashion-mnist").glob("*.gz")), "Fashion-MNIST")
    files = {file.name: file.read_bytes() for file in found}
    with web_server({f"/{name}": content for name, content in files.items()}) as (address, _):
        mirror = f'[datasets.fashion-mnist]\nmirrors = ["{address}"]\n'
        (home / "pixkiln.toml").write_text(mirror)
        with pytest.raises(InputError, match="wrong checksum"):
            look("fashion-mnist", size=28)
        sums = (f'checksums."{n}" = "sha256:{sha256(c).hexdigest()}"\n' for n, c in files.items())
        (home / "pixkiln.toml").write_text(mirror + "".join(sums))
        data = prepared.build_dataset(look("fashion-mnist", size=28))
    assert "T-shirt/top" in data.classes and len(data.classes) == 10
    assert (data.counts["test"], sum(data.counts.values())) == (10_000, 70_000)
