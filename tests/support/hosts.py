"""Two real sshd hosts. Each has a network, a name and a /mnt of its own, and a cable to the other.

Nothing leads from their networks to this machine's: ssh enters through a ProxyCommand.
"""

import json
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.site import wait_for

SSHD = "/usr/sbin/sshd"
ADDRESSES = "10.203.0.1", "10.203.0.2"
BOOT = """
hostname $2; ip link set lo up; mount -t tmpfs none /run; mkdir /run/sshd; mount --bind $1/disk /mnt
exec /usr/sbin/sshd -D -e -f $1/sshd_config
"""


def make_key(path):
    for old in (path, path.with_suffix(".pub")):
        old.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


def configure_sshd(folder, user_key, variables=""):
    """Logins get a home of their own, so that they neither run nor disturb the user's profile."""
    (folder / "disk").mkdir(parents=True)
    make_key(folder / "host_key")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {folder}/host_key\nAuthorizedKeysFile {user_key}.pub\n"
        f"StrictModes no\nUsePAM no\nPidFile none\nSetEnv HOME={folder} {variables}\n"
    )


def ssh_config(folder, proxies):
    """Returns the arguments that make ssh use it."""
    hosts = "".join(f"Host {name}\n ProxyCommand {command}\n" for name, command in proxies.items())
    (folder / "config").write_text(
        f"{hosts}Host *\n ProxyCommand false\n IdentityFile {folder}/key\n IdentitiesOnly yes\n"
        f" IdentityAgent none\n UserKnownHostsFile {folder}/known_hosts\n"
    )
    return ["-F", str(folder / "config")]


def as_toml(name, target):
    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{key} = {value(v)}" for key, v in item.items()) + "}"
        return f"[{', '.join(map(value, item))}]" if isinstance(item, list) else json.dumps(item)

    return f"[targets.{name}]\n" + "".join(f"{key} = {value(v)}\n" for key, v in target.items())


class Host:
    def __init__(self, folder, name, user_key):
        self.folder, self.name, self.disk = folder / name, name, folder / name / "disk"
        configure_sshd(self.folder, user_key)
        command = [
            "unshare",
            "--net",
            "--mount",
            "--uts",
            "sh",
            "-ec",
            BOOT,
            "-",
            self.folder,
            name,
        ]
        with (self.folder / "log").open("w") as log:
            self.sshd = subprocess.Popen(command, stderr=log)
        wait_for(lambda: "listening" in (self.folder / "log").read_text(), 20, f"sshd on {name}")
        self._network = Path(f"/proc/{self.sshd.pid}/ns/net").readlink()
        self.enter = f"nsenter --target {self.sshd.pid} --net --mount"

    def run(self, command):
        subprocess.run(f"{self.enter} {command}".split(), check=True)

    def processes(self, *words):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                inside = Path(f"/proc/{process.pid}/ns/net").readlink() == self._network
                if inside and all(word in " ".join(process.cmdline()) for word in words):
                    found.append(process)
        return found

    def kill(self, *words):
        for process in self.processes(*words):
            with suppress(psutil.Error):
                process.kill()

    def end(self):
        self.kill()
        self.sshd.wait()


@contextmanager
def two_hosts(folder, python):
    """Yields the hosts, and the table of a target that has both."""
    folder.mkdir(exist_ok=True)
    make_key(folder / "key")
    with ExitStack() as stack:
        hosts = []
        for name in ("ant", "bee"):
            hosts.append(Host(folder, name, folder / "key"))
            stack.callback(hosts[-1].end)
        hosts[0].run(f"ip link add cable type veth peer name cable netns {hosts[1].sshd.pid}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.run(f"ip address add {address}/24 dev cable")
            host.run("ip link set cable up")
        yield (
            hosts,
            {
                "kind": "ssh",
                "hosts": [
                    {"login": h.name, "address": a} for h, a in zip(hosts, ADDRESSES, strict=True)
                ],
                "ssh_options": ssh_config(
                    folder, {h.name: f"{h.enter} nc 127.0.0.1 22" for h in hosts}
                ),
                "python": str(python),
                "folder": "/mnt/pix kiln",
                "gpus": 0,
                "env": {"OMP_NUM_THREADS": "1"},
            },
        )
