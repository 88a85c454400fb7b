"""A rented server as an SSH host. A stranger owns it, so it gets none of the user's credentials."""

import re
import time
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.targets.base import ShellTarget
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.config.targets.hosts import SshTarget
from pixkiln.tasks.jobs.backends.clore.api import NoAnswerError, Order
from pixkiln.tasks.jobs.backends.clore.ledger import Rental, read_rental
from pixkiln.tasks.jobs.backends.clore.orders import KEY_FILE, get_open_order
from pixkiln.tasks.jobs.backends.shell import Shell, UnreachableError
from pixkiln.tasks.jobs.backends.ssh import SshLauncher

_KNOWN_HOSTS_FILE = "known_hosts"
_UNTRUSTED_HOST_OPTIONS = (
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "GSSAPIAuthentication=no",
    "UpdateHostKeys=no",
)


def ssh_launcher(target: CloreTarget, rental: Rental | None = None) -> SshLauncher:
    """The launcher for a rental's server. Without a rental, it can only plan."""
    login = rental.login if rental else None
    shared_settings = target.model_dump(include={*ShellTarget.model_fields, "gpus"})
    settings = shared_settings | {
        "hosts": [{"login": login or "rented", "address": "127.0.0.1"}],
        "ssh_options": _ssh_arguments(rental) if rental else [],
        "start_seconds": target.lost_seconds,
        "exclusive_gpus": False,  # The server has no other job.
        "max_hours": 24 * 365,  # Only the budget limits the time.
    }
    return SshLauncher(SshTarget.model_validate(settings))


def _ssh_arguments(rental: Rental) -> list[str]:
    # The user's own configuration could send variables or offer keys, so it is not read.
    arguments = ["-F", "/dev/null", "-p", str(rental.port)]
    folder = str(rental.folder).replace("%", "%%")  # ssh expands % in these paths.
    options = [
        *_UNTRUSTED_HOST_OPTIONS,
        f'IdentityFile="{folder}/{KEY_FILE}"',
        f'UserKnownHostsFile="{folder}/{_KNOWN_HOSTS_FILE}"',
    ]
    for option in options:
        arguments += ["-o", option]
    return [*arguments, *rental.target.ssh_options]


def _ssh_address(order: Order) -> tuple[str, int] | None:
    """The login, and the public port that leads to port 22. None if the order has none yet."""
    ports = order.get("tcp_ports")
    if isinstance(ports, dict):
        ports = [f"{private}:{public}" for private, public in ports.items()]
    ssh_port = re.search(r"\b22:(\d{1,5})\b", str(ports))

    hosts = order.get("pub_cluster") or ""
    host = str(hosts[0] if isinstance(hosts, list) else hosts)
    if not ssh_port or not re.fullmatch(r"\w[\w.-]*", host):
        return None
    return f"root@{host}", int(ssh_port[1])


def wait_for_ssh(rental: Rental) -> Rental:
    """Wait until a login works, and return the rental with its address.

    Raises UnreachableError if the order, the budget or `start_seconds` ends first.
    """
    target = rental.target
    last_error = "its order has no address"
    while not rental.ended and rental.seconds_left > target.reserve_seconds:
        address = _current_address(rental)
        if address:
            login, port = address
            rental = rental.update(login=login, port=port)
            try:
                Shell(login, _ssh_arguments(rental)).run("true")
                return rental
            except PixkilnError as error:  # Its sshd may start before it has our key.
                last_error = str(error)
                if not rental.handle:  # The host key is pinned only once an attempt has started.
                    (rental.folder / _KNOWN_HOSTS_FILE).unlink(missing_ok=True)
        if time.time() > rental.began + target.start_seconds:
            break
        time.sleep(2)
        rental = read_rental(rental.id)
    raise UnreachableError(f"it was not ready in time ({last_error})")


def _current_address(rental: Rental) -> tuple[str, int] | None:
    """Ask Clore for the server's address. None if it has none yet, or if Clore does not answer."""
    try:
        order = get_open_order(rental)
    except NoAnswerError:
        return None
    if order is None:
        raise UnreachableError("its order ended before it was ready")
    return _ssh_address(order)


def rescue_results(rental: Rental) -> None:
    """Stop the ranks, and download the model or the checkpoint, if the server still answers."""
    handle = rental.handle
    if not handle or rental.ended or rental.failed or not Path(handle["job"]).is_dir():
        return
    short_timeout = rental.target.model_copy(update={"lost_seconds": 1})
    launcher = ssh_launcher(short_timeout, rental)
    with suppress(PixkilnError, OSError):
        launcher.stop(handle)
        launcher.collect(handle)
