"""The objects of one attempt, and the `runai` command that would make its like. Pure."""

import math
import re
import shlex
from typing import Any

from pixkiln.model_zoo._node.pod import CODE_VARIABLE, LINKS_VARIABLE, SCRATCH
from pixkiln.tasks._config.targets.kubernetes import KubernetesTarget, SecretKey, Volume
from pixkiln.tasks._launch.jobs import Job

Manifest = dict[str, Any]
LABEL, SHARED_PATH = "pixkiln/attempt", "/mnt/pixkiln"
_SCHEDULERS = {
    "runai": ("runai-scheduler", "runai/queue"),
    "kai": ("kai-scheduler", "kai.scheduler/queue"),
}
_BOOT = (
    "import os, runpy, sys, urllib.request as web; "
    f"sys.path.insert(0, web.urlretrieve(os.environ['{CODE_VARIABLE}'], '{SCRATCH}/boot.zip')[0]); "
    "runpy.run_module('pixkiln.model_zoo._node.pod', run_name='__main__')"
)
_GRACE_SECONDS, _KEPT_SECONDS = 60, 86400


def object_name(job: Job) -> str:
    """With a pod's index, it must fit the 63 characters of a host name."""
    words = re.sub(r"[^a-z0-9]+", "-", job.id.lower())[:28].strip("-")
    return f"pixkiln-{words}-{job.record.key[:8]}-{job.record.attempts}"


def secret(name: str, links: dict[str, str]) -> Manifest:
    """Presigned links open the bucket to whoever has them, so no Job shows them."""
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _named(name), "stringData": links}


def service(name: str) -> Manifest:
    spec = {"clusterIP": "None", "selector": {LABEL: name}, "publishNotReadyAddresses": True}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _named(name), "spec": spec}


def job(target: KubernetesTarget, name: str, nodes: int) -> Manifest:
    metadata, pod = _named(name), {"labels": {LABEL: name}, "annotations": {}}
    spec = _pod(target, name)
    if target.scheduler:
        spec["schedulerName"], queue = _SCHEDULERS[target.scheduler]
        metadata["labels"][queue] = pod["labels"][queue] = str(target.project)
        if target.gang and nodes > 1:
            metadata["annotations"] = {"kai.scheduler/batch-min-member": str(nodes)}
    if target.gpu_fraction:
        pod["annotations"]["gpu-fraction"] = f"{target.gpu_fraction:g}"
        if target.gpus > 1:
            pod["annotations"]["gpu-fraction-num-devices"] = str(target.gpus)
    evicted = {"type": "DisruptionTarget", "status": "True"}
    disrupted = {"action": "FailJob", "onPodConditions": [evicted]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            # Ranks can only start again all together, so each attempt is a Job of its own.
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [disrupted]},  # The Job then tells of a pod that is gone.
            "activeDeadlineSeconds": math.ceil(3600 * target.max_hours),
            "ttlSecondsAfterFinished": _KEPT_SECONDS,  # For a Job whose flow has died.
            "template": {"metadata": pod, "spec": spec},
        },
    }


def _named(name: str) -> Manifest:
    return {"name": name, "labels": {LABEL: name}}


def _claims(target: KubernetesTarget) -> list[Volume]:
    shared = [Volume(claim=target.claim, path=SHARED_PATH)] if target.claim else []
    return [*shared, *target.volumes]


def _secrets(target: KubernetesTarget, name: str) -> dict[str, SecretKey]:
    links = {key: SecretKey(name=name, key=key) for key in (CODE_VARIABLE, LINKS_VARIABLE)}
    return target.secrets | links


def _pod(target: KubernetesTarget, name: str) -> Manifest:
    volumes: dict[str, Manifest] = {
        "scratch": {"emptyDir": {}},
        "shm": {"emptyDir": {"medium": "Memory", "sizeLimit": target.shared_memory}},
    }
    mounts: list[Manifest] = [
        {"name": "scratch", "mountPath": SCRATCH},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    claims = list(dict.fromkeys(volume.claim for volume in _claims(target)))
    for volume in _claims(target):  # A claim that is listed twice would never be mounted.
        key = f"claim-{claims.index(volume.claim)}"
        volumes[key] = {"persistentVolumeClaim": {"claimName": volume.claim}}
        mounts.append({"name": key, "mountPath": volume.path, "readOnly": volume.read_only})
    # Kubernetes would expand $(NAME).
    plain = [{"name": key, "value": text.replace("$", "$$")} for key, text in target.env.items()]
    hidden = [
        {"name": key, "valueFrom": {"secretKeyRef": source.model_dump()}}
        for key, source in _secrets(target, name).items()
    ]
    whole_gpus = 0 if target.gpu_fraction else target.gpus
    container = {
        "name": "trainer",
        "image": target.image,
        "command": [target.python, "-c", _BOOT],
        "workingDir": target.working_dir,
        "env": [*plain, *hidden],
        "resources": {
            "requests": _set({"cpu": target.cpu, "memory": target.memory}),
            "limits": _set({"memory": target.memory, "nvidia.com/gpu": whole_gpus}),
        },
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "automountServiceAccountToken": False,
        **_set({"nodeSelector": target.node_selector, "tolerations": target.tolerations}),
        **target.pod,
        "restartPolicy": "Never",
        "subdomain": name,
        "containers": [_set(container)],
        "volumes": [{"name": key, **source} for key, source in volumes.items()],
    }


def _set(values: Manifest) -> Manifest:
    return {key: value for key, value in values.items() if value}


def runai_command(target: KubernetesTarget, name: str, nodes: int) -> str:
    """For version 2 of the command line. Its master is one of the nodes."""
    kind = ["pytorch", "submit", name, "--workers", nodes - 1] if nodes > 1 else ["submit", name]
    words = ["runai", "training", *kind, "-p", target.project, "-i", target.image, "--large-shm"]
    flags = {
        "--gpu-devices-request": target.gpus,
        "--gpu-request-type": target.gpu_fraction and "portion",
        "--gpu-portion-request": target.gpu_fraction,
        "--cpu-core-request": target.cpu,
        "--cpu-memory-request": target.memory,
        "--working-dir": target.working_dir,
    }
    repeated = {
        "--existing-pvc": [f"claimname={v.claim},path={v.path}" for v in _claims(target)],
        "--empty-dir-volume": [f"name=scratch,path={SCRATCH}"],
        "-e": [f"{key}={value}" for key, value in target.env.items()],
        "--env-secret": [f"{k}={s.name},key={s.key}" for k, s in _secrets(target, name).items()],
        "--toleration": [
            ",".join(f"{key.replace('tolerationS', 's')}={value}" for key, value in each.items())
            for each in target.tolerations
        ],
    }
    words += [word for flag in _set(flags).items() for word in flag]
    words += [word for flag, all_ in repeated.items() for value in all_ for word in (flag, value)]
    return shlex.join(map(str, [*words, "--command", "--", target.python, "-c", _BOOT]))
