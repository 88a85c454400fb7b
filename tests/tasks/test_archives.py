import gzip
import math
import pickle
import struct
import tarfile
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import prepared
from tests.support import cifar
from tests.support.data import by_name, labels, look
from tests.support.images import colours, picture, write
from tests.support.label_formats import zipped
from tests.support.servers import web_server

pytestmark = pytest.mark.usefixtures("home")


def scan_archive(tmp_path, content, **options):
    return look(write(tmp_path, {"archive": content}) / "archive", **options)


@pytest.mark.parametrize("pack", [zipped, cifar.tar, lambda files: cifar.tar(files, "w:xz")])
@pytest.mark.parametrize("prefix", ["", "./", "export\\"])
def test_an_archive_is_the_same_data_as_its_folder(tmp_path, pack, prefix):
    from_folder = look(write(tmp_path / "data", colours(each=5)))
    from_archive = scan_archive(tmp_path, pack(colours(each=5, prefix=prefix)))
    assert prepared.build_dataset(from_archive).digest == prepared.build_dataset(from_folder).digest


@pytest.mark.parametrize("pack", [zipped, cifar.tar])
def test_no_member_is_written_outside_the_cache(tmp_path, pack):
    names = "../../../../escaped/a.png", f"{tmp_path}/escaped/b.png"
    scan = scan_archive(tmp_path, pack({name: picture(i) for i, name in enumerate(names)}))
    assert len(scan.entries) == 2
    assert not list(tmp_path.rglob("escaped"))


def test_links_lead_only_to_other_members(tmp_path):
    write(tmp_path, {"private.png": picture(9), "a.tar": cifar.tar({"a/1.png": picture(1)}, "w")})
    with tarfile.open(tmp_path / "a.tar", "a") as archive:
        for name, target in (("a/in.png", "1.png"), ("a/out.png", str(tmp_path / "private.png"))):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    entries = by_name(look(tmp_path / "a.tar"))
    assert entries["a/1.png"].digest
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
    with pytest.raises(ValueError, match="not a valid tar or zip archive"):
        scan_archive(tmp_path, content)
    assert not list(home.glob("cache/archives/*"))


@pytest.mark.parametrize("pack", [zipped, cifar.tar])
def test_a_decompression_bomb_is_refused(tmp_path, pack):
    with pytest.raises(ValueError, match="archive_expansion"):
        scan_archive(tmp_path, pack({"a/1.png": bytes(70 * 2**20)}))


@pytest.mark.parametrize(
    "layout",
    ["cifar-10-batches-bin", "cifar-10-batches-py", "cifar-100-binary", "cifar-100-python"],
)
def test_official_layouts_give_the_exact_pixels_and_labels(tmp_path, layout):
    classes = ["ant", "bee", "cat"]
    pixels, targets = cifar.sample(40, classes)
    archive = cifar.archive(layout, pixels, targets, classes, tests=9)
    scan = scan_archive(tmp_path, archive, size=32)
    data = prepared.build_dataset(scan)
    assert data.classes == tuple(classes)
    assert len(labels(scan)) == 40

    images, _ = prepared.load_images(data, ("test",), Preprocessing(size=32), Limits())
    loaded = dict(zip(map(bytes, images.take(np.arange(9))), images.labels, strict=True))
    assert loaded == dict(zip(map(bytes, pixels[-9:]), targets[-9:], strict=True))


def test_no_code_runs_from_a_pickle(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match="never run"):
        scan_archive(
            tmp_path, cifar.tar({"cifar-10-batches-py/batches.meta": pickle.dumps(Trap())})
        )
    assert not (tmp_path / "ran").exists()


def first_of_idx_file(path, count):
    """An IDX file has a 4-byte header, a big-endian size for each dimension, and the values."""
    with gzip.open(path) as file:
        header = file.read(4)
        _, *shape = struct.unpack(f">{header[3]}I", file.read(4 * header[3]))
        values = file.read(count * math.prod(shape))
    return gzip.compress(header + struct.pack(f">{header[3]}I", count, *shape) + values)


@pytest.mark.full
def test_fashion_mnist_from_a_mirror_with_checksums_of_its_own(home, need):
    """The mirror has only the first images of each split."""
    paths = need(list(Path("/usr/share/datasets/fashion-mnist").glob("*.gz")), "Fashion-MNIST")
    files = {
        path.name: first_of_idx_file(path, 600 if "train" in path.name else 100) for path in paths
    }
    with web_server({f"/{name}": content for name, content in files.items()}) as (address, _):
        config = f'[datasets.fashion-mnist]\nmirrors = ["{address}"]\n'
        (home / "pixkiln.toml").write_text(config)
        with pytest.raises(InputError, match="wrong checksum"):
            look("fashion-mnist", size=28)
        for name, content in files.items():
            config += f'checksums."{name}" = "sha256:{sha256(content).hexdigest()}"\n'
        (home / "pixkiln.toml").write_text(config)
        data = prepared.build_dataset(look("fashion-mnist", size=28))
    assert len(data.classes) == 10
    assert "T-shirt/top" in data.classes
    assert data.counts["test"] == 100
    assert sum(data.counts.values()) == 700
