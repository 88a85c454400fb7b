"""A team's set-up: a Prefect server on PostgreSQL, and workers that are started by hand."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from pixkiln.tasks.orchestration.servers.temporary import is_healthy
from tests.support.site import free_port, wait_for

PASSWORD = "prefect-password-7d1e"


@contextmanager
def postgresql(role="prefect", address=None, password="unused", options=(), script=""):
    """Yields the address for Prefect. `options` are for initdb, and `script` is SQL to run."""
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    host, port = address or ("127.0.0.1", free_port())
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        data = f"{folder}/data"
        Path(folder, "password").write_text(password)

        def run(*words, **more):
            quietly = {"check": True, "stdout": subprocess.DEVNULL, "text": True}
            subprocess.run(words, user=user, cwd=folder, **quietly, **more)

        login = "-U", role, "--pwfile", "password", "-A", "trust", *options
        run("initdb", "-D", data, *login, "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-D", data, "-o", f"-h {host} -p {port} -k {folder} -F", "-w", "start")
        try:
            run("psql", "-h", folder, "-p", str(port), "-U", role, "postgres", input=script)
            yield f"postgresql+asyncpg://{role}@{host}:{port}/postgres"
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


def job_configuration(template, variables):
    """A pool's template, filled in as by a worker. The real workers' packages are not installed."""
    from prefect.workers.base import BaseJobConfiguration

    class Configuration(BaseJobConfiguration, extra="allow"):
        pass

    filled = Configuration.from_template_and_values(template, variables, client=mock.AsyncMock())
    return asyncio.run(filled)


def worker(site, name):
    """A worker with one slot and a home of its own, as on another machine."""
    start = "worker", "start", "--pool", "cpu", "--type", "process", "--limit", 1, "--name", name
    own = {"PIXKILN_HOME": str(site.folder / name), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    (site.folder / name).mkdir()
    return command(site, "prefect", *start, PIXKILN_CONFIG=str(site.home / "pixkiln.toml"), **own)
