"""Hosts that are reached by a shell: SSH and Slurm targets, and the clusters that make hosts."""

from ipaddress import IPv4Network
from typing import Literal, Self

from pydantic import Field, model_validator

from pixkiln.tasks._config.targets.base import Line, Login, SettingsTable, ShellTarget


class Host(SettingsTable):
    login: Login
    address: Login | None = None


class SshTarget(ShellTarget):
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


class SlurmTarget(ShellTarget):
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


class Cluster(SettingsTable):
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
