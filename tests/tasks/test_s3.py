import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._datasets import prepared
from pixkiln.tasks._storage import s3, store
from pixkiln.tasks._storage.base import UnreadableFileError
from tests.support.cifar import tar
from tests.support.data import labels, look
from tests.support.images import colours, picture, write
from tests.support.servers import s3_server, upload
from tests.support.site import Site, free_port


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as found:
        yield found


@pytest.fixture
def bucket(server, home, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server[0])
    return server[1]


def test_d12_d8_every_page_and_nothing_else(bucket):
    names = [f"cats/{n}.JPG" for n in range(1001)]
    with ThreadPoolExecutor(2) as pool:
        others = ["cats/", "cats/empty/", "cats2/1.jpg"]
        list(pool.map(lambda name: upload(bucket, {name: b""}), names + others))
    assert [f"cats/{file.name}" for file in store.list_files("s3://photos/cats")] == sorted(names)


def test_only_new_and_changed_objects_are_read_and_deletions_count(bucket, tmp_path):
    images = colours(each=6) | {"red/a b+c%20é.JPG": picture(50)}
    upload(bucket, images, "week/")
    calls = []
    s3._client().meta.events.register(
        "before-call.s3.*", lambda model, **_: calls.append(model.name)
    )
    first = prepared.build_dataset(look("s3://photos/week"))
    assert first.digest == prepared.build_dataset(look(write(tmp_path / "data", images))).digest

    upload(bucket, {"red/0.png": picture(60), "red/new.png": picture(61)}, "week/")
    bucket.delete_object(Bucket="photos", Key="week/blue/0.png")
    assert set(calls) == {"ListObjectsV2", "GetObject"}
    found = look("s3://photos/week/")
    assert found.decoded == 2 and "blue/0.png" not in labels(found) and len(found.entries) == 13
    calls.clear()
    look("s3://photos/week")
    assert calls == ["ListObjectsV2"]


def test_an_object_that_changes_after_the_listing_is_not_swapped_in(bucket):
    upload(bucket, {"moving/1.png": b"one", "moving/2.png": b"two"})
    listed = store.list_files("s3://photos/moving")
    upload(bucket, {"moving/1.png": b"other"})
    bucket.delete_object(Bucket="photos", Key="moving/2.png")
    assert len(listed) == 2
    for file in listed:
        with pytest.raises(UnreadableFileError, match="gone or changed"):
            store.read_file(file)


def test_an_archive_a_table_and_a_mirror_in_a_bucket(bucket, home):
    archive, name = tar(colours(each=3)), "cifar-10-binary.tar.gz"
    table = b"path,label\nimg/1.png,cat\nimg/2.png,cat\n"
    upload(bucket, {name: archive, "labels.csv": table, "img/1.png": picture(1)}, "x/")
    assert len(labels(look(f"s3://photos/x/{name}"))) == 6
    assert labels(look("s3://photos/x/labels.csv")) == {"img/1.png": "cat"}
    (home / "pixkiln.toml").write_text(
        '[datasets.cifar10]\nmirrors = ["s3://photos/none", "s3://photos/x"]\n'
        f'checksums."{name}" = "sha256:{hashlib.sha256(archive).hexdigest()}"'
    )
    assert len(labels(look("cifar10"))) == 6


def test_errors_name_their_cause(bucket, monkeypatch):
    with pytest.raises(ValueError, match='there is no bucket "fotos"'):
        look("s3://fotos/x")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(PixkilnError, match="Could not connect"):
        look("s3://photos/x")


def test_d13_mlflows_uploads_carry_none_of_the_newer_checksum_headers(tmp_path):
    received = []

    class OlderStore(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(501 if "checksum" in str(self.headers).lower() else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    upload = (
        "from pixkiln.tasks._tracking.connection import client; "
        "run = client().create_run(client().create_experiment('e', 's3://photos/mlflow')); "
        "client().log_text(run.info.run_id, 'hello', 'a.txt')"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), OlderStore) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = Site(tmp_path, AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}")
        site.call("python", "-c", upload)
        server.shutdown()
    assert received == [b"hello"]
