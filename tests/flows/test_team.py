"""The shipped Compose file's services, with a secret planted in every variable that takes one."""

import gzip
import json
import shutil
import subprocess
from contextlib import suppress

import boto3
import httpx
import psutil
import psycopg
import pytest
from botocore.exceptions import ClientError

from tests.support.compose import NETWORK, PASSWORDS, checkout, compose, read_services
from tests.support.images import colours, picture
from tests.support.predictions import rows_in
from tests.support.site import FINAL, Site, wait_for

pytestmark = pytest.mark.full

PLANTED = {
    **PASSWORDS,
    "CLORE_API_KEY": "clore-key-93b2",
    "HF_TOKEN": "hub-token-11c8",
    "WANDB_API_KEY": "a0" * 20,
}
MODELS = """
[models.tiles]
dataset = "s3://pixkiln/tiles"
epochs = 3
output = "{folder}/out"
wandb_project = "team"
predict = {{ images = "s3://pixkiln/tiles/red", output = "{folder}/rows.csv" }}
"""


@pytest.fixture(autouse=True)
def programs(need):
    for program in ("docker-compose", "initdb", "weed", "socat", "curl"):
        need(shutil.which(program), program)


@pytest.mark.parametrize("name", PASSWORDS)
def test_compose_refuses_an_empty_password(tmp_path, name):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        read_services(checkout(tmp_path, PASSWORDS | {name: ""}))
    assert name in refusal.value.stderr.decode()


def test_no_server_starts_without_its_password(tmp_path):
    """Kubernetes, unlike Compose, passes an empty one on."""
    cases = [
        ("prefect", "PREFECT_API_AUTH_STRING", "team:"),
        ("prefect", "PREFECT_API_AUTH_STRING", "team:sésame"),
        ("mlflow", "MLFLOW_TRACKING_PASSWORD", ""),
        ("storage", "AWS_SECRET_ACCESS_KEY", ""),
    ]
    with compose(Site(tmp_path), checkout(tmp_path, PASSWORDS)) as system:
        for service, name, value in cases:
            assert system.spawn(service, **{name: value}).wait(120) != 0
            assert name in system.log(service)


def s3_client(system, secret):
    login = {"aws_access_key_id": "pixkiln", "aws_secret_access_key": secret}
    return boto3.client("s3", endpoint_url=system.url("s3"), **login)


def check_locks(system):
    """Each port on the network refuses a caller who has no password, or a wrong one."""
    children = psutil.Process().children(recursive=True)
    listening = {
        each.laddr.port
        for each in psutil.net_connections("tcp")
        if each.status == "LISTEN" and each.pid in {child.pid for child in children}
        if each.laddr.ip not in ("127.0.0.1", "::1")
    }
    assert listening == {port for name, port in system.ports.items() if name != "postgres"}

    for service, path in (
        ("prefect", "/api/admin/settings"),
        ("mlflow", "/api/2.0/mlflow/registered-models/search"),
        ("serve", "/metrics"),
    ):
        for login in (None, ("pixkiln", "a-wrong-password")):
            assert httpx.get(system.url(service) + path, auth=login).status_code == 401
    assert httpx.get(system.url("s3") + "/pixkiln").status_code == 403
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        s3_client(system, "wrong").list_objects_v2(Bucket="pixkiln")
    with pytest.raises(psycopg.OperationalError, match="no password supplied"):
        psycopg.connect(host=NETWORK, port=system.ports["postgres"], user="pixkiln")


def check_mlflow_hosts(system):
    """mlflow/mlflow issue 18574"""

    def status(host):
        return httpx.post(
            system.url("mlflow") + "/ajax-api/2.0/mlflow/experiments/search",
            json={"max_results": 1},
            auth=("pixkiln", PASSWORDS["MLFLOW_TRACKING_PASSWORD"]),
            headers={"Host": host, "Origin": f"https://{host}"},
        ).status_code

    assert (status("models.test"), status("other.test")) == (200, 403)


