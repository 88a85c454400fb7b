"""The services of deployments/compose.yaml as processes on this machine, which has no Docker.

Compose's own client reads the file. Only the addresses and the mounted paths are replaced.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support.site import free_port, wait_for
from tests.support.team import kill_with_children, postgresql

DEPLOYMENTS = Path(__file__).parents[2] / "deployments"
NETWORK = "127.0.0.2"
"""Stands for a container's network, so that what listens only on its loopback can be told apart."""
PASSWORDS = {
    "PREFECT_API_AUTH_STRING": 'team:7d1e@/$HOME #%41"',
    "MLFLOW_TRACKING_PASSWORD": '5e77@/:$HOME #%41"é',
    "AWS_SECRET_ACCESS_KEY": '93b2@/:$HOME #%41"+',
    "PIXKILN_SERVE_TOKEN": '11c8@/:$HOME #%41"',
    "PGPASSWORD": '40aa@/:$HOME #%41"é',
}
_PORTS = {"postgres": 5432, "s3": 9000, "prefect": 4200, "mlflow": 5000, "serve": 8000}


def checkout(folder, variables, quote="'"):
    """A copy of the shipped files, with the example's `.env` filled in."""
    copy = folder / "deployments"
    shutil.copytree(DEPLOYMENTS, copy, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    lines = (copy / "team/env.example").read_text().splitlines()
    lines = [line for line in lines if line.partition("=")[0] not in variables]
    lines += [f"{name}={quote}{value}{quote}" for name, value in variables.items()]
    (copy / ".env").write_text("\n".join(lines))
    return copy


def read_services(copy):
    """Raises CalledProcessError if Compose refuses the file."""
    command = "docker-compose", "config", "--format", "json"
    environment = {"PATH": os.environ["PATH"], "HOME": str(copy)}
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout.decode().replace("$$", "$"))["services"]


class Compose:
    def __init__(self, site, copy, volumes):
        self.site = site
        self.services = read_services(copy)
        self.ports = {name: free_port() for name in _PORTS}
        self.processes = {}
        self.volumes = volumes
        self.cleanup = ExitStack()
        self._outside = {k: v for k, v in site.env.items() if not k.startswith("AWS_")}

    def url(self, name):
        return f"http://{NETWORK}:{self.ports[name]}"

    def log(self, name):
        return (self.site.folder / f"{name}.log").read_text()

    def environment(self, name):
        variables = {"PIXKILN_HOME": "/var/lib/pixkiln"}  # As in the image.
        variables = self._adapt(name, variables | self.services[name].get("environment", {}))
        scratch = self.site.folder / "containers" / name
        scratch.mkdir(parents=True, exist_ok=True)
        if variables["PIXKILN_HOME"] == "/var/lib/pixkiln":  # It is on no volume.
            variables["PIXKILN_HOME"] = str(scratch)
        path = f"{self.site.scripts}{os.pathsep}{self._outside['PATH']}"
        own = {"PATH": path, "HOME": str(scratch), "PREFECT_HOME": str(scratch / "prefect")}
        return self._outside | own | {"AWS_EC2_METADATA_DISABLED": "true"} | variables

    def _source(self, mount):
        if mount["type"] == "bind":
            return Path(mount["source"])
        (self.volumes / mount["source"]).mkdir(exist_ok=True)
        return self.volumes / mount["source"]

    def _adapt(self, name, value):
        """A text, a command or the variables of a service, with this machine's addresses."""
        if isinstance(value, dict):
            return {key: self._adapt(name, each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._adapt(name, each) for each in value]
        if value in ("0.0.0.0", "postgres"):
            return NETWORK
        for service, port in _PORTS.items():
            value = value.replace(f"{service}:{port}", f"{NETWORK}:{port}")
            value = re.sub(rf"(?<![^\s:]){port}\b", str(self.ports[service]), value)
        value = value.replace("0.0.0.0", NETWORK)
        for mount in self.services[name].get("volumes", ()):
            source = self._source(mount)
            if value == mount["target"] and source.suffix == ".sh":
                adapted = self.site.folder / f"start-{name}.sh"
                adapted.write_text(self._adapt(name, source.read_text()))
                return str(adapted)
            value = re.sub(rf"(?<![\w/]){mount['target']}\b", str(source), value)
        return value

    def spawn(self, name, **variables):
        service = self.services[name]
        command = self._adapt(name, service.get("entrypoint") or service["command"])
        if name == "storage":  # Its container has a loopback of its own.
            for part in ("master", "volume", "filer", "s3"):
                command += f"-{part}.port={free_port()}", f"-{part}.port.grpc={free_port()}"
            command += ["-master.volumeSizeLimitMB=32", "-volume.max=32", "-volume.minFreeSpace=0"]
        environment = self.environment(name) | variables
        with (self.site.folder / f"{name}.log").open("a") as log:
            process = psutil.Popen(
                command, env=environment, cwd=environment["HOME"], stdout=log, stderr=log
            )
        self.cleanup.callback(kill_with_children, process)
        self.processes[name] = process
        return process

    def up(self, *names):
        """Start these, each after what it depends on, and wait until they are ready."""
        new = [name for name in names if name not in self.processes]
        for name in new:
            self.up(*self.services[name].get("depends_on", ()))
            if name == "postgres":
                self._start_postgres()
            elif name not in self.processes:
                self.spawn(name)
        for name in new:
            self._wait(name)

    def _wait(self, name):
        service, process = self.services[name], self.processes[name]
        if service["restart"] == "no":
            assert process.wait() == 0, self.log(name)
        elif "healthcheck" in service:
            check = self._adapt(name, service["healthcheck"]["test"][1:])

            def is_healthy():
                assert not process or process.poll() is None, self.log(name)
                done = subprocess.run(check, env=self.environment(name), capture_output=True)
                return done.returncode == 0

            wait_for(is_healthy, what=f"healthy {name}")

    def stop(self, name):
        """As Docker does: signal the first process, and kill the others once that has ended."""
        process = self.processes.pop(name)
        others = process.children(recursive=True)
        process.terminate()
        status = process.wait(120)
        for other in others:
            kill_with_children(other)
        return status

    def _start_postgres(self):
        """What the official image does with these variables and this script."""
        service = self.services["postgres"]
        variables = service["environment"]
        (script,) = (m["source"] for m in service["volumes"] if "initdb.d" in m["target"])
        server = postgresql(
            variables["POSTGRES_USER"],
            (NETWORK, self.ports["postgres"]),
            variables["POSTGRES_PASSWORD"],
            variables["POSTGRES_INITDB_ARGS"].split(),
            Path(script).read_text(),
        )
        self.cleanup.enter_context(server)
        self.processes["postgres"] = None


@contextmanager
def compose(site, copy):
    with tempfile.TemporaryDirectory() as volumes:  # A socket's path must be short.
        system = Compose(site, copy, Path(volumes))
        with system.cleanup:
            yield system
