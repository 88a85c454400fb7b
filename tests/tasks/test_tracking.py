"""The local registry, without a server."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import (
    PERMISSION_DENIED,
    RESOURCE_DOES_NOT_EXIST,
    TEMPORARILY_UNAVAILABLE,
)
from mlflow.server.security_utils import INVALID_HOST_MSG, is_allowed_host_header
from requests import HTTPError, Response

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.registry import address, connection, lookup
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from pixkiln.tasks.registry.version import WEIGHTS_TAG
from pixkiln.tasks.runtime.home import cache
from tests.support.models import make_model
from tests.support.s3_mock import s3_mock
from tests.support.servers import QuietHandler, serving, web_server
from tests.support.site import DEAD_ADDRESS

RESOLVE = """
import sys
from pixkiln.tasks.registry.references import resolve_model
print(resolve_model("tiles").version, resolve_model("tiles/1").version)
print(any(name in sys.modules for name in ("mlflow", "botocore")))
"""


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    """A local store with two versions of "tiles"."""
    home = tmp_path_factory.mktemp("registry")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXKILN_HOME", str(home))
        client = connection.client()
        experiment = client.create_experiment("tiles", (home / "artifacts").as_uri())
        client.create_registered_model("tiles")
        model = make_model(home / "model")
        for digest in ("first", "second"):
            run = client.create_run(experiment).info
            client.log_artifacts(run.run_id, str(model), "model/artifacts/model")
            source = f"{run.artifact_uri}/model"
            client.create_model_version("tiles", source, run.run_id, {WEIGHTS_TAG: digest})
        yield client


def test_an_unchanged_registry_is_read_without_importing_mlflow(mlflow):
    mlflow.set_registered_model_alias("tiles", "champion", "1")
    resolve_model("tiles")
    done = subprocess.run([sys.executable, "-c", RESOLVE], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "1", "False"], done.stderr


def test_an_alias_that_was_moved_outside_pixkiln_is_noticed_at_once(mlflow):
    mlflow.set_registered_model_alias("tiles", "champion", "1")
    resolve_model("tiles")
    for number in "2121":
        mlflow.set_registered_model_alias("tiles", "champion", number)
        assert lookup.find_cached("tiles", "champion") is None
        assert resolve_model("tiles").version == number
        assert lookup.find_cached("tiles", "champion")[0].number == int(number)


def test_a_version_is_promoted_only_over_the_champion_that_it_was_compared_with(mlflow):
    registry = Registry()
    mlflow.set_registered_model_alias("tiles", "champion", "1")
    first, second = (registry.require("tiles", number) for number in (1, 2))

    assert not registry.promote(second, None, tags={"verdict": "stale"})
    assert registry.find("tiles", "champion") == first
    assert registry.find("tiles", 2) == second

    assert registry.promote(second, first, to="challenger")
    assert registry.find("tiles", "champion") == first
    assert registry.find("tiles", "challenger") == second

    assert registry.promote(second, first, tags={"verdict": "won"})
    newest, oldest = registry.list_versions("tiles")
    assert (newest.aliases, oldest.aliases) == (["champion"], ["previous"])
    assert newest.tags["verdict"] == "won"


@pytest.mark.parametrize("name", ["model.json", "weights.pt", "seen.bin"])
def test_a_damaged_copy_of_a_model_is_fetched_again(mlflow, name):
    path = resolve_model("tiles/2").folder / name
    intact = path.read_bytes()
    path.write_bytes(intact[:-16] + b"sixteen bad byte")
    assert (resolve_model("tiles/2").folder / name).read_bytes() == intact


@pytest.mark.parametrize("damage", ["", "[]", '{"stamp": 1'])
def test_a_damaged_snapshot_is_rebuilt(mlflow, damage):
    resolve_model("tiles/2")
    (cache() / "registry.json").write_text(damage)
    assert resolve_model("tiles/2").version == "2"
    assert lookup.find_cached("tiles", 2)[0].number == 2


def test_versions_are_read_from_the_registry_that_mlflow_registry_uri_names(
    mlflow, tmp_path, monkeypatch
):
    """This worker has a home and a tracking store of its own, which do not know the runs."""
    mlflow.set_registered_model_alias("tiles", "champion", "1")
    shared_uri = address.local_uri()
    monkeypatch.setenv("PIXKILN_HOME", str(tmp_path))
    address.local_store().mkdir()
    shutil.copy(shared_uri.removeprefix("sqlite:///"), address.local_database())
    with closing(sqlite3.connect(address.local_database())) as database, database:
        database.execute("UPDATE registered_model_aliases SET version = 2")
        database.execute("DELETE FROM runs")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", shared_uri)

    assert resolve_model("tiles").version == "1"
    Registry().make_champion(Registry().require("tiles", 2))
    assert str(mlflow.get_model_version_by_alias("tiles", "champion").version) == "2"


def test_the_local_snapshot_does_not_answer_for_another_registry(mlflow, monkeypatch):
    resolve_model("tiles/1")
    with web_server({}) as (server, requests):
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", server)
        assert lookup.find_cached("tiles", 1) is None
    assert "model-versions/get" in requests[0][0]


def test_the_local_registry_keeps_its_snapshot_when_runs_go_elsewhere(mlflow, monkeypatch):
    resolve_model("tiles/1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", DEAD_ADDRESS)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", address.local_uri())
    (cache() / "registry.json").unlink()
    Registry().refresh_snapshot()
    assert lookup.find_cached("tiles", 1)[0].number == 1
    with pytest.raises(connection.RegistryDownError, match="or MLFLOW_REGISTRY_URI"):
        connection.with_retries(lambda client: client.search_experiments(), 0)


def failing(*errors):
    remaining = list(errors)

    def call(_):
        if remaining:
            raise remaining.pop(0)
        return "answer"

    return call


def test_an_outage_is_waited_out_with_one_warning(mlflow, run_log):
    outage = MlflowException("down", TEMPORARILY_UNAVAILABLE)
    assert connection.with_retries(failing(outage, outage), 60) == "answer"
    assert run_log == ["MLflow does not answer (down). Waiting up to 60 s."]
    with pytest.raises(connection.RegistryDownError, match=r"cannot be reached \(down\)"):
        connection.with_retries(failing(outage), 0)


@pytest.mark.parametrize("error", [MlflowException("no", PERMISSION_DENIED), OSError("no")])
def test_a_refusal_or_a_local_error_is_not_retried(mlflow, error):
    with pytest.raises(PixkilnError, match="failed: no"):
        connection.with_retries(failing(error), 60)


@pytest.mark.parametrize("status", [408, 429, 504])
def test_a_timeout_or_a_rate_limit_is_retried(mlflow, monkeypatch, status):
    answers = {"/api/2.0/mlflow/registered-models/search": b"{}"}
    with web_server(answers, [status]) as (server, requests):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
        connection.check_reachable()
    assert len(requests) == 2


def test_the_manuals_server_accepts_its_host_name_and_a_refusal_names_the_flag(mlflow, monkeypatch):
    """mlflow/mlflow issue 18574"""
    manual = (Path(__file__).parents[2] / "docs/team.md").read_text()
    allowed = re.search(r"--allowed-hosts ([^\s`]+)", manual)[1].split(",")
    host = re.search(r"MLFLOW_TRACKING_URI=http://(\S+)", manual)[1]
    assert is_allowed_host_header(allowed, host)
    with s3_mock({}, lambda _: (403, INVALID_HOST_MSG.encode(), {})) as (server, _):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
        with pytest.raises(PixkilnError, match="server's --allowed-hosts"):
            connection.check_reachable()


def test_another_releases_database_is_no_outage(mlflow, tmp_path, monkeypatch, run_log):
    database = tmp_path / "other.db"
    with closing(sqlite3.connect(database)) as copy:
        with closing(sqlite3.connect(address.local_store() / "mlflow.db")) as original:
            original.backup(copy)
        copy.execute("UPDATE alembic_version SET version_num = 'another'")
        copy.commit()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    with pytest.raises(PixkilnError, match=f"mlflow db upgrade sqlite:///{database}$"):
        connection.with_retries(failing(), 60)
    assert not run_log


def test_an_upload_may_take_longer_than_other_requests(mlflow, tmp_path, monkeypatch):
    uploads = []

    class SlowBucket(QuietHandler):
        def do_GET(self):
            info = {"run_id": "slow", "artifact_uri": "mlflow-artifacts:/0/slow/artifacts"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"run": {"info": info}}).encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            time.sleep(1.2)
            self.do_GET()

    (tmp_path / "report.html").write_text("large")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with serving(SlowBucket) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
        Runs().log_file("slow", str(tmp_path / "report.html"))
    assert uploads == [b"large"]
    assert os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "1"


def test_a_forbidden_upload_is_no_outage(mlflow):
    def http_error(status):
        response = Response()
        response.status_code = status
        return HTTPError(str(status), response=response)

    assert connection.with_retries(failing(http_error(429)), 60) == "answer"
    with pytest.raises(PixkilnError, match="failed: 403"):
        connection.with_retries(failing(http_error(403)), 60)


@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"])
@pytest.mark.parametrize(
    "uri", ["databricks", "databricks://profile", "databricks-uc", "https://a.cloud.databricks.com"]
)
def test_databricks_is_refused_as_unsupported(monkeypatch, variable, uri):
    monkeypatch.setenv(variable, uri)
    with pytest.raises(InputError, match=f"{variable} is .* supports neither Databricks"):
        address.registry_uri()


def open_run(name, artifact_root=None):
    """The last thing that `train_model` does before it starts the job, or rents a server."""
    runs = Runs()
    job = {"job_key": uuid.uuid4().hex, "title": "job", "parameters": {"lr": 1}, "tags": {}}
    run_id = runs.open(model=name, artifact_root=artifact_root, **job)
    runs.check_artifact_store(run_id, job["parameters"])
    return run_id


def test_a_bucket_without_credentials_is_refused_before_training(mlflow, tmp_path, monkeypatch):
    """mlflow/mlflow issue 2150"""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", DEAD_ADDRESS)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)  # It keeps the credentials of other tests.
    with pytest.raises(PixkilnError, match=r"s3://photos/mlflow.*credentials.*AWS_ACCESS_KEY_ID"):
        open_run("in-a-bucket", "s3://photos/mlflow")


def test_a_registry_that_would_refuse_local_files_is_found_before_training(mlflow, monkeypatch):
    run_id = open_run("local-files")
    assert [file.path for file in mlflow.list_artifacts(run_id)] == ["settings.json"]

    def get_run(client, run_id):
        if client.tracking_uri == DEAD_ADDRESS:
            raise MlflowException("no such run", RESOURCE_DOES_NOT_EXIST)
        return real_get_run(client, run_id)

    real_get_run = type(mlflow).get_run
    monkeypatch.setattr(type(mlflow), "get_run", get_run)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", DEAD_ADDRESS)
    with pytest.raises(InputError, match="MLFLOW_REGISTRY_URI would refuse"):
        open_run("local-files")
