"""The settings that several kinds of target share."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pixkiln.model_zoo.errors import InputError

SingleLine = Annotated[str, Field(pattern=r"^[^\n\r\x00]+$")]
Login = Annotated[str, Field(pattern=r"^\w[\w.@:/+-]*$")]
EnvVarName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_SHELL_EXPANSION = re.compile(r"\$(\w+|\{[^}]*.?)|^~(?!/)[^/]*")


class SettingsTable(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class AnyTarget(SettingsTable):
    processes: int | None = Field(default=None, ge=1)
    """Training processes (ranks) per node. A run can override it."""
    env: dict[EnvVarName, str] = {}
    """Environment variables for the ranks. A dry run prints them, so keep secrets out."""
    price_per_hour: float | None = Field(default=None, ge=0)
    """US dollars an hour for one node or pod. If it is set, runs report their cost."""

    def for_run(self, name: str, overrides: dict[str, Any]) -> Self:
        """Apply a run's rental parameters. A target that is not rented refuses them."""
        for key, value in overrides.items():
            if value:
                raise InputError(
                    f'{key} applies only to rented servers, but "{name}" is not a Clore target.'
                )
        return self

    def check_paths(self) -> None:
        """Refuse a path that only a shell could complete. It would be taken literally.

        This is no validator, because the other targets and this one's old jobs must stay usable.
        """
        for key in ("folder", "python", "working_dir"):
            path = getattr(self, key, None) or ""
            expansion = _SHELL_EXPANSION.search(path)
            if expansion:
                raise InputError(
                    f'The target\'s {key} is "{path}", but {expansion[0]} is not expanded there. '
                    "Write the full path in pixkiln.toml."
                )


class LocalTarget(AnyTarget):
    kind: Literal["local"] = "local"


class RemoteTarget(AnyTarget):
    setup: list[SingleLine] = []
    """Shell lines that run first, such as `module load` or `conda activate`."""
    python: SingleLine = "python3"
    """The Python interpreter on the nodes."""
    infiniband: bool = False
    """Point NCCL at each node's InfiniBand ports. `env` and `setup` override its variables."""
    start_seconds: float = Field(default=120, gt=0)
    """How long to wait for all nodes to join."""
    reattach_seconds: float = Field(default=900, ge=5)
    """A job that no flow run has monitored for this long saves a checkpoint and stops."""


class ShellTarget(RemoteTarget):
    folder: SingleLine = ".pixkiln"
    """The remote folder for code, data and jobs. A relative path starts at the home folder.
    A variable such as `$SCRATCH` is refused."""
    ssh_options: list[SingleLine] = []
    """Extra arguments for `ssh`, such as `["-F", "/etc/pixkiln/ssh_config"]`. They override
    pixkiln's defaults."""
