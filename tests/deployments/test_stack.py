import re
import socket
import sqlite3

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from pixkiln.tasks.orchestration.servers.prefect_server import RetryWhenBusy
from tests.support.commands import run_command
from tests.support.images import colours, write
from tests.support.site import DEAD_ADDRESS, TRAIN_STEPS, Site, wait_for

LOGIN = "team:word"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A new home in which `pixkiln train` ran before any `up`, and what that command printed."""
    with Site(tmp_path_factory.mktemp("first-run")) as site:
        write(site.folder / "paints", colours())
        yield site, site.pixkiln("train", "--dataset", "paints", "--epochs", 3)


def test_train_register_and_predict_without_a_stack(first_run):
    """The one end-to-end run of `make test`."""
    site, training = first_run
    assert "models:/paints/1" in training.stdout and "It is the champion" in training.stdout
    assert "Warning: Add" not in training.stderr and "site-packages" not in training.stderr
    prediction = site.pixkiln("predict", "paints/red/0.png", "--model", "paints")
    assert prediction.stdout.split()[1] == "red"
    assert not site.processes()


def listening_addresses(site):
    connections = [each for process in site.processes() for each in process.net_connections()]
    return {each.laddr.ip for each in connections if each.status == "LISTEN"}


def check_a_member_uses_the_servers_and_leaves_them_running(servers, folder):
    with Site(folder, **servers.addresses, PREFECT_API_AUTH_STRING=LOGIN) as member:
        assert member.up().addresses == servers.addresses
        assert len(member.processes("worker start")) == 2
        assert not member.processes("prefect_server") and servers.processes("prefect_server")
    assert servers.deployment("train/cifar")["entrypoint"] == "pixkiln.flows.train"


def test_by_default_the_stack_listens_only_on_loopback(site):
    assert listening_addresses(site) == {"127.0.0.1"}


@pytest.mark.full
def test_up_with_a_login_shows_an_earlier_run_is_shared_and_leaves_nothing(first_run, tmp_path):
    """Starting a stack is slow, so this one is checked in every way from `up` to `down`."""
    site, _ = first_run
    site.env["PREFECT_SERVER_API_AUTH_STRING"] = LOGIN
    with site.up("--host", "127.0.0.2"):
        assert "//127.0.0.2:" in site.addresses["PREFECT_API_URL"]
        with pytest.raises(httpx.HTTPStatusError) as refusal:
            site.deployment("train/cifar")
        assert refusal.value.response.status_code == 401
        site.env["PREFECT_API_AUTH_STRING"] = LOGIN

        (run,) = site.api("POST", "/flow_runs/filter", {})
        assert run["state_type"] == "COMPLETED" and site.log_with(run["id"], "Registered")
        assert len(site.of_run("task_runs", run["id"])) == len(TRAIN_STEPS)
        assert site.completed_steps(run["id"]) == sorted(TRAIN_STEPS)
        assert site.mlflow().get_model_version_by_alias("paints", "champion").version == "1"

        def pool_statuses():
            return {site.api("GET", f"/work_pools/{pool}")["status"] for pool in ("gpu", "cpu")}

        wait_for(lambda: pool_statuses() == {"READY"}, 60)

        when = "--cron", "5 4 1 1 *", "--timezone", "Asia/Tokyo"
        deployed = site.json("deploy", "--retrain-dataset", "paints", *when)
        assert deployed["worker_command"].endswith(" pixkiln worker gpu")
        services = site.service("prefect"), site.service("gpu-worker")
        assert all(services)
        site.up()
        assert services == (site.service("prefect"), site.service("gpu-worker"))
        assert len(site.api("POST", "/automations/filter", {})) == 1
        retrain = site.deployment("train/retrain")
        assert retrain["parameters"] == {
            "dataset": str(site.folder / "paints"),
            "skip_unchanged": True,
        }
        (schedule,) = retrain["schedules"]
        assert schedule["active"] and schedule["schedule"]["cron"] == "5 4 1 1 *"
        assert schedule["schedule"]["timezone"] == "Asia/Tokyo"

        assert listening_addresses(site) == {"127.0.0.1", "127.0.0.2"}  # MLflow has no login.
        check_a_member_uses_the_servers_and_leaves_them_running(site, tmp_path)
    assert not site.processes()
    assert not (site.folder / "profiles/profiles.toml").exists()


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
    client = TestClient(RetryWhenBusy(app), raise_server_exceptions=False)
    reply = client.post("/runs", json={"name": "mine"})
    assert (reply.status_code, bodies) == (status, [{"name": "mine"}] * tries)
    assert reply.json() == {"name": "mine" if status == 201 else "busy"}


def test_down_in_a_new_home_leaves_no_state(home):
    assert run_command("down").stdout == "No stack was up.\n"
    assert not (home / "stack.json").exists()


def test_a_busy_port_is_named_and_nothing_starts(tmp_path):
    with Site(tmp_path) as site, socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = "--detach", "--port", site.ports[0], "--mlflow-port", port
        message = site.pixkiln("up", *flags, status=2).stderr
        assert f"Port {port} cannot be used" in message and "--mlflow-port" in message
        assert not site.processes()


def test_up_does_not_listen_beyond_loopback_without_a_login(tmp_path):
    with Site(tmp_path) as site:
        ports = "--port", site.ports[0], "--mlflow-port", site.ports[1]
        message = site.pixkiln("up", "--detach", "--host", "0.0.0.0", *ports, status=2).stderr
        assert "PREFECT_SERVER_API_AUTH_STRING" in message and not site.processes()


def test_the_demo_falls_back_to_digits_and_says_so(site):
    site.configure(f'[datasets.cifar10]\nmirrors = ["{DEAD_ADDRESS}"]')
    done = site.call("python", "-m", "pixkiln.deployments.demo")
    assert "uses the bundled digits" in done.stderr
    assert float(re.search(r"models:/digits/\d+: ([\d.]+)%", done.stdout)[1]) >= 90
    assert site.addresses["MLFLOW_TRACKING_URI"] in done.stdout and "pixkiln down" in done.stdout
