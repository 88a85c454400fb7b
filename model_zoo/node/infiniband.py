"""A node's RDMA ports. An adapter named mlx5_N can be InfiniBand or Ethernet."""

from pathlib import Path

Port = dict[str, str]
"""A port's `adapter`, `number`, `link_layer`, `state` and `rate`."""

_SYSFS = Path("/sys/class/infiniband")


def rdma_ports(root: Path = _SYSFS) -> list[Port]:
    ports = []
    for folder in sorted(root.glob("*/ports/*")):
        port = {"adapter": folder.parent.parent.name, "number": folder.name}
        for key in ("link_layer", "state", "rate"):
            port[key] = _read(folder / key)
        ports.append(port)
    return ports


def is_active(port: Port) -> bool:
    return "ACTIVE" in port["state"]


def is_infiniband(port: Port) -> bool:
    return port["link_layer"] == "InfiniBand"


def nccl_variables(ports: list[Port]) -> dict[str, str]:
    """Limit NCCL to the active InfiniBand ports. With none, as with RoCE, NCCL chooses."""
    usable = [port for port in ports if is_infiniband(port) and is_active(port)]
    names = ",".join(f"{port['adapter']}:{port['number']}" for port in usable)
    return {"NCCL_IB_HCA": f"={names}"} if usable else {}  # Without "=", a name is a prefix.


def selected_by(hca: str, ports: list[Port]) -> list[Port]:
    """The ports that NCCL may use with this value of NCCL_IB_HCA."""
    is_exclusion = hca.startswith("^")
    hca = hca.removeprefix("^")
    is_exact = hca.startswith("=")
    entries = [entry for entry in hca.removeprefix("=").split(",") if entry]
    if not entries:
        return ports

    def is_listed(port: Port) -> bool:
        return any(_matches(entry, port, is_exact=is_exact) for entry in entries)

    return [port for port in ports if is_listed(port) != is_exclusion]


def _matches(entry: str, port: Port, *, is_exact: bool) -> bool:
    name, _, number = entry.partition(":")
    has_name = port["adapter"] == name if is_exact else port["adapter"].startswith(name)
    return has_name and number in ("", port["number"])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # Some drivers refuse to give the rate of a port that is down.
        return ""
