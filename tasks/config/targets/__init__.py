"""The `[targets.NAME]` and `[clusters.NAME]` tables of `pixkiln.toml`."""

from pixkiln.tasks.config.targets.base import LocalTarget
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.config.targets.hosts import SlurmTarget, SshTarget
from pixkiln.tasks.config.targets.kubernetes import KubernetesTarget

Target = LocalTarget | SshTarget | SlurmTarget | KubernetesTarget | CloreTarget
KINDS: dict[str, type[Target]] = {
    "local": LocalTarget,
    "ssh": SshTarget,
    "slurm": SlurmTarget,
    "kubernetes": KubernetesTarget,
    "clore": CloreTarget,
}
