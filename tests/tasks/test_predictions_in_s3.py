"""Batch prediction against MinIO. A proxy in front of it injects errors.

`counts` gives the files scored, reused, ignored and failed.
"""

import csv
import hashlib
import http.client
import io
import shutil
import tarfile
import zipfile
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.prediction.parts import read_predictions
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.storage import store
from tests.support.cifar import tar
from tests.support.constants import set_constants
from tests.support.data import look
from tests.support.images import colours, picture, write
from tests.support.label_formats import lines
from tests.support.models import make_model
from tests.support.predictions import counts, predict, predict_and_report, rows_in
from tests.support.servers import QuietHandler, s3_server, serving, upload

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """A function that starts MinIO, given its path, only once."""
    with ExitStack() as stack:

        @cache
        def start(minio):
            return stack.enter_context(s3_server(tmp_path_factory.mktemp("s3"), minio))

        yield start


@pytest.fixture
def server(need, shared_server, home, monkeypatch):
    """An S3 server whose bucket "photos" is empty."""
    address, client = shared_server(need(shutil.which("minio"), "minio"))
    for page in client.get_paginator("list_objects_v2").paginate(Bucket="photos"):
        for item in page.get("Contents", []):
            client.delete_object(Bucket="photos", Key=item["Key"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", address)
    return SimpleNamespace(address=address, client=client)


@pytest.fixture
def model(tmp_path):
    return resolve_model(str(make_model(tmp_path / "model")))


def failing_proxy(address, choose_error):
    """A context with the address of a proxy for the server at `address`.

    For each request for an image, `choose_error(path, attempt)` returns an S3 error code, "cut"
    for a truncated reply, or None.
    """
    attempts = Counter()

    class Handler(QuietHandler):
        def do_GET(self):
            attempts[self.path] += 1
            error = None
            if self.path.endswith(".png"):
                error = choose_error(self.path, attempts[self.path])

            upstream = http.client.HTTPConnection(address.removeprefix("http://"))
            upstream.request(self.command, self.path, headers=dict(self.headers))
            reply = upstream.getresponse()
            status = reply.status
            body = reply.read()
            upstream.close()

            if error and error != "cut":
                status = 503 if error == "SlowDown" else 403
                body = f"<Error><Code>{error}</Code><Message>no</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:20] if error == "cut" else body)

        do_HEAD = do_GET

    return serving(Handler)


def test_archives_that_are_read_in_ranges_give_the_right_rows(server, model, tmp_path, monkeypatch):
    files = colours(each=20)
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    upload(server.client, {"a.tar.gz": tar(files), "b.zip": zipped.getvalue()})
    set_constants(monkeypatch, s3_range_bytes=4096)

    predict(model, ["s3://photos/a.tar.gz", "s3://photos/b.zip"], tmp_path / "rows.csv")
    rows = rows_in(tmp_path / "rows.csv")
    predictions = Classifier.load(model.folder).predict(files.values())
    for row, prediction in zip(rows, predictions + predictions, strict=True):
        assert row["label"] == prediction.label
        assert float(row["confidence"]) == pytest.approx(prediction.confidence, abs=1e-5)


def test_the_images_to_label_are_copied_only_within_their_store(server, model, tmp_path):
    upload(server.client, colours(each=2), "in/")
    local = write(tmp_path / "in", colours(each=2))

    def copies(images, output):
        content = store.read(predict(model, images, output).to_label)
        return {bool(row["copy"]) for row in csv.DictReader(io.StringIO(content.decode()))}

    assert copies(local, "s3://photos/a.csv") == {False}
    assert not [f for f in store.list_files("s3://photos/a.csv.pixkiln") if f.name.endswith(".png")]
    assert copies("s3://photos/in", tmp_path / "b.csv") == {False}
    assert copies("s3://photos/in", "s3://photos/c.csv") == {True}


def test_a_table_without_hashes_skips_an_object_that_was_replaced(server, model, tmp_path):
    upload(server.client, {f"{number}.png": picture(number) for number in range(3)}, "in/")
    table = Path(predict(model, "s3://photos/in", tmp_path / "rows.csv").to_label)
    upload(server.client, {"in/0.png": picture(9)})
    rows = ([row["path"], "red", row["guess"], row["confidence"]] for row in rows_in(table))
    write(table.parent, {"filled.csv": lines(["path", "label", "guess", "confidence"], *rows)})
    entries = look(table.parent / "filled.csv").entries
    changed = [entry.file.name for entry in entries if entry.reason.startswith("changed after")]
    assert changed == ["s3://photos/in/0.png"]


def test_throttling_is_retried_and_a_bad_key_stops_the_run(server, model, tmp_path, monkeypatch):
    upload(server.client, colours(each=8), "in/")

    def predict_through_proxy(output_name, choose_error):
        with failing_proxy(server.address, choose_error) as address:
            monkeypatch.setenv("AWS_ENDPOINT_URL", address)
            return counts(predict(model, "s3://photos/in", tmp_path / output_name))

    def throttle_and_then_cut(path, attempt):
        return {1: "SlowDown", 2: "cut"}.get(attempt)

    def deny_one_image(path, attempt):
        return "AccessDenied" if "red/1." in path else None

    assert predict_through_proxy("a.csv", throttle_and_then_cut) == (16, 0, 0, 0)
    assert predict_through_proxy("b.csv", deny_one_image) == (15, 0, 0, 1)
    assert predict_through_proxy("b.csv", lambda *_: None) == (1, 15, 0, 0)
    for code in ("AccessDenied", "ExpiredToken"):
        with pytest.raises(PixkilnError, match=f"{code}.*AWS_"):
            predict_through_proxy("c.csv", lambda *_, code=code: code)
    assert not (tmp_path / "c.csv").exists()


def test_an_emptied_prefix_stops_a_run_on_an_output_of_the_first_release(server, model):
    with tarfile.open(Path(__file__).parents[1] / "stored/0.1/formats.tar.xz") as samples:
        for member in samples:
            if member.isfile() and member.name.startswith("./predictions/"):
                key = member.name.removeprefix("./predictions/")
                upload(server.client, {key: samples.extractfile(member).read()})
    upload(server.client, {"new/.keep": b"", "other/a.png": picture(0)})
    output = "s3://photos/rows.csv"
    released = store.read(output)

    with pytest.raises(InputError, match=r"no image in s3://photos/new, but .* has rows from it"):
        predict(model, ["s3://photos/new", "s3://photos/other"], output)
    assert store.read(output) == released

    report = predict_and_report(model, "s3://photos/other", output)
    assert report.result.dropped == 7
    dropped = csv.reader(store.read(report.result.dropped_files[0]).decode().splitlines())
    assert [row[:-4] for row in dropped] == list(csv.reader(released.decode().splitlines()))


def test_a_refilled_prefix_loses_no_row_and_a_moved_object_keeps_its_own(server, model):
    def rows_at(location):
        return list(csv.DictReader(store.read(location).decode().splitlines()))

    output = "s3://photos/rows.csv"
    upload(server.client, {"in/1.png": picture(1), "in/2.png": picture(2)})
    predict(model, "s3://photos/in", output)
    before = rows_at(output)
    upload(server.client, {"in/1.png": picture(3), "in/2.png": picture(1)})
    result = predict(model, "s3://photos/in", output)

    assert (counts(result), result.dropped) == ((1, 1, 0, 0), 2)
    assert rows_at(*result.dropped_files) == before
    new, moved = rows_at(output)
    assert new["sha256"] == hashlib.sha256(picture(3)).hexdigest()
    assert moved == before[0] | {"path": "s3://photos/in/2.png"}


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "rows/"])
def test_an_emptied_and_refilled_prefix_is_appended_to(server, model, name):
    output = f"s3://photos/{name}"
    for night in (1, 2):
        assert predict(model, "s3://photos/in", output, append=True).listed == 0
        upload(server.client, {"in/1.png": picture(night)})
        assert counts(predict(model, "s3://photos/in", output, append=True)) == (1, 0, 0, 0)
        server.client.delete_object(Bucket="photos", Key="in/1.png")
    digests = [hashlib.sha256(picture(night)).hexdigest() for night in (1, 2)]
    assert [row.sha256 for row in read_predictions(output)] == digests


