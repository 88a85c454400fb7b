"""The `runai` command that asks for the same pods as the manifests. Only a dry run shows it."""

import shlex

from pixkiln.model_zoo._node.pod import SCRATCH
from pixkiln.tasks._config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks._launch.backends.kubernetes.manifests import (
    BOOTSTRAP_CODE,
    claimed_volumes,
    secret_variables,
)


def runai_command(target: KubernetesTarget, name: str, nodes: int) -> str:
    """Written for version 2 of Run:ai's command line."""
    words = ["runai", "training"]
    if nodes > 1:
        workers = nodes - 1  # Run:ai's master is one of the nodes.
        words += ["pytorch", "submit", name, "--workers", str(workers)]
    else:
        words += ["submit", name]
    words += ["-p", str(target.project), "-i", target.image, "--large-shm"]
    words += _resource_flags(target)

    for volume in claimed_volumes(target):
        words += ["--existing-pvc", f"claimname={volume.claim},path={volume.path}"]
    words += ["--empty-dir-volume", f"name=scratch,path={SCRATCH}"]
    for variable, value in target.env.items():
        words += ["-e", f"{variable}={value}"]
    for variable, source in secret_variables(target, name).items():
        words += ["--env-secret", f"{variable}={source.name},key={source.key}"]
    for toleration in target.tolerations:
        words += ["--toleration", _format_toleration(toleration)]

    words += ["--command", "--", target.python, "-c", BOOTSTRAP_CODE]
    return shlex.join(words)


def _resource_flags(target: KubernetesTarget) -> list[str]:
    request_type = "portion" if target.gpu_fraction else "memory"
    values = {
        "--gpu-devices-request": target.gpus,
        "--gpu-request-type": request_type if target.shares_gpus else None,
        "--gpu-portion-request": target.gpu_fraction,
        "--gpu-memory-request": target.gpu_memory,
        "--cpu-core-request": target.cpu,
        "--cpu-memory-request": target.memory,
        "--working-dir": target.working_dir,
    }
    words = []
    for flag, value in values.items():
        if value:
            words += [flag, str(value)]
    return words


def _format_toleration(toleration: dict[str, str | int]) -> str:
    fields = []
    for key, value in toleration.items():
        runai_key = key.replace("tolerationSeconds", "seconds")
        fields.append(f"{runai_key}={value}")
    return ",".join(fields)
