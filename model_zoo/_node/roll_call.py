"""Before torchrun starts, every node reports to the first.

torchrun's own rendezvous cannot say which node is missing, and trusts host names that may resolve
only locally. Here the addresses and interfaces come from connections that are known to work.
"""

import fcntl
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_HINT = "Check that each node runs, and that its address and firewall let the others reach it."


class AbsentError(Exception):
    """A node did not come in time."""


class Meeting(NamedTuple):
    variables: dict[str, str]
    """For torchrun and the ranks."""
    links: list[socket.socket]
    """Each closes when the node at its other end stops."""


def call(
    names: list[str], port: int, token: str, seconds: float, wanted: Callable[[], bool]
) -> Meeting | None:
    """On the first node. None if the attempt is no longer wanted."""
    links: dict[str, socket.socket] = {}
    expected = {f"{token} {number}": name for number, name in enumerate(names) if number}
    deadline = time.monotonic() + seconds
    with socket.create_server(("", port), backlog=len(names)) as listener:
        listener.settimeout(0.25)
        while absent := [name for line, name in expected.items() if line not in links]:
            if not wanted():
                return None
            if time.monotonic() > deadline:
                raise AbsentError(
                    f"no word from {', '.join(absent)} on port {port} in {seconds:g} s. {_HINT}"
                )
            with suppress(OSError):
                link, _ = listener.accept()
                if (line := _read_line(link, 2)) in expected:
                    links[line] = link
    with socket.create_server(("", 0)) as probe:
        store_port = probe.getsockname()[1]
    for link in links.values():
        link.sendall(f"{store_port}\n".encode())
    return _meeting(0, link.getsockname()[0], store_port, list(links.values()))


def answer(
    number: int, first: str, port: int, token: str, seconds: float, wanted: Callable[[], bool]
) -> Meeting | None:
    """On every other node."""
    deadline = time.monotonic() + seconds
    while wanted():
        try:
            link = socket.create_connection((first, port), 2)
        except OSError as error:
            if time.monotonic() > deadline:
                raise AbsentError(
                    f"no answer from {first} on port {port} in {seconds:g} s ({error}). {_HINT}"
                ) from None
            time.sleep(0.25)
            continue
        link.sendall(f"{token} {number}\n".encode())
        while wanted() and time.monotonic() < deadline + seconds:
            with suppress(TimeoutError):
                reply = _read_line(link, 0.25)  # Empty if the first node gave up; it says why.
                return (
                    _meeting(number, link.getpeername()[0], int(reply), [link]) if reply else None
                )
        break
    return None


def _read_line(link: socket.socket, seconds: float) -> str:
    link.settimeout(seconds)
    return link.recv(256).decode(errors="replace").strip()


def _meeting(number: int, first: str, port: int, links: list[socket.socket]) -> Meeting:
    variables = {
        "PET_NODE_RANK": str(number),
        "PET_MASTER_ADDR": first,
        "PET_MASTER_PORT": str(port),
    }
    for link in links:  # A node that loses its power closes nothing. This notices in 22 s.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)
    for _, name in socket.if_nameindex():
        with suppress(OSError):
            reply = fcntl.ioctl(
                links[0], _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode())
            )
            if socket.inet_ntoa(reply[20:24]) == links[0].getsockname()[0]:
                variables |= {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return Meeting(variables, links)