def test_a_large_object_is_extended_in_the_store_and_a_new_one_is_made_once(
    server, tmp_path, monkeypatch
):
    location = "s3://photos/rows.csv"
    write(tmp_path, {"1": b"1" * 6 * 2**20, "2": b"2"})
    assert [store.upload_new(tmp_path / name, location) for name in "12"] == [True, False]
    tail = io.BytesIO(b"header,row")
    tail.seek(len("header,"))
    monkeypatch.setattr(store.store_for(location), "read_file", None)  # It is not downloaded.
    store.extend(location, tail)
    assert store.read(location) == b"1" * 6 * 2**20 + b"row"


def test_every_key_is_scored_and_one_that_vanishes_is_retried(server, model, tmp_path):
    """tests/flows/test_batch_prediction.py has a listing of several pages."""
    files = colours(each=10)
    total = len(files)
    upload(server.client, files, "in/")
    upload(server.client, {"in/notes": b"only some words", "in2/a.png": picture(0)})
    source = "s3://photos/in"
    output = "s3://photos/in/rows.parquet"

    def delete_one():
        server.client.delete_object(Bucket="photos", Key="in/red/1.png")

    assert counts(predict(model, source, output, after_listing=delete_one)) == (total - 1, 0, 1, 1)
    local_copy = tmp_path / "rows.parquet"
    local_copy.write_bytes(store.read(output))
    errors = {row["path"]: row["error"] for row in rows_in(local_copy) if row["error"]}
    assert errors == {f"{source}/red/1.png": "gone or changed since it was listed (NoSuchKey)"}

    # It comes back with the same bytes, and so with the same stamp.
    upload(server.client, {"in/red/1.png": files["red/1.png"]})
    assert counts(predict(model, source, output)) == (1, total - 1, 1, 0)
    assert counts(predict(model, source, output)) == (0, total, 1, 0)

    assert counts(predict(model, f"{source}/*/1.png", "s3://photos/out/")) == (2, 0, 0, 0)
    assert store.names_in("s3://photos/out") == ["_SUCCESS", "part-00000.parquet"]