def test_the_services_train_predict_and_serve_and_leave_no_secret_anywhere(tmp_path):
    site = Site(tmp_path / "team")
    others = {"PIXKILN_MLFLOW_UI_URL": "https://models.test/", "PIXKILN_DATA": tmp_path / "data"}
    copy = checkout(tmp_path, PLANTED | others)
    with (copy / "team/config/models.toml").open("a") as file:
        file.write(MODELS.format(folder=site.folder))
    seen = set()

    def finish(run):
        def look():
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    seen.add(" ".join(process.cmdline()))
            return site.state(run)["type"] in FINAL

        wait_for(look)
        assert site.state(run)["type"] == "COMPLETED", site.log(run)
        return [site.api("GET", f"/flow_runs/{run}"), site.log(run), site.of_run("artifacts", run)]

    def ask():
        token = {"Authorization": f"Bearer {PASSWORDS['PIXKILN_SERVE_TOKEN']}"}
        address = system.url("serve") + "/models/tiles/predict"
        with suppress(httpx.ConnectError):
            return httpx.post(address, content=picture(900, "blue"), headers=token, timeout=60)

    with compose(site, copy) as system:
        system.up("register", "serve")
        site.addresses = {"PREFECT_API_URL": system.url("prefect") + "/api"}
        site.env["PREFECT_API_AUTH_STRING"] = PASSWORDS["PREFECT_API_AUTH_STRING"]
        site.api("POST", f"/deployments/{site.deployment('sweep/rentals')['id']}/pause_deployment")
        for run in site.api("POST", "/flow_runs/filter", {}):
            site.api("DELETE", f"/flow_runs/{run['id']}")
        assert wait_for(ask).status_code == 503
        check_locks(system)
        check_mlflow_hosts(system)
        bucket = s3_client(system, PASSWORDS["AWS_SECRET_ACCESS_KEY"])
        for name, content in colours(prefix="tiles/").items():
            bucket.put_object(Bucket="pixkiln", Key=name, Body=content)

        system.up("gpu")
        said = finish(site.submit("train/tiles"))
        assert "(https://models.test/#/models/tiles/versions/1)" in json.dumps(said)
        assert system.stop("gpu") == 0
        wait_for(lambda: ask().status_code == 200)
        assert ask().json()["predictions"][0]["label"] == "blue"
        assert system.stop("serve") == 0

        # A worker that is stopped ends its run, which can then be retried at once.
        system.up("cpu")
        run = site.submit("predict/tiles")
        wait_for(lambda: site.state(run)["type"] == "PENDING")
        assert system.stop("cpu") == 0
        assert site.state(run)["type"] == "CRASHED"
        # This one has a home of its own, as on another machine.
        system.spawn("cpu", PIXKILN_HOME=str(site.home))
        site.api("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "SCHEDULED"}})
        said += finish(run)
        assert {row["label"] for row in rows_in(site.folder / "rows.csv")} == {"red"}

        said.append(site.api("POST", "/events/filter", {}))
        keys = [item["Key"] for item in bucket.list_objects_v2(Bucket="pixkiln")["Contents"]]
        stored = {key: bucket.get_object(Bucket="pixkiln", Key=key)["Body"].read() for key in keys}
        for folder in (site.folder, system.volumes / "home", system.volumes / "serve"):
            stored |= {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert any(key.endswith("report.html") for key in keys) and any(".trainer" in s for s in seen)
    stored |= {"Prefect": json.dumps(said).encode(), "processes": " ".join(seen).encode()}
    assert any(name.endswith("record.json") for name in stored)
    # JSON would escape what follows the quote.
    secrets = [secret.removeprefix("team:").partition('"')[0] for secret in PLANTED.values()]
    for name, content in stored.items():
        content = gzip.decompress(content) if name.endswith(".gz") else content
        assert not [secret for secret in secrets if secret.encode() in content], name
