"""The rendezvous before torchrun starts: every other node connects to the first.

torchrun's own rendezvous cannot say which node is missing, and it trusts host names that may
resolve only locally. Here the addresses and interfaces come from connections that work.
"""

import fcntl
import ipaddress
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from .network import interface_variables

_SIOCGIFADDR = 0x8915
"""Linux's ioctl request for the address of a network interface."""
_POLL_SECONDS = 0.25
_CONNECT_SECONDS = 2
_HINT = "Check that each node runs, and that its address and firewall let the others reach it."


class RendezvousTimeoutError(Exception):
    """A node did not connect or answer in time."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    port: int
    token: str
    """The same on all nodes of an attempt. A connection that does not send it is ignored."""
    timeout_seconds: float
    should_continue: Callable[[], bool]


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    environment: dict[str, str]
    """Environment variables for torchrun and the ranks."""
    connections: list[socket.socket]
    """Each one closes when the node at its other end stops."""


def listening_address(first_address: str, neighbour: str) -> str:
    """The first node's own address on the nodes' network. The others call it `first_address`.

    That may be a name that means loopback here, or a router's public address. The route to
    `neighbour`, an address on the same network, then decides. If that is unknown too, the result is
    empty, which stands for every interface.
    """
    first = _resolve(first_address)
    if first and not _is_loopback(first) and _is_own(first):
        return first
    source = _source_address(neighbour)
    if source and not _is_loopback(source):
        return source
    is_one_machine = source or first_address in (first, "localhost")
    return first if first and _is_loopback(first) and is_one_machine else ""


def _resolve(name: str) -> str | None:
    try:
        return socket.gethostbyname(name) if name else None
    except (OSError, UnicodeError):
        return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_own(address: str) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind((address, 0))
        return True
    return False


def _source_address(destination: str) -> str | None:
    """The address that packets to `destination` would come from. None is sent."""
    address = _resolve(destination)
    if address:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return str(probe.getsockname()[0])
    return None


def host(names: list[str], address: str, settings: Settings) -> Rendezvous | None:
    """Run on the first node. Return None if the attempt is stopped before all nodes connect."""
    connections = _accept_all(names, address, settings)
    if connections is None:
        return None
    master_address = connections[-1].getsockname()[0]
    with socket.socket() as probe:
        probe.bind((master_address, 0))  # The system picks a free port for torchrun.
        master_port = probe.getsockname()[1]
    for connection in connections:
        connection.sendall(f"{master_port}\n".encode())
    return _complete(0, master_address, master_port, connections)


def join(node: int, first_address: str, settings: Settings) -> Rendezvous | None:
    """Run on every other node. Return None if the attempt is stopped or the first node gives up."""
    deadline = time.monotonic() + settings.timeout_seconds
    connection = _connect(first_address, deadline, settings)
    if connection is None:
        return None
    connection.sendall(f"{_greeting(node, settings)}\n".encode())
    # The first node replies only when all nodes have connected, so it gets more time.
    reply_deadline = deadline + settings.timeout_seconds
    while settings.should_continue() and time.monotonic() < reply_deadline:
        try:
            reply = _read_line(connection, _POLL_SECONDS)
        except TimeoutError:
            continue
        if not reply:  # The first node gave up, and it reports the reason.
            return None
        master_address = connection.getpeername()[0]
        return _complete(node, master_address, int(reply), [connection])
    return None


def _greeting(node: int, settings: Settings) -> str:
    return f"{settings.token} {node}"


def _accept_all(names: list[str], address: str, settings: Settings) -> list[socket.socket] | None:
    """Wait for a connection from each node but the first."""
    expected = {_greeting(node, settings): names[node] for node in range(1, len(names))}
    connections: dict[str, socket.socket] = {}
    deadline = time.monotonic() + settings.timeout_seconds
    with socket.create_server((address, settings.port), backlog=len(names)) as listener:
        listener.settimeout(_POLL_SECONDS)
        while len(connections) < len(expected):
            if not settings.should_continue():
                return None
            if time.monotonic() > deadline:
                missing = [name for line, name in expected.items() if line not in connections]
                raise RendezvousTimeoutError(
                    f"no connection from {', '.join(missing)} on port {settings.port} of "
                    f"{address or 'any address'} in {settings.timeout_seconds:g} s. {_HINT}"
                )
            with suppress(OSError):
                connection, _ = listener.accept()
                line = _read_line(connection, _CONNECT_SECONDS)
                if line in expected:
                    connections[line] = connection
    return list(connections.values())


def _connect(address: str, deadline: float, settings: Settings) -> socket.socket | None:
    while settings.should_continue():
        try:
            return socket.create_connection((address, settings.port), _CONNECT_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RendezvousTimeoutError(
                    f"no answer from {address} on port {settings.port} "
                    f"in {settings.timeout_seconds:g} s ({error}). {_HINT}"
                ) from None
            time.sleep(_POLL_SECONDS)
    return None


def _read_line(connection: socket.socket, timeout_seconds: float) -> str:
    connection.settimeout(timeout_seconds)
    return connection.recv(256).decode(errors="replace").strip()


def _complete(
    node: int, master_address: str, master_port: int, connections: list[socket.socket]
) -> Rendezvous:
    for connection in connections:
        _enable_keepalive(connection)
    environment = {  # torchrun reads each of its options from a variable that starts with PET_.
        "PET_NODE_RANK": str(node),
        "PET_MASTER_ADDR": master_address,
        "PET_MASTER_PORT": str(master_port),
    }
    interface = _interface_of(connections[0])
    if interface is not None:
        environment |= interface_variables(interface)
    return Rendezvous(environment=environment, connections=connections)


def _enable_keepalive(connection: socket.socket) -> None:
    """A node that loses power does not close its connections. This detects that in 22 seconds."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)


def _interface_of(connection: socket.socket) -> str | None:
    """The name of the network interface that has the connection's local address."""
    interface = None
    for _, name in socket.if_nameindex():
        with suppress(OSError):  # Not every interface has an address.
            reply = fcntl.ioctl(connection, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            address = socket.inet_ntoa(reply[20:24])
            if address == connection.getsockname()[0]:
                interface = name
    return interface
