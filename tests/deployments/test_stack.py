import re
import socket
import sqlite3

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from pixkiln.deployments._stack.prefect_server import Patient
from tests.support.images import colours, write
from tests.support.site import Site, wait_for


def test_before_up_then_up_twice_then_down(tmp_path):
    with Site(tmp_path) as site:
        write(tmp_path / "paints", colours())
        done = site.pixkiln("train", "--dataset", "paints", "--epochs", 3)
        assert "It is the champion" in done.stdout and "Warning: Add" not in done.stderr
        assert "site-packages" not in done.stderr
        assert (
            site.pixkiln("predict", "paints/red/0.png", "--model", "paints").stdout.split()[1]
            == "red"
        )
        assert not site.processes()

        site.up()
        (run,) = site.api("POST", "/flow_runs/filter", {})
        assert run["state_type"] == "COMPLETED" and site.log_with(run["id"], "Registered")
        assert [t["state_type"] for t in site.of_run("task_runs", run["id"])] == ["COMPLETED"] * 10
        assert site.mlflow().get_model_version_by_alias("paints", "champion").version == "1"
        for pool in ("gpu", "cpu"):
            wait_for(lambda: site.api("GET", f"/work_pools/{pool}")["status"] == "READY", 60)  # noqa: B023

        said = site.json("deploy", "--retrain-dataset", "paints", "--cron", "5 4 1 1 *")
        assert "prefect worker start --pool gpu" in said["worker_command"]
        services = site.service("prefect"), site.service("gpu-worker")
        site.up()
        assert services == (site.service("prefect"), site.service("gpu-worker"))
        assert len(site.api("POST", "/automations/filter", {})) == 1
        retrain = site.deployment("train/retrain")
        assert retrain["parameters"] == {
            "dataset": str(tmp_path / "paints"),
            "skip_unchanged": True,
        }
        (schedule,) = retrain["schedules"]
        assert schedule["active"] and schedule["schedule"]["cron"] == "5 4 1 1 *"

        ours = [c for p in site.processes() for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in ours} == {"127.0.0.1"}
    assert not site.processes()
    assert not (tmp_path / "profiles/profiles.toml").exists()


@pytest.mark.parametrize(("refusals", "status", "tries"), [(0, 201, 1), (2, 201, 3), (99, 503, 12)])
def test_a_request_that_sqlite_refuses_is_repeated(refusals, status, tries):
    """The UI's Submit sends only one. Prefect answers 503, and then raises the error again."""
    bodies = []

    async def create(request):
        bodies.append(await request.json())
        if len(bodies) <= refusals:
            raise sqlite3.OperationalError("database is locked")
        return JSONResponse(bodies[-1], 201)

    app = Starlette(
        routes=[Route("/runs", create, methods=["POST"])],
        exception_handlers={Exception: lambda *_: JSONResponse({"name": "busy"}, 503)},
    )
    client = TestClient(Patient(app), raise_server_exceptions=False)
    reply = client.post("/runs", json={"name": "mine"})
    assert (reply.status_code, bodies) == (status, [{"name": "mine"}] * tries)
    assert reply.json() == {"name": "mine" if status == 201 else "busy"}


def test_a_busy_port(tmp_path):
    with Site(tmp_path) as site, socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = "--detach", "--port", site.ports[0], "--mlflow-port", port
        message = site.pixkiln("up", *flags, status=2).stderr
        assert f"Port {port} cannot be used" in message and "--mlflow-port" in message
        assert not site.processes()


def test_up_does_not_listen_beyond_loopback_without_a_login(tmp_path):
    with Site(tmp_path) as site:
        message = site.pixkiln("up", "--detach", "--host", "0.0.0.0", status=2).stderr
        assert "PREFECT_SERVER_API_AUTH_STRING" in message and not site.processes()


@pytest.mark.full
def test_servers_that_are_named_are_used_and_left_running(tmp_path):
    login = {"PREFECT_API_AUTH_STRING": "team:word"}
    with Site(tmp_path / "servers", PREFECT_SERVER_API_AUTH_STRING="team:word") as servers:
        addresses = servers.up("--host", "127.0.0.2").addresses
        assert "//127.0.0.2:" in addresses["PREFECT_API_URL"]
        with pytest.raises(Exception, match="401"):
            servers.deployment("train/cifar")
        servers.env |= login
        with Site(tmp_path / "member", **addresses, **login) as member:
            assert member.up().addresses == servers.addresses
            assert len(member.processes("worker start")) == 2
            assert not member.processes("prefect_server") and servers.processes("prefect_server")
        assert servers.deployment("train/cifar")["entrypoint"] == "pixkiln.flows.train"


@pytest.mark.full
def test_the_demo_falls_back_to_digits_and_says_so(site):
    site.configure('[datasets.cifar10]\nmirrors = ["http://127.0.0.1:9"]')
    done = site.call("python", "-m", "pixkiln.deployments._demo")
    assert "uses the bundled digits" in done.stderr
    assert re.search(r"models:/digits/\d+: (9|100)", done.stdout)
    assert site.addresses["MLFLOW_TRACKING_URI"] in done.stdout and "down" in done.stdout
