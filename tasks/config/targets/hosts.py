"""SSH and Slurm targets, and the cloud clusters that become SSH targets."""

from ipaddress import IPv4Network
from typing import Literal, Self

from pydantic import Field, model_validator

from pixkiln.tasks.config.targets.base import Login, SettingsTable, ShellTarget, SingleLine


class Host(SettingsTable):
    login: Login
    address: Login | None = None


class SshTarget(ShellTarget):
    kind: Literal["ssh"] = "ssh"
    hosts: list[Host] = []
    """Each host as you would pass it to `ssh`, or as `{login = "...", address = "..."}` if the
    other nodes reach it at a private address."""
    hostfile: SingleLine | None = None
    """Instead of `hosts`: a DeepSpeed hostfile, whose `slots` are the ranks per node."""
    gpus: int | None = Field(default=None, ge=0)
    """GPUs per node. By default they are detected on the hosts."""
    exclusive_gpus: bool = True
    """Give each job its own GPUs. A job waits while other pixkiln jobs use them."""
    max_hours: float = Field(default=72, gt=0)
    """Time limit. After it, the nodes save a checkpoint and stop, and the run fails."""

    @model_validator(mode="before")
    @classmethod
    def _expand_plain_logins(cls, table: dict[str, object]) -> dict[str, object]:
        hosts = table.get("hosts", [])
        if not isinstance(hosts, list):
            return table
        expanded = [{"login": host} if isinstance(host, str) else host for host in hosts]
        return table | {"hosts": expanded}

    @model_validator(mode="after")
    def _check_hosts_or_hostfile(self) -> Self:
        if bool(self.hosts) == bool(self.hostfile):
            raise ValueError("give either hosts or hostfile.")
        return self


class SlurmTarget(ShellTarget):
    kind: Literal["slurm"] = "slurm"
    login: Login | None = None
    """The login node, as you would pass it to `ssh`. If unset, the worker runs `sbatch` itself."""
    nodes: int = Field(default=1, ge=1)
    """Number of nodes. A run can override it."""
    gpus: int = Field(default=1, ge=0)
    """GPUs per node. `--gpus-per-node` or `--gres=gpu:N` in `options` overrides it."""
    gpu_type: SingleLine | None = None
    """As in `--gres=gpu:TYPE:N`."""
    cpus: int | None = Field(default=None, ge=1)
    """CPUs per node; by default two for each GPU."""
    memory: SingleLine | None = None
    """Memory per node, such as `64G`."""
    time: SingleLine | None = None
    """The time limit, in the format of `sbatch --time`."""
    partition: SingleLine | None = None
    """`--partition`"""
    account: SingleLine | None = None
    """`--account`"""
    qos: SingleLine | None = None
    """`--qos`"""
    constraint: SingleLine | None = None
    """`--constraint`"""
    options: list[SingleLine] = []
    """Extra arguments for `sbatch`, such as `["--exclusive"]`."""
    warning_seconds: int = Field(default=120, ge=1, le=65535)
    """How long before the time limit the job checkpoints and requeues itself."""
    poll_seconds: float = Field(default=10, gt=0)
    """Seconds between calls of `squeue`."""


class Cluster(SettingsTable):
    location: SingleLine
    """The cloud location, such as `us-east1-a`."""
    instance_type: SingleLine
    """The instance type, such as `a100-80gb-sxm-ib.8x`."""
    allowed_cidrs: list[IPv4Network] = Field(min_length=1)
    """The address ranges that may connect by SSH. They must include the worker's address."""
    nodes: int = Field(default=2, ge=1)
    """Initial number of nodes. Afterwards only `--nodes` changes it."""
    image: SingleLine = "ubuntu22.04-nvidia-sxm-docker:latest"
    """The nodes' machine image."""
    public_key: SingleLine = "~/.ssh/id_ed25519.pub"
    """The SSH public key file that may log in."""
    disk_gib: int = Field(default=500, ge=1)
    """Size of each node's data disk."""
    infiniband: bool = True
    """Put the nodes in one InfiniBand partition."""
    module: SingleLine | None = None
    """A folder with a Terraform module of your own, which has the same variables and outputs."""
    target: dict[str, object] = {}
    """Settings of an SSH target, such as `setup` and `python`."""
