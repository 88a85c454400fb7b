"""The `[targets.NAME]` and `[clusters.NAME]` tables of `pixkiln.toml`."""

from ipaddress import IPv4Network
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Line = Annotated[str, Field(pattern=r"^[^\n\r\x00]+$")]
Login = Annotated[str, Field(pattern=r"^\w[\w.@:/+-]*$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class AnyTarget(Table):
    processes: int | None = Field(default=None, ge=1)
    """Ranks per node, unless the run says."""
    env: dict[Variable, str] = {}
    """Variables for the ranks. A dry run shows them, so keep secrets out."""


class LocalTarget(AnyTarget):
    kind: Literal["local"] = "local"


class RemoteTarget(AnyTarget):
    setup: list[Line] = []
    """Shell lines that run first, in the home folder, such as `module load` or `conda activate`."""
    python: Line = "python3"
    """The nodes' interpreter."""
    folder: Line = ".pixkiln"
    """Where code, data and jobs are put. A relative path starts at the home folder."""
    infiniband: bool = False
    """Set NCCL's variables for InfiniBand. `env` wins over them."""
    start_seconds: float = Field(default=120, gt=0)
    """How long to wait for a node that is absent."""
    reattach_seconds: float = Field(default=900, ge=5)
    """A job that no flow has followed for so long checkpoints and stops."""
    ssh_options: list[Line] = []
    """More arguments for `ssh`, such as `["-F", "/etc/pixkiln/ssh_config"]`."""


class Host(Table):
    login: Login
    address: Login | None = None


class SshTarget(RemoteTarget):
    kind: Literal["ssh"] = "ssh"
    hosts: list[Host] = []
    """What you would give `ssh`, or `{login = "...", address = "..."}` where the other nodes reach
    a host at a private address."""
    hostfile: Line | None = None
    """In place of `hosts`: a DeepSpeed hostfile, whose `slots` are the ranks per node."""
    gpus: int | None = Field(default=None, ge=0)
    """GPUs per node. By default the hosts are asked."""
    max_hours: float = Field(default=72, gt=0)
    """After so long, the nodes checkpoint and stop by themselves, and the run fails."""

    @model_validator(mode="before")
    @classmethod
    def _bare_logins(cls, table: dict[str, object]) -> dict[str, object]:
        if not isinstance(hosts := table.get("hosts", []), list):
            return table
        return table | {"hosts": [{"login": h} if isinstance(h, str) else h for h in hosts]}

    @model_validator(mode="after")
    def _one_list(self) -> Self:
        if bool(self.hosts) == bool(self.hostfile):
            raise ValueError("give either hosts or hostfile.")
        return self


class SlurmTarget(RemoteTarget):
    kind: Literal["slurm"] = "slurm"
    login: Login | None = None
    """The login node, as for `ssh`. Without it, the worker runs `sbatch` itself."""
    nodes: int = Field(default=1, ge=1)
    """Nodes, unless the run says."""
    gpus: int = Field(default=1, ge=0)
    """GPUs per node."""
    gpu_type: Line | None = None
    """As in `--gres=gpu:TYPE:N`."""
    cpus: int | None = Field(default=None, ge=1)
    """CPUs per node; by default two for each GPU."""
    memory: Line | None = None
    """Memory per node, such as `64G`."""
    time: Line | None = None
    """The time limit, in Slurm's form."""
    partition: Line | None = None
    """`--partition`"""
    account: Line | None = None
    """`--account`"""
    qos: Line | None = None
    """`--qos`"""
    constraint: Line | None = None
    """`--constraint`"""
    options: list[Line] = []
    """More arguments for `sbatch`, such as `["--exclusive"]`."""
    warning_seconds: int = Field(default=120, ge=1, le=65535)
    """How long before the time limit the job checkpoints and requeues itself."""
    poll_seconds: float = Field(default=10, gt=0)
    """Seconds between calls of `squeue`."""


Target = LocalTarget | SshTarget | SlurmTarget
KINDS: dict[str, type[Target]] = {"local": LocalTarget, "ssh": SshTarget, "slurm": SlurmTarget}


class Cluster(Table):
    location: Line
    """Such as `us-east1-a`."""
    instance_type: Line
    """Such as `a100-80gb-sxm-ib.8x`."""
    allowed_cidrs: list[IPv4Network] = Field(min_length=1)
    """The addresses from which SSH is let in. The worker's must be among them."""
    nodes: int = Field(default=2, ge=1)
    """The size at first. Afterwards only `--nodes` changes it."""
    image: Line = "ubuntu22.04-nvidia-sxm-docker:latest"
    """The nodes' image."""
    public_key: Line = "~/.ssh/id_ed25519.pub"
    """The file of the key that may log in."""
    disk_gib: int = Field(default=500, ge=1)
    """Each node's data disk."""
    infiniband: bool = True
    """Put the nodes in one InfiniBand partition."""
    module: Line | None = None
    """A folder with a Terraform module of your own, which has the same variables and outputs."""
    target: dict[str, object] = {}
    """Keys of an SSH target, such as `setup` and `python`."""
