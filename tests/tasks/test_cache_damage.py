"""Every cache can be damaged or deleted, and is then rebuilt."""

import hashlib
import os
import shutil
import zlib

import numpy as np
import pytest

from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import prepared
from pixkiln.tasks.jobs import housekeeping
from pixkiln.tasks.runtime.home import cached_folder, is_intact, stop_protecting
from pixkiln.tasks.storage.downloads import Remote, fetch
from tests.support.cifar import tar
from tests.support.constants import set_constants
from tests.support.data import labels, look
from tests.support.images import colours, write
from tests.support.servers import web_server

ARCHIVE = tar(colours(each=8))


def invert_the_middle(path):
    content = np.frombuffer(path.read_bytes(), np.uint8).copy()
    content[len(content) // 3 : len(content) // 2 + 1] ^= 0xFF
    path.write_bytes(content.tobytes())


DAMAGES = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "overwritten": invert_the_middle,
}


def all_that_training_reads(dataset):
    scan = look(dataset)
    data = prepared.build_dataset(scan)
    splits = ("train", "val", "test")
    images, digests = prepared.load_images(data, splits, data.preprocessing, Limits())
    pixels = images.take(np.arange(len(images))).tobytes()
    manifest = prepared.manifest.read_manifest(data.folder / prepared.manifest.MANIFEST_FILE)
    names = [entry.file.name for entry in manifest]
    return data.digest, data.side, labels(scan), names, digests, images.labels.tolist(), pixels


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", ["files.db", "downloads", "archives", "pixels", "datasets"])
def test_damage_to_any_one_file_changes_no_result(home, tmp_path, kind, damage):
    def cached_files():
        paths = [home / "cache" / kind, *(home / "cache" / kind).rglob("*")]
        return sorted((path for path in paths if path.is_file()), key=lambda path: path.suffix)

    with web_server({"/a.tar.gz": ARCHIVE}) as (address, _):
        # Restoring a download changes its stamp, which would hide damage in the caches after it.
        source = address if kind == "downloads" else write(tmp_path, {"a.tar.gz": ARCHIVE})
        expected = all_that_training_reads(f"{source}/a.tar.gz")
        assert cached_files()
        shutil.copytree(home / "cache", home / "saved")
        for path in cached_files():
            if path.stat().st_size:
                DAMAGES[damage](path)
            assert all_that_training_reads(f"{source}/a.tar.gz") == expected, path
            shutil.rmtree(home / "cache")
            shutil.copytree(home / "saved", home / "cache")


def test_damage_to_any_page_of_the_file_database_is_mended(home, tmp_path):
    folder = write(tmp_path / "data", colours(each=40))
    digests = [entry.digest for entry in look(folder).entries]
    database = home / "cache/files.db"
    intact = database.read_bytes()
    for start in (18, 104, 4000, *range(4096, len(intact), 2040)):
        database.write_bytes(intact[:start] + b"\xa5" * 40 + intact[start + 40 :])
        scan = look(folder)
        assert [entry.digest for entry in scan.entries] == digests, start
        assert (scan.side, scan.decoded) == (16, 0)


def test_a_large_file_is_read_only_when_its_time_has_changed(home, monkeypatch):
    set_constants(monkeypatch, always_checked_bytes=0)
    entry = cached_folder("models", "key", lambda draft: (draft / "a").write_text("weights"))
    reads = []
    crc32 = zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda block, crc: reads.append(block) or crc32(block, crc))
    assert is_intact(entry) and not reads
    os.utime(entry / "a", (1, 1))
    assert is_intact(entry) and is_intact(entry) and reads == [b"weights"]
    (entry / "a").write_text("WEIGHTS")
    assert not is_intact(entry)


def test_without_checksum_files_downloads_are_kept_and_pixels_rebuilt(home, tmp_path):
    folder = write(tmp_path / "data", colours(each=4))
    with web_server({"/a": ARCHIVE}) as (address, _):
        remote = Remote(f"{address}/a", f"sha256:{hashlib.sha256(ARCHIVE).hexdigest()}")
        fetch([remote])
    decoded = look(folder).decoded
    for path in list(home.rglob("*.checksums")):
        path.unlink()
    assert fetch([remote]).read_bytes() == ARCHIVE
    assert look(folder).decoded == decoded > 0
    assert look(folder).decoded == 0


def test_pruning_removes_the_checksums_too(home):
    entry = cached_folder("models", "key", lambda draft: (draft / "a").write_text("weights"))
    stop_protecting(entry)
    housekeeping.prune(unused_days=-1)
    assert not list(entry.parent.iterdir())
