"""The launcher for each kind of target."""

from pixkiln.tasks.config.targets import TRAINING_KINDS, Target
from pixkiln.tasks.config.targets.base import RemoteTarget
from pixkiln.tasks.jobs.backends.clore.launcher import CloreLauncher
from pixkiln.tasks.jobs.backends.kubernetes.launcher import KubernetesLauncher
from pixkiln.tasks.jobs.backends.local import LocalLauncher
from pixkiln.tasks.jobs.backends.slurm.launcher import SlurmLauncher
from pixkiln.tasks.jobs.backends.ssh import SshLauncher
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import Launcher

LAUNCHERS: dict[str, type[Launcher]] = {
    "local": LocalLauncher,
    "ssh": SshLauncher,
    "slurm": SlurmLauncher,
    "kubernetes": KubernetesLauncher,
    "clore": CloreLauncher,
}
_SHORT_START_SECONDS = 5


def launcher_for(target: Target) -> Launcher:
    """The launcher for new attempts. Raises InputError if the target cannot be used."""
    target.check_paths()
    return _launcher(target)


def _launcher(target: Target) -> Launcher:
    launcher = LAUNCHERS[target.kind](target)
    if isinstance(target, RemoteTarget):
        launcher.uses_infiniband = target.infiniband
    return launcher


def launcher_for_job(job: Job) -> Launcher:
    """The launcher for the target that the job last ran on, with a short connection timeout."""
    table = dict(job.record.target)
    if "start_seconds" in table:
        table["start_seconds"] = _SHORT_START_SECONDS
    target = TRAINING_KINDS[table["kind"]].model_validate(table)
    return _launcher(target)
