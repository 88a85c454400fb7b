"""Rights, kinds of bucket, boto3's own settings, and the messages for S3's errors."""

import json
import os
import shutil
from contextlib import ExitStack

import httpx
import pytest

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.prediction.listing import stream_files
from pixkiln.tasks.storage import s3_client, s3_config, store
from pixkiln.tasks.storage.base import RefusedError
from tests.support.data import by_name, labels, look
from tests.support.images import colours
from tests.support.s3_mock import error, s3_mock
from tests.support.servers import s3_server, upload

IMAGES = colours(each=10, prefix="new/")
TABLE = "path,label\n" + "".join(f"{name[4:]},{name.split('/')[1]}\n" for name in IMAGES)
OBJECTS = dict(sorted((IMAGES | {"new/labels.csv": TABLE.encode()}).items()))


@pytest.fixture(autouse=True)
def profile(home, tmp_path, monkeypatch):
    """The user's AWS configuration file. No other source of settings or credentials is left."""
    for name in [name for name in os.environ if "CHECKSUM" in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    return tmp_path / "config"


@pytest.fixture
def serve(monkeypatch):
    """Starts a mock, points boto3 at it, and returns the list of its requests."""
    with ExitStack() as stack:

        def start(*arguments):
            address, requests = stack.enter_context(s3_mock(*arguments))
            monkeypatch.setenv("AWS_ENDPOINT_URL", address)
            return requests

        yield start


def drop_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def listed(*sources):
    return [file.location for file in stream_files(sources, Limits())]


@pytest.mark.full
def test_a_public_prefix_with_one_forbidden_object_is_read(need, tmp_path, monkeypatch):
    """Eventual-Inc/Daft issue 503. The rights cover `new/*` only, and MinIO enforces them."""
    bucket = "arn:aws:s3:::photos"
    only_new = {"StringLike": {"s3:prefix": ["new/*"]}}
    rules = [
        {"Effect": "Allow", "Action": "s3:ListBucket", "Resource": bucket, "Condition": only_new},
        {"Effect": "Allow", "Action": "s3:GetObject", "Resource": f"{bucket}/new/*"},
        {"Effect": "Deny", "Action": "s3:GetObject", "Resource": f"{bucket}/new/red/3.png"},
    ]
    policy = {"Version": "2012-10-17", "Statement": [rule | {"Principal": "*"} for rule in rules]}
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")  # MinIO may close a connection that boto3 reuses.
    with s3_server(tmp_path, need(shutil.which("minio"), "minio")) as (address, owner):
        upload(owner, OBJECTS | {"private/a.png": b"secret"})
        owner.put_bucket_policy(Bucket="photos", Policy=json.dumps(policy))
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        link = s3_client.presign("s3://photos/private/a.png", put=False, endpoint=None)
        assert httpx.get(link).content == b"secret"

        drop_credentials(monkeypatch)
        assert len(listed("s3://photos/new")) == len(OBJECTS)
        assert len(listed("s3://photos/new/*/1.png")) == 2
        for dataset in ("s3://photos/new", "s3://photos/new/labels.csv"):
            scan = look(dataset)
            assert len(labels(scan)) == 19
            assert by_name(scan)["red/3.png"].status == "skipped"
            assert "access is denied" in by_name(scan)["red/3.png"].reason
        assert store.read("s3://photos/new/missing.json") is None
        with pytest.raises(PixkilnError, match=r"access is denied.*No credentials were found"):
            look("s3://photos/private")
        with pytest.raises(PixkilnError, match=r"new/red/3\.png: access is denied"):
            listed("s3://photos/new/red/3.png")


@pytest.mark.parametrize(("status", "reason"), [(403, "access is denied"), (503, "busy")])
def test_a_row_whose_object_is_refused_is_skipped_with_the_cause(serve, status, reason):
    serve(OBJECTS, lambda request: request.key == "new/red/3.png" and error(status, "Any"))
    scan = look("s3://photos/new/labels.csv")
    assert len(labels(scan)) == 19
    assert reason in by_name(scan)["red/3.png"].reason


def test_a_forbidden_object_without_a_suffix_is_skipped_too(serve):
    serve(IMAGES | {"new/red/x": b"image"}, lambda r: r.key == "new/red/x" and error(403, "403"))
    assert by_name(look("s3://photos/new"))["red/x"].status == "skipped"


def test_a_forbidden_object_is_never_taken_for_a_missing_one(serve):
    """S3 answers 403 for both. Taking an existing output for missing would overwrite it."""
    serve(OBJECTS, lambda request: request.key and error(403, "AccessDenied"))
    assert store.read("s3://photos/new/other.csv") is None
    assert not store.describe_file("s3://photos/new/other.csv", "").stamp
    with pytest.raises(RefusedError):
        store.describe_file("s3://photos/new/labels.csv", "")


def test_an_outage_stops_the_run_before_every_object_is_tried(serve):
    objects = {f"a/{number:04}.png": b"x" for number in range(400)}
    requests = serve(objects, lambda request: request.key and error(503, "SlowDown"))
    with pytest.raises(PixkilnError, match="busy or failing"):
        look("s3://photos")
    assert len([request for request in requests if request.key]) < 200
    serve(objects)
    assert store.read("s3://photos/a/0000.png") == b"x"  # The outage is over.


def test_requester_pays_is_read_once_the_user_agrees(serve, monkeypatch):
    def deny_unless_paid(request):
        is_signed = "x-amz-request-payer" in request.headers["Authorization"]
        return None if is_signed else error(403, "AccessDenied")

    serve(OBJECTS, deny_unless_paid)
    with pytest.raises(PixkilnError, match="AWS_REQUEST_PAYER=requester"):
        look("s3://photos/new")
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    assert len(labels(look("s3://photos/new/labels.csv"))) == 20
    assert len(labels(look("s3://photos/new"))) == 20


def test_a_directory_bucket_uses_its_session_and_gives_each_file_once(serve):
    session = (
        b"<CreateSessionResult><Credentials><SessionToken>token</SessionToken>"
        b"<SecretAccessKey>s</SecretAccessKey><AccessKeyId>k</AccessKeyId>"
        b"<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
    )
    # The first page is in order, so only the bucket's name tells that the rest may not be.
    requests = serve(IMAGES, lambda request: "session" in request.query and (200, session, {}))
    bucket = "s3://photos--use1-az4--x-s3"
    expected = [f"{bucket}/{name}" for name in sorted(IMAGES)]
    assert listed(f"{bucket}/new", f"{bucket}/new/blue") == expected
    assert requests[-1].headers["x-amz-s3session-token"] == "token"


def test_any_store_that_lists_out_of_order_gives_each_file_once(serve):
    serve(dict(reversed(IMAGES.items())))
    assert len(listed("s3://photos/new", "s3://photos/new/blue")) == 20


@pytest.mark.parametrize(("header", "region"), [("ap-south-1", "ap-south-1"), ("", "eu-west-1")])
def test_a_link_is_signed_for_the_buckets_region(serve, monkeypatch, header, region):
    """boto/boto3 issue 3710"""
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    serve({}, lambda _: error(403, "AccessDenied", **{"x-amz-bucket-region": header}))
    link = s3_client.presign("s3://photos/a", put=True, endpoint="http://127.0.0.2:9")
    assert link.startswith("http://127.0.0.2:9/photos/a?")
    assert f"%2F{region}%2Fs3%2F" in link


def test_no_link_is_made_without_credentials(serve, monkeypatch):
    serve({})
    drop_credentials(monkeypatch)
    with pytest.raises(PixkilnError, match="Unable to locate credentials"):
        s3_client.presign("s3://photos/a", put=False, endpoint=None)


@pytest.mark.parametrize("place", ["variable", "profile"])
def test_max_attempts_counts_the_first_request(serve, profile, monkeypatch, place):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    if place == "profile":
        monkeypatch.delenv("AWS_MAX_ATTEMPTS")
        profile.write_text("[default]\nmax_attempts = 2\nretry_mode = legacy\n")
    requests = serve({}, lambda _: error(500, "InternalError"))
    with pytest.raises(PixkilnError, match="InternalError"):
        store.read("s3://photos/a")
    assert len(requests) == 2
    mode = "legacy" if place == "profile" else "standard"
    assert s3_client.client().meta.config.retries["mode"] == mode


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "many")
    with pytest.raises(InputError, match=r"AWS_\* variable.*many"):
        store.read("s3://photos/a")


