"""A rented server as an SSH host that is told nothing of the user's."""

import re
import time
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._config.targets.base import ShellTarget
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._config.targets.hosts import SshTarget
from pixkiln.tasks._launch.backends.clore import orders
from pixkiln.tasks._launch.backends.clore.api import NoAnswerError, Order
from pixkiln.tasks._launch.backends.clore.ledger import Rental, read_rental
from pixkiln.tasks._launch.backends.common.shell import Shell, UnreachableError
from pixkiln.tasks._launch.backends.ssh import SshLauncher

_HOST_KEYS = "known_hosts"
_PRIVATE = (
    *("IdentitiesOnly=yes", "IdentityAgent=none", "ForwardAgent=no", "ForwardX11=no"),
    *("ClearAllForwardings=yes", "GSSAPIAuthentication=no", "UpdateHostKeys=no"),
)


def ssh_launcher(target: CloreTarget, rental: Rental | None = None) -> SshLauncher:
    """Without a rental, it can only plan."""
    table = target.model_dump(include={*ShellTarget.model_fields, "gpus"}) | {
        "hosts": [{"login": (rental and rental.login) or "rented", "address": "127.0.0.1"}],
        "ssh_options": _options(rental) if rental else [],
        "start_seconds": target.lost_seconds,
        "max_hours": 24 * 365,  # The budget is the limit.
    }
    return SshLauncher(SshTarget.model_validate(table))


def _options(rental: Rental) -> list[str]:
    """The user's own configuration could send variables, or offer keys, so it is not read."""
    files = {"IdentityFile": orders.KEY_FILE, "UserKnownHostsFile": _HOST_KEYS}
    folder = str(rental.folder).replace("%", "%%")
    ours = [*_PRIVATE, *(f'{key}="{folder}/{name}"' for key, name in files.items())]
    flags = [word for option in ours for word in ("-o", option)]
    return ["-F", "/dev/null", "-p", str(rental.port), *flags, *rental.target.ssh_options]


def _address(order: Order) -> tuple[str, int] | None:
    ports, hosts = order.get("tcp_ports"), order.get("pub_cluster")
    pairs = [f"{k}:{v}" for k, v in ports.items()] if isinstance(ports, dict) else ports
    port = re.search(r"\b22:(\d{1,5})\b", str(pairs))
    host = str(hosts[0] if isinstance(hosts, list) and hosts else hosts or "")
    return (f"root@{host}", int(port[1])) if port and re.fullmatch(r"\w[\w.-]*", host) else None


def await_login(rental: Rental) -> Rental:
    """Ready means that SSH answers. Raises UnreachableError if it never does."""
    target, fault = rental.target, "its order has no address"
    while not rental.ended and rental.seconds_left > target.reserve_seconds:
        with suppress(NoAnswerError):
            if not (order := orders.open_order(rental)):
                raise UnreachableError("its order ended before it was ready")
            if address := _address(order):
                rental = rental.changed(login=address[0], port=address[1])
                try:
                    Shell(rental.login, _options(rental)).run("true")
                    return rental
                except PixkilnError as error:  # Its sshd may start before it has our key.
                    fault = str(error)
                    if not rental.handle:
                        (rental.folder / _HOST_KEYS).unlink(missing_ok=True)
        if time.time() > rental.began + target.start_seconds:
            break
        time.sleep(2)
        rental = read_rental(rental.id)
    raise UnreachableError(f"it was not ready in time ({fault})")


def rescue(rental: Rental) -> None:
    """Stop the ranks, and bring back the model or the checkpoint, if the server still answers."""
    handle = rental.handle
    if handle and not (rental.ended or rental.failed) and Path(handle["job"]).is_dir():
        ssh = ssh_launcher(rental.target.model_copy(update={"lost_seconds": 1}), rental)
        with suppress(PixkilnError, OSError):
            ssh.stop(handle)
            ssh.collect(handle)
