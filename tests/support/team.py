"""A team's set-up: a Prefect server on PostgreSQL, and workers that are started by hand."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import psutil

from pixkiln.tasks.orchestration.servers.temporary import is_healthy
from tests.support.site import free_port, wait_for

PASSWORD = "prefect-password-7d1e"


@contextmanager
def postgresql():
    """Yields the address for Prefect."""
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        data = f"{folder}/data"
        port = free_port()

        def run(*words):
            subprocess.run(words, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-D", data, "-U", "prefect", "-A", "trust", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-D", data, "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "-w", "start")
        try:
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-D", data, "-m", "immediate", "stop")


def kill_with_children(process):
    """Kill a process and all its descendants, as when its machine dies."""
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                member.kill()
    process.wait()


@contextmanager
def command(site, program, *arguments, **environment):
    path = f"{site.scripts}{os.pathsep}{site.env['PATH']}"
    with (site.folder / f"{program}.log").open("a") as log:
        process = psutil.Popen(
            [site.scripts / program, *map(str, arguments)],
            env=site.env | environment | {"PATH": path},
            cwd=site.folder,
            stdout=log,
            stderr=log,
        )
    try:
        yield process
    finally:
        kill_with_children(process)


@contextmanager
def team_server(site):
    port = free_port()
    address = f"http://127.0.0.1:{port}/api"
    start = "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"
    login = {"PREFECT_SERVER_API_AUTH_STRING": f"team:{PASSWORD}"}
    with (
        postgresql() as database,
        command(site, "prefect", *start, PREFECT_SERVER_DATABASE_CONNECTION_URL=database, **login),
    ):
        wait_for(lambda: is_healthy(f"{address}/health"), what="Prefect server")
        site.addresses = {"PREFECT_API_URL": address}
        site.env |= site.addresses | {"PREFECT_API_AUTH_STRING": f"team:{PASSWORD}"}
        site.pixkiln("deploy")
        yield


@contextmanager
def team_mlflow(site):
    """An MLflow server that keeps its artifacts in the bucket "photos"."""
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    start = "server", "--host", "127.0.0.1", "--port", port, "--workers", 1, "--no-serve-artifacts"
    start += "--backend-store-uri", f"sqlite:///{site.folder}/team.db"
    start += "--default-artifact-root", "s3://photos/mlflow"
    with command(site, "mlflow", *start, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        wait_for(lambda: is_healthy(f"{address}/health"), what="MLflow server")
        site.addresses["MLFLOW_TRACKING_URI"] = site.env["MLFLOW_TRACKING_URI"] = address
        yield


def worker(site, name, pool="cpu"):
    """A worker with one slot and a home of its own, as on another machine."""
    start = "worker", "start", "--pool", pool, "--type", "process", "--limit", 1, "--name", name
    own = {"PIXKILN_HOME": str(site.folder / name), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    (site.folder / name).mkdir()
    return command(site, "prefect", *start, PIXKILN_CONFIG=str(site.home / "pixkiln.toml"), **own)