@pytest.mark.parametrize("place", ["variable", "profile"])
def test_object_lock_gets_the_checksums_that_the_user_asks_for(serve, profile, monkeypatch, place):
    def require_checksum(request):
        if "x-amz-checksum-crc32" not in request.headers:
            return error(400, "InvalidRequest", "A checksum is required with Object Lock")
        return None

    serve({}, require_checksum)
    with pytest.raises(PixkilnError, match=r"Object Lock\. Set AWS_REQUEST_CHECKSUM_CALCULATION"):
        store.write("s3://photos/a", b"rows")
    if place == "profile":
        profile.write_text("[default]\nrequest_checksum_calculation = when_supported\n")
    else:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    requests = serve({}, require_checksum)
    store.write("s3://photos/a", b"rows")
    assert [request.body for request in requests] == [b"rows"]


def test_checksums_are_turned_off_only_for_other_stores_than_amazons(profile, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # No client is made here.
    assert not s3_config.checksum_defaults()
    assert not s3_config.checksum_defaults("https://s3.eu-west-1.amazonaws.com")
    profile.write_text(
        "[default]\nservices = a\n[services a]\ns3 =\n  endpoint_url = http://ceph\n"
    )
    assert set(s3_config.checksum_defaults().values()) == {"when_required"}


def test_an_archived_object_says_that_it_must_be_restored(serve):
    def archived(request):
        is_cold = request.method == "GET" and request.key in ("new/red/3.png", "a.zip")
        return is_cold and error(403, "InvalidObjectState")

    serve(OBJECTS | {"a.zip": b"PK"}, archived)
    assert "Glacier. Restore it" in by_name(look("s3://photos/new"))["red/3.png"].reason
    with pytest.raises(PixkilnError, match=r"a\.zip: it is archived"):
        look("s3://photos/a.zip")
    with pytest.raises(PixkilnError, match=r"b\.zip: no such file"):
        look("s3://photos/b.zip")


def test_a_download_that_keeps_breaking_says_so(serve):
    """boto3 raises RetriesExceededError, whose own text is "Max Retries Exceeded"."""
    serve({}, lambda _: (200, b"half", {"Content-Length": 8}))
    with pytest.raises(PixkilnError, match=r"a\.zip: the connection broke at every attempt"):
        look("s3://photos/a.zip")
