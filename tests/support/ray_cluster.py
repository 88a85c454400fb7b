"""A real Ray cluster on the two hosts of `hosts.py`, which have no route to any other network.

Each host has its own /mnt. As a program, this predicts without Prefect, and prints the result.
"""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from tests.support.hosts import ADDRESSES, as_toml
from tests.support.site import isolated

HEAD = f"{ADDRESSES[0]}:6379"
_ROOT = Path(__file__).parents[2]
# Ray finds a node's address by looking up the route to a public DNS server. The one switch against
# that also forbids a second node, so `ray start` is told the address instead.
_START = """
from ray._private import services
from ray.scripts import scripts

services.ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda _: "{address}"
scripts.main()
"""


class RayCluster:
    """The first host is the head, and runs the commands. Shutting the hosts down stops Ray."""

    def __init__(self, folder, hosts, *, home="/mnt/home", pin_cores=False):
        self.hosts = hosts
        self._settings_file = folder / "pixkiln.toml"
        self._cores = sorted(os.sched_getaffinity(0)) if pin_cores else None
        # Without this file, the head asks three clouds' metadata services where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        names = [f"{address} {host.name}\n" for address, host in zip(ADDRESSES, hosts, strict=True)]
        (folder / "etc_hosts").write_text("127.0.0.1 localhost\n" + "".join(names))
        for host in hosts:
            host.run(f"mount --bind {folder}/etc_hosts /etc/hosts")
        inherited = {k: v for k, v in isolated(os.environ).items() if not k.startswith("RAY_")}
        self._env = inherited | {
            "HOME": str(folder),
            "PIXKILN_HOME": str(home),
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # That switch.
            "RAY_TMPDIR": "/mnt",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # The head would report that they are off.
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "3",
        }

    def start(self, number, *flags, python=sys.executable):
        """Start a node of one core."""
        role = ["--address", HEAD]
        if not number:
            role = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        size = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={2**28}"]
        start = ["-c", _START.format(address=ADDRESSES[number]), "start"]
        command = [*self._on(number), python, *start, *role, *size, *flags]
        with (self.hosts[number].folder / "ray.log").open("w+") as log:
            ended = subprocess.run(command, env=self._env, stdout=log, stderr=log)
            assert not ended.returncode, Path(log.name).read_text()

    def kill(self, number):
        """Kill all of a node's processes at once. The host stays, so the node can start again."""
        host = self.hosts[number]
        host.kill("raylet")
        host.kill("ray::")
        host.kill("/ray/")

    def configure(self, settings="", **keys):
        """Only the commands get these settings, and not the nodes. The target is `ray`."""
        target = as_toml("ray", {"kind": "ray", "address": HEAD, **keys})
        self._settings_file.write_text(f"{settings}\n{target}")

    def spawn(self, *arguments):
        """Run Python on the head."""
        return subprocess.Popen(
            [*self._on(0), sys.executable, *map(str, arguments)],
            env=self._env | {"PIXKILN_CONFIG": str(self._settings_file)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def predict(self, model, output, *images):
        """The result's fields and `seconds`, or else `error`."""
        process = self.spawn("-m", __name__, model, output, *images)
        out, err = process.communicate()
        assert not process.returncode, err
        return json.loads(out)

    def attempts_to_leave(self):
        """How often a process has addressed any other network, by the kernel's count."""
        total = 0
        for host in self.hosts:
            names, values = Path(f"/proc/{host.sshd.pid}/net/snmp").read_text().splitlines()[:2]
            total += int(values.split()[names.split().index("OutNoRoutes")])
        return total

    def _on(self, number):
        pin = ["taskset", "--cpu-list", str(self._cores[number])] if self._cores else []
        return [*self.hosts[number].enter.split(), "--uts", "env", f"--chdir={_ROOT}", *pin]


def _predict(model, output, *images):
    import ray.data  # noqa: F401  The benchmarks do not time imports.

    from pixkiln.model_zoo.errors import PixkilnError
    from pixkiln.tasks.registry.references import resolve_model
    from tests.support.predictions import predict

    start_time = time.perf_counter()
    try:
        result = predict(resolve_model(model), list(images), output, target="ray")
    except PixkilnError as error:
        return {"error": str(error)}
    return asdict(result) | {"seconds": time.perf_counter() - start_time}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # As in a command, because Ray prints its news there.
        outcome = _predict(*sys.argv[1:])
    print(json.dumps(outcome))
