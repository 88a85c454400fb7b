"""What all targets share."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pixkiln.model_zoo._errors import InputError

Line = Annotated[str, Field(pattern=r"^[^\n\r\x00]+$")]
Login = Annotated[str, Field(pattern=r"^\w[\w.@:/+-]*$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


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
    """Ranks per node, unless the run says."""
    env: dict[Variable, str] = {}
    """Variables for the ranks. A dry run shows them, so keep secrets out."""
    price_per_hour: float | None = Field(default=None, ge=0)
    """US dollars for one node, or one pod, for an hour. With it, runs report their cost."""

    def for_run(self, name: str, overrides: dict[str, Any]) -> Self:
        """This target with a run's own rental parameters, which only a rented target takes."""
        for key, value in overrides.items():
            if value:
                raise InputError(f'{key} is for renting, but "{name}" is not a Clore target.')
        return self


class LocalTarget(AnyTarget):
    kind: Literal["local"] = "local"


class RemoteTarget(AnyTarget):
    setup: list[Line] = []
    """Shell lines that run first, such as `module load` or `conda activate`."""
    python: Line = "python3"
    """The nodes' interpreter."""
    infiniband: bool = False
    """Set NCCL's variables for InfiniBand. `env` wins over them."""
    start_seconds: float = Field(default=120, gt=0)
    """How long to wait for a node that is absent."""
    reattach_seconds: float = Field(default=900, ge=5)
    """A job that no flow has followed for so long checkpoints and stops."""


class ShellTarget(RemoteTarget):
    folder: Line = ".pixkiln"
    """Where code, data and jobs are put. A relative path starts at the home folder."""
    ssh_options: list[Line] = []
    """More arguments for `ssh`, such as `["-F", "/etc/pixkiln/ssh_config"]`."""
