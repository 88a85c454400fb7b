"""What was released keeps working. Nothing under tests/stored is ever changed or removed."""

import json
import tarfile
import tomllib
from pathlib import Path

import pandas
import pytest

from pixkiln.model_zoo import Classifier
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets import manifest
from pixkiln.tasks._launch import jobs
from pixkiln.tasks._models.references import resolve_model
from pixkiln.tasks._tracking import connection
from tests.support import interface
from tests.support.data import look
from tests.support.jobs import train_here
from tests.support.predictions import counts, predict
from tests.support.servers import s3_server, upload

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/formats.tar.xz"))
pytestmark = pytest.mark.usefixtures("home")


def test_no_promise_is_broken_and_none_is_made_by_accident():
    now, pinned = set(interface.promises()), interface.pinned()
    assert not pinned - now, "These were released, and must come back."
    assert not now - pinned, "If these are meant for ever: python -m tests.support.interface"
    assert RELEASES


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def sample(release, tmp_path):
    with tarfile.open(release / "formats.tar.xz") as archive:
        archive.extractall(tmp_path / "sample", filter="data")
    return tmp_path / "sample"


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_same_answers(sample, answer):
    images = [content for name, content in contents(sample / "images").items() if "cut" not in name]
    expected = json.loads((sample / "expected.json").read_text())["answers"]
    assert answer(images) == [[label, pytest.approx(share, abs=1e-4)] for label, share in expected]


def by_folder(folder):
    return lambda images: [[p.label, p.confidence] for p in Classifier.load(folder).predict(images)]


def test_a_model_folder(sample):
    assert_same_answers(sample, by_folder(sample / "model"))


def test_a_registered_model(sample):
    from mlflow.pyfunc import load_model

    client = connection.client()
    run = client.create_run(client.create_experiment("a", (sample / "store").as_uri())).info
    client.log_artifacts(run.run_id, str(sample / "registered"))
    client.create_registered_model("sample")
    tags = json.loads((sample / "expected.json").read_text())["tags"]
    client.create_model_version("sample", f"{run.artifact_uri}/model", run.run_id, tags)
    assert_same_answers(sample, by_folder(resolve_model("sample/1").folder))
    served = load_model(str(sample / "registered/model"))
    assert_same_answers(
        sample, lambda images: served.predict(pandas.DataFrame({"image": images})).values.tolist()
    )


def test_a_job_resumes_from_its_checkpoint(sample, home):
    (home / "jobs").symlink_to(sample)
    job = jobs.read_job("job")
    assert job.record.state == "stopped"
    assert train_here(job.folder)["resumed_from_step"] > 0
    again, then = (Classifier.load(f / "model") for f in (job.folder, sample))
    image = sample / "images/red/0.png"
    assert again.predict(image)[0].confidence == pytest.approx(
        then.predict(image)[0].confidence, abs=0.01
    )


def test_a_prediction_output_is_reused_and_a_split_record_still_holds(
    sample, tmp_path, monkeypatch
):
    with s3_server(tmp_path) as (address, bucket):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        upload(bucket, contents(sample / "images"), "new/")
        upload(bucket, contents(sample / "predictions"))
        done = predict(
            resolve_model(str(sample / "model")), "s3://photos/new", "s3://photos/rows.csv"
        )
        rows = bucket.get_object(Bucket="photos", Key="rows.csv")["Body"].read()
        assert counts(done) == (0, 6, 0, 1) and rows == contents(sample / "predictions")["rows.csv"]
        stored, now = (
            manifest.read_manifest(sample / manifest.MANIFEST_FILE),
            look("s3://photos/new"),
        )
        assert [(e.digest, e.label, e.split) for e in stored] == [
            (e.digest, e.label, e.split) for e in now.entries
        ]


def test_pixkiln_toml(release, monkeypatch):
    monkeypatch.setenv("PIXKILN_CONFIG", str(path := release / "pixkiln.toml"))
    settings, written = load_settings(), tomllib.loads(path.read_text())
    assert settings.model_dump(mode="json", exclude_unset=True) == written
    for name, table in written["targets"].items():
        assert settings.target(name).model_fields_set == table.keys()
    assert settings.recipe("long").epochs == 200
