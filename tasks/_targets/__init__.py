"""The `[targets.NAME]` and `[clusters.NAME]` tables of `pixkiln.toml`."""

from pixkiln.tasks._targets.base import LocalTarget
from pixkiln.tasks._targets.clore import CloreTarget
from pixkiln.tasks._targets.hosts import SlurmTarget, SshTarget
from pixkiln.tasks._targets.kubernetes import KubernetesTarget

Target = LocalTarget | SshTarget | SlurmTarget | KubernetesTarget | CloreTarget
KINDS: dict[str, type[Target]] = {
    "local": LocalTarget,
    "ssh": SshTarget,
    "slurm": SlurmTarget,
    "kubernetes": KubernetesTarget,
    "clore": CloreTarget,
}
