"""Against a real store. A proxy in front of it plays the faults that it will not."""

import http.client
import io
import shutil
import threading
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._models.references import resolve_model
from pixkiln.tasks._storage import s3, store
from tests.support.cifar import tar
from tests.support.images import colours, picture
from tests.support.models import make_model
from tests.support.predictions import counts, predict, rows_in
from tests.support.servers import s3_server, upload


@pytest.fixture(params=["moto", pytest.param("minio", marks=pytest.mark.full)])
def bucket(request, need, tmp_path, home, monkeypatch):
    minio = request.param == "minio" and need(shutil.which("minio"), "minio")
    with s3_server(tmp_path, minio) as (address, client):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        yield address, client, request.param


@pytest.fixture
def model(tmp_path):
    return resolve_model(str(make_model(tmp_path / "model")))


@contextmanager
def spoiling(address, fault_of):
    """`fault_of(path, time)` gives an error code, "cut" or None for each GET of an object."""
    asked = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked[self.path] += 1
            fault = self.path.endswith(".png") and fault_of(self.path, asked[self.path])
            upstream = http.client.HTTPConnection(address.removeprefix("http://"))
            upstream.request(self.command, self.path, headers=dict(self.headers))
            reply = upstream.getresponse()
            status, body = reply.status, reply.read()
            upstream.close()
            if fault and fault != "cut":
                status = 503 if fault == "SlowDown" else 403
                body = f"<Error><Code>{fault}</Code><Message>no</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: 20 if fault == "cut" else None])

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_over_a_thousand_keys_and_one_that_vanishes(bucket, model, tmp_path):
    _, bucket, kind = store
    each = 550 if kind == "minio" else 40
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda item: upload(bucket, dict([item]), "in/"), colours(each=each).items()))
    upload(bucket, {"in/notes": b"only some words", "in2/a.png": picture(0)})
    source, output = "s3://photos/in", "s3://photos/in/rows.parquet"

    def vanish():
        bucket.delete_object(Bucket="photos", Key="in/red/1.png")

    assert counts(predict(model, source, output, vanish)) == (2 * each - 1, 0, 1, 1)
    (tmp_path / "rows.parquet").write_bytes(store.read(output))
    errors = {r["path"]: r["error"] for r in rows_in(tmp_path / "rows.parquet") if r["error"]}
    assert errors == {f"{source}/red/1.png": "gone or changed since it was listed (NoSuchKey)"}
    upload(bucket, colours(["red"], each=1, first=1), "in/")  # The same bytes, so the same stamp.
    assert counts(predict(model, source, output)) == (1, 2 * each - 1, 1, 0)
    assert counts(predict(model, source, output)) == (0, 2 * each, 1, 0)
    assert counts(predict(model, f"{source}/*/1.png", "s3://photos/out/")) == (2, 0, 0, 0)
    assert store.names_in("s3://photos/out") == ["_SUCCESS", "part-00000.parquet"]


def test_archives_are_read_in_ranges(bucket, model, tmp_path, monkeypatch):
    files, zipped = colours(each=20), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    upload(bucket[1], {"a.tar.gz": tar(files), "b.zip": zipped.getvalue()})
    monkeypatch.setattr(s3, "_WINDOW_BYTES", 4096)
    predict(model, ["s3://photos/a.tar.gz", "s3://photos/b.zip"], tmp_path / "rows.csv")
    labels = [row["label"] for row in rows_in(tmp_path / "rows.csv")]
    assert len(labels) == 80 and all(labels) and labels[:40] == labels[40:]


def test_throttling_is_retried_and_a_bad_key_stops_the_run(bucket, model, tmp_path, monkeypatch):
    upload(bucket[1], colours(each=8), "in/")

    def run(name, fault_of):
        with spoiling(bucket[0], fault_of) as address:
            monkeypatch.setenv("AWS_ENDPOINT_URL", address)
            return counts(predict(model, "s3://photos/in", tmp_path / name))

    assert run("a.csv", lambda _, time: {1: "SlowDown", 2: "cut"}.get(time)) == (16, 0, 0, 0)
    assert run("b.csv", lambda path, _: "red/1." in path and "AccessDenied") == (15, 0, 0, 1)
    assert run("b.csv", lambda *_: None) == (1, 15, 0, 0)
    for code in ("AccessDenied", "ExpiredToken"):
        with pytest.raises(PixkilnError, match=f"{code}.*AWS_"):
            run("c.csv", lambda *_, code=code: code)
    assert not (tmp_path / "c.csv").exists()
