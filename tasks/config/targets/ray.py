"""Ray targets, which predict and do not train."""

from typing import Literal

from pydantic import Field, field_validator

from pixkiln.tasks.config.targets.base import EnvVarName, SettingsTable, SingleLine


class RayTarget(SettingsTable):
    kind: Literal["ray"] = "ray"
    address: SingleLine = "auto"
    """The head node, as `HOST:PORT`. `auto` takes `RAY_ADDRESS`, or else the cluster that runs on
    the worker's machine."""
    actors: int | None = Field(default=None, ge=1)
    """Maximum number of scoring processes. By default, as many as fit when the run starts."""
    gpus: int | None = Field(default=None, ge=0, le=1)
    """GPUs for each actor: 0 or 1. By default 1 if the cluster has any."""
    cpus: int | None = Field(default=None, ge=1)
    """Cores for each actor. By default one, or a GPU's share of its node's cores."""
    env: dict[EnvVarName, str] = {}
    """Environment variables for the actors, such as `AWS_ENDPOINT_URL` or `PIXKILN_HOME`."""
    stall_seconds: float = Field(default=1800, gt=0)
    """A run fails if the cluster returns no rows for this long, as when all of it is in use."""

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str) -> str:
        if address != "auto":
            split_address(address)
        return address


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError. Ray would also take "local", and start a cluster of its own."""
    host, _, port = address.rpartition(":")
    if "/" in address or not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(
            "give the head node as HOST:PORT, such as head:6379, and run pixkiln on a node of the "
            "cluster. Ray Data works through neither ray:// nor http://."
        )
    return host.strip("[]"), int(port)
