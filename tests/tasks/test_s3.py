import hashlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.data import prepared
from pixkiln.tasks.storage import s3_client, store
from pixkiln.tasks.storage.base import UnreadableFileError
from tests.support.cifar import tar
from tests.support.data import labels, look
from tests.support.images import colours, picture, write
from tests.support.servers import s3_server, upload, web_server
from tests.support.site import Site, free_port


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as (address, client):
        yield address, client


@pytest.fixture
def bucket(server, home, monkeypatch):
    address, client = server
    monkeypatch.setenv("AWS_ENDPOINT_URL", address)
    return client


@pytest.mark.full
def test_a_listing_has_every_page_and_no_folder_marker_or_sibling_prefix(bucket):
    """line/jnotebook_reader issue 12, and langchain-ai/langchain issue 6535.

    The upper-case suffix is from open-edge-platform/anomalib issue 3058.
    """
    names = [f"cats/{n}.JPG" for n in range(1001)]
    with ThreadPoolExecutor(2) as pool:
        others = ["cats/", "cats/empty/", "cats2/1.jpg"]
        list(pool.map(lambda name: upload(bucket, {name: b""}), names + others))
    assert [f"cats/{file.name}" for file in store.list_files("s3://photos/cats")] == sorted(names)


@pytest.mark.full
def test_only_new_and_changed_objects_are_read_and_deletions_count(bucket, tmp_path):
    images = colours(each=6) | {"red/a b+c%20é.JPG": picture(50)}
    upload(bucket, images, "week/")
    calls = []
    s3_client.client().meta.events.register(
        "before-call.s3.*", lambda model, **_: calls.append(model.name)
    )
    first = prepared.build_dataset(look("s3://photos/week"))
    assert first.digest == prepared.build_dataset(look(write(tmp_path / "data", images))).digest

    upload(bucket, {"red/0.png": picture(60), "red/new.png": picture(61)}, "week/")
    bucket.delete_object(Bucket="photos", Key="week/blue/0.png")
    assert set(calls) == {"ListObjectsV2", "GetObject"}
    scan = look("s3://photos/week/")
    assert scan.decoded == 2
    assert "blue/0.png" not in labels(scan)
    assert len(scan.entries) == 13
    calls.clear()
    look("s3://photos/week")
    assert calls == ["ListObjectsV2"]


@pytest.mark.full
def test_an_object_that_changes_after_the_listing_is_not_swapped_in(bucket):
    upload(bucket, {"moving/1.png": b"one", "moving/2.png": b"two"})
    listed = store.list_files("s3://photos/moving")
    upload(bucket, {"moving/1.png": b"other"})
    bucket.delete_object(Bucket="photos", Key="moving/2.png")
    assert len(listed) == 2
    for file in listed:
        with pytest.raises(UnreadableFileError, match="gone or changed"):
            store.read_file(file)


@pytest.mark.full
def test_an_archive_a_table_and_a_mirror_in_a_bucket(bucket, home):
    archive = tar(colours(each=3))
    name = "cifar-10-binary.tar.gz"
    table = b"path,label\nimg/1.png,cat\nimg/2.png,cat\n"
    upload(bucket, {name: archive, "labels.csv": table, "img/1.png": picture(1)}, "x/")
    assert len(labels(look(f"s3://photos/x/{name}"))) == 6
    checked_table = f"s3://photos/x/labels.csv#sha256={hashlib.sha256(table).hexdigest()}"
    assert labels(look(checked_table)) == {"img/1.png": "cat"}
    with pytest.raises(ValueError, match="wrong checksum"):
        look(f"s3://photos/x/labels.csv#sha256={'0' * 64}")
    (home / "pixkiln.toml").write_text(
        '[datasets.cifar10]\nmirrors = ["s3://photos/none", "s3://photos/x"]\n'
        f'checksums."{name}" = "sha256:{hashlib.sha256(archive).hexdigest()}"'
    )
    assert len(labels(look("cifar10"))) == 6


@pytest.mark.full
def test_errors_name_their_cause(bucket, monkeypatch):
    with pytest.raises(ValueError, match='there is no bucket "fotos"'):
        look("s3://fotos/x")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(PixkilnError, match="Could not connect"):
        look("s3://photos/x")


@pytest.mark.full
def test_mlflows_uploads_carry_none_of_the_newer_checksum_headers(tmp_path):
    """boto/boto3 issue 4398."""
    received = []

    class OlderStore(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(501 if "checksum" in str(self.headers).lower() else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    script = (
        "from pixkiln.tasks.registry.connection import client; "
        "run = client().create_run(client().create_experiment('e', 's3://photos/mlflow')); "
        "client().log_text(run.info.run_id, 'hello', 'a.txt')"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), OlderStore) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = Site(tmp_path, AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}")
        site.call("python", "-c", script)
        server.shutdown()
    assert received == [b"hello"]


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.full)])
def folder(request, tmp_path):
    """An empty folder in each store."""
    if request.param == "local":
        return str(tmp_path / "store")
    request.getfixturevalue("bucket")
    return f"s3://photos/{tmp_path.name}"


def test_every_store_writes_lists_reads_copies_and_removes_alike(folder, tmp_path):
    store.write(f"{folder}/a", b"first")
    store.copy(f"{folder}/a", f"{folder}/sub/b")
    store.copy(f"{folder}/sub/b", str(tmp_path / "local"))
    store.copy(str(tmp_path / "local"), f"{folder}/sub.txt")
    files = list(store.walk_files(folder))
    assert [file.name for file in files] == ["a", "sub.txt", "sub/b"]
    assert [store.read_file(file) for file in files] == [b"first"] * 3
    assert store.read_file(files[0], 2) == b"fi"
    with store.open_file(files[0]) as stream:
        stream.seek(-2, io.SEEK_END)
        assert stream.read() == b"st"

    with pytest.raises(RuntimeError), store.writing(f"{folder}/a") as draft:
        draft.write_bytes(b"second")
        raise RuntimeError
    assert store.read(f"{folder}/a") == b"first"

    store.remove(folder, ["a", "missing"])
    assert store.read(f"{folder}/a") is None
    assert store.describe_file(f"{folder}/a", "a").stamp == ""
    assert store.names_in(f"{folder}/sub") == ["b"]


def test_a_response_that_is_cut_off_is_requested_up_to_four_times(monkeypatch):
    with web_server({"/photos/a": b"content"}, ["cut"] * 7) as (address, requests):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(PixkilnError, match="Cannot read s3://photos/a"):
            store.read("s3://photos/a")
        assert len(requests) == 4
        assert store.read("s3://photos/a") == b"content"
