"""A team's set-up: a Prefect server on PostgreSQL, and workers that are started by hand."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import psutil

from pixkiln.deployments._stack.services import answers
from tests.support.site import free_port, wait_for


@contextmanager
def postgresql():
    """Yields the address for Prefect."""
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        data, port = f"{folder}/data", free_port()

        def run(*command):
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-D", data, "-U", "prefect", "-A", "trust", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-D", data, "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "-w", "start")
        try:
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-D", data, "-m", "immediate", "stop")


def kill_with_children(process):
    """As when its machine dies."""
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                member.kill()
    process.wait()


@contextmanager
def prefect_command(site, *arguments, **environment):
    path = f"{site.scripts}{os.pathsep}{site.env['PATH']}"
    with (site.folder / "prefect.log").open("a") as log:
        process = psutil.Popen(
            [site.scripts / "prefect", *map(str, arguments)],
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
    with (
        postgresql() as database,
        prefect_command(site, *start, PREFECT_SERVER_DATABASE_CONNECTION_URL=database),
    ):
        wait_for(lambda: answers(f"{address}/health"), what="Prefect server")
        site.addresses = {"PREFECT_API_URL": address}
        site.env |= site.addresses
        site.pixkiln("deploy")
        yield


def worker(site, name):
    """With one slot, and a home of its own, as on another machine."""
    start = "worker", "start", "--pool", "cpu", "--type", "process", "--limit", 1, "--name", name
    own = {"PIXKILN_HOME": str(site.folder / name), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    (site.folder / name).mkdir()
    return prefect_command(site, *start, PIXKILN_CONFIG=str(site.home / "pixkiln.toml"), **own)
