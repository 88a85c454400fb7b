"""The `[targets.NAME]` and `[clusters.NAME]` tables of `pixkiln.toml`."""

from pixkiln.tasks.config.targets.base import LocalTarget
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.config.targets.hosts import SlurmTarget, SshTarget
from pixkiln.tasks.config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks.config.targets.ray import RayTarget

Target = LocalTarget | SshTarget | SlurmTarget | KubernetesTarget | CloreTarget
"""A target that trains."""
TRAINING_KINDS: dict[str, type[Target]] = {
    "local": LocalTarget,
    "ssh": SshTarget,
    "slurm": SlurmTarget,
    "kubernetes": KubernetesTarget,
    "clore": CloreTarget,
}
KINDS: dict[str, type[Target | RayTarget]] = {**TRAINING_KINDS, "ray": RayTarget}
