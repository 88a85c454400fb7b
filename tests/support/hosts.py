"""Two real sshd hosts, each with its own network namespace, host name and /mnt.

A virtual interface named `cable` joins them. There is no route to this machine's network, so ssh
connects through a ProxyCommand.
"""

import json
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.site import wait_for

SSHD = "/usr/sbin/sshd"
ADDRESSES = "10.203.0.1", "10.203.0.2"
PROXY_COMMAND = "nc 127.0.0.1 22"
BOOT_SCRIPT = """
hostname $2
ip link set lo up
mount -t tmpfs none /run
mkdir /run/sshd
mount --bind $1/disk /mnt
exec /usr/sbin/sshd -D -e -f $1/sshd_config
"""


def make_key(path):
    """Create a key pair, or replace it."""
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
    """Write a configuration with a ProxyCommand for each host. Returns the arguments for ssh."""
    hosts = "".join(f"Host {name}\n ProxyCommand {command}\n" for name, command in proxies.items())
    (folder / "config").write_text(
        f"{hosts}Host *\n ProxyCommand false\n IdentityFile {folder}/key\n IdentitiesOnly yes\n"
        f" IdentityAgent none\n UserKnownHostsFile {folder}/known_hosts\n"
    )
    return ["-F", str(folder / "config")]


def as_toml(name, target):
    lines = [f"{key} = {_toml_value(value)}\n" for key, value in target.items()]
    return f"[targets.{name}]\n" + "".join(lines)


def _toml_value(value):
    if isinstance(value, dict):
        pairs = [f"{key} = {_toml_value(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(value)


class Host:
    def __init__(self, folder, name, user_key):
        self.name = name
        self.folder = folder / name
        self.disk = self.folder / "disk"  # The host sees this as /mnt.
        configure_sshd(self.folder, user_key)
        unshare = ["unshare", "--net", "--mount", "--uts"]
        boot = ["sh", "-ec", BOOT_SCRIPT, "-", self.folder, name]
        log_path = self.folder / "log"
        with log_path.open("w") as log:
            self.sshd = subprocess.Popen([*unshare, *boot], stderr=log)
        wait_for(lambda: "listening" in log_path.read_text(), 20, f"sshd on {name}")
        self._network = _network_namespace(self.sshd.pid)
        self.enter = f"nsenter --target {self.sshd.pid} --net --mount"

    def run(self, command):
        subprocess.run(f"{self.enter} {command}".split(), check=True)

    def processes(self, *words):
        """The processes on this host whose command lines contain all of the words."""
        matches = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if _network_namespace(process.pid) != self._network:
                    continue
                command_line = " ".join(process.cmdline())
                if all(word in command_line for word in words):
                    matches.append(process)
        return matches

    def kill(self, *words):
        for process in self.processes(*words):
            with suppress(psutil.Error):
                process.kill()

    def set_login_shell(self, shell):
        """Only this host sees the change, which is a copy of /etc/passwd mounted over it."""
        accounts = re.sub(r"(?m)^(root:.*:).*$", rf"\g<1>{shell}", Path("/etc/passwd").read_text())
        (self.folder / "passwd").write_text(accounts)
        self.run(f"mount --bind {self.folder}/passwd /etc/passwd")

    def drop_connections(self):
        self.kill(PROXY_COMMAND)

    def shut_down(self):
        self.kill()
        self.sshd.wait()


def _network_namespace(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


@contextmanager
def two_hosts(folder, python):
    """Yields the hosts, and the table of a target that has both."""
    folder.mkdir(exist_ok=True)
    make_key(folder / "key")
    with ExitStack() as stack:
        ant = Host(folder, "ant", folder / "key")
        stack.callback(ant.shut_down)
        bee = Host(folder, "bee", folder / "key")
        stack.callback(bee.shut_down)
        hosts = [ant, bee]

        ant.run(f"ip link add cable type veth peer name cable netns {bee.sshd.pid}")
        host_tables = []
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.run(f"ip address add {address}/24 dev cable")
            host.run("ip link set cable up")
            host_tables.append({"login": host.name, "address": address})

        proxies = {host.name: f"{host.enter} {PROXY_COMMAND}" for host in hosts}
        target = {
            "kind": "ssh",
            "hosts": host_tables,
            "ssh_options": ssh_config(folder, proxies),
            "python": str(python),
            "folder": "/mnt/pix kiln",  # The space checks that paths are quoted.
            "gpus": 0,
            "env": {"OMP_NUM_THREADS": "1"},
        }
        yield hosts, target
