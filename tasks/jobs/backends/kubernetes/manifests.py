"""Pure functions that build an attempt's Kubernetes objects, and the equivalent `runai` command.

Only a dry run shows the `runai` command.
"""

import math
import re
import shlex
from typing import Any, NamedTuple

from pixkiln.model_zoo.node.pod import CODE_VARIABLE, LINKS_VARIABLE, SCRATCH
from pixkiln.tasks.config.targets.kubernetes import (
    CONTAINER_NAME,
    KubernetesTarget,
    SecretKey,
    Volume,
)
from pixkiln.tasks.jobs.jobs import Job

Manifest = dict[str, Any]

ATTEMPT_LABEL = "pixkiln/attempt"
"""Every object of an attempt has this label. Its value is the attempt's `object_name`."""
SHARED_PATH = "/mnt/pixkiln"
"""Where a pod mounts the volume that it shares with the worker."""
BOOTSTRAP_CODE = (
    "import os, runpy, sys, urllib.request as web; "
    f"sys.path.insert(0, web.urlretrieve(os.environ['{CODE_VARIABLE}'], '{SCRATCH}/boot.zip')[0]); "
    "runpy.run_module('pixkiln.model_zoo.node.pod', run_name='__main__')"
)
"""A pod's command. It downloads pixkiln's code, so the image does not need to have pixkiln."""

_TERMINATION_GRACE_SECONDS = 60
_FINISHED_JOB_TTL_SECONDS = 86400
_UNIT_BYTES = {"M": 10**6, "G": 10**9, "Mi": 2**20, "Gi": 2**30}


class _Scheduler(NamedTuple):
    name: str
    queue_label: str


_SCHEDULERS = {
    "runai": _Scheduler("runai-scheduler", "runai/queue"),
    "kai": _Scheduler("kai-scheduler", "kai.scheduler/queue"),
}


def object_name(job: Job) -> str:
    """The name of the attempt's objects. With a pod's index, it fits a 63-character host name."""
    slug = re.sub(r"[^a-z0-9]+", "-", job.id.lower())[:28].strip("-")
    return f"pixkiln-{slug}-{job.record.key[:8]}-{job.record.attempts}"


def secret(name: str, links: dict[str, str]) -> Manifest:
    """Anyone who has a presigned link can use it, so links go in a Secret and never in the Job."""
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _metadata(name), "stringData": links}


def service(name: str) -> Manifest:
    """A headless Service, which gives each pod a DNS name."""
    spec = {
        "clusterIP": "None",
        "selector": {ATTEMPT_LABEL: name},
        "publishNotReadyAddresses": True,
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(name), "spec": spec}


def job(target: KubernetesTarget, name: str, nodes: int) -> Manifest:
    """An Indexed Job with one pod for each node."""
    metadata = _metadata(name)
    pod_labels = {ATTEMPT_LABEL: name}
    pod_spec = _pod_spec(target, name)
    if target.scheduler:
        scheduler = _SCHEDULERS[target.scheduler]
        pod_spec["schedulerName"] = scheduler.name
        pod_labels[scheduler.queue_label] = str(target.project)
        metadata["labels"][scheduler.queue_label] = str(target.project)
        if target.gang and nodes > 1:
            metadata["annotations"] = {"kai.scheduler/batch-min-member": str(nodes)}
    pod_metadata = {"labels": pod_labels, "annotations": _gpu_sharing_annotations(target)}

    # With this rule, the Job still reports an eviction after the pod itself is gone.
    fail_on_eviction = {
        "action": "FailJob",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            # Ranks can only restart all together, so each attempt is a Job of its own.
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [fail_on_eviction]},
            "activeDeadlineSeconds": math.ceil(3600 * target.max_hours),
            # This removes a Job whose flow has died.
            "ttlSecondsAfterFinished": _FINISHED_JOB_TTL_SECONDS,
            "template": {"metadata": pod_metadata, "spec": pod_spec},
        },
    }


def with_owner(manifest: Manifest, created_job: Manifest) -> Manifest:
    """A copy of `manifest` that is owned by a Job, as the server returned that Job."""
    owner = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": created_job["metadata"]["name"],
        "uid": created_job["metadata"]["uid"],
    }
    metadata = manifest["metadata"] | {"ownerReferences": [owner]}
    return manifest | {"metadata": metadata}


def claimed_volumes(target: KubernetesTarget) -> list[Volume]:
    """The volume that is shared with the worker, if there is one, and the user's own volumes."""
    if not target.claim:
        return list(target.volumes)
    return [Volume(claim=target.claim, path=SHARED_PATH), *target.volumes]


def claims_of(job_manifest: Manifest) -> list[str]:
    """The volume claims that a Job's pods mount, including those of the user's template."""
    volumes = job_manifest["spec"]["template"]["spec"].get("volumes") or ()
    claims = [volume.get("persistentVolumeClaim") or {} for volume in volumes]
    return [claim["claimName"] for claim in claims if claim.get("claimName")]


def secret_variables(target: KubernetesTarget, name: str) -> dict[str, SecretKey]:
    """The environment variables that come from Secrets: the user's own, and the attempt's links."""
    links = {key: SecretKey(name=name, key=key) for key in (CODE_VARIABLE, LINKS_VARIABLE)}
    return target.secrets | links


def _metadata(name: str) -> Manifest:
    return {"name": name, "labels": {ATTEMPT_LABEL: name}}


def _gpu_sharing_annotations(target: KubernetesTarget) -> dict[str, str]:
    annotations = {}
    if target.gpu_fraction:
        annotations["gpu-fraction"] = f"{target.gpu_fraction:g}"
    if target.gpu_memory:
        annotations["gpu-memory"] = str(_mebibytes(target.gpu_memory))
    if target.shares_gpus and target.gpus > 1:
        annotations["gpu-fraction-num-devices"] = str(target.gpus)
    return annotations


def _mebibytes(quantity: str) -> int:
    number = quantity.rstrip("MGi")
    unit_bytes = _UNIT_BYTES[quantity.removeprefix(number)]
    return math.ceil(float(number) * unit_bytes / _UNIT_BYTES["Mi"])


def _pod_spec(target: KubernetesTarget, name: str) -> Manifest:
    volumes, mounts = _volumes_and_mounts(target)
    whole_gpus = 0 if target.shares_gpus else target.gpus
    container = {
        "name": CONTAINER_NAME,
        "image": target.image,
        "command": [target.python, "-c", BOOTSTRAP_CODE],
        "workingDir": target.working_dir,
        "env": _environment(target, name),
        "resources": {
            "requests": _drop_empty({"cpu": target.cpu, "memory": target.memory}),
            "limits": _drop_empty({"memory": target.memory, "nvidia.com/gpu": whole_gpus}),
        },
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "terminationGracePeriodSeconds": _TERMINATION_GRACE_SECONDS,
        "automountServiceAccountToken": False,
        **_drop_empty({"nodeSelector": target.node_selector, "tolerations": target.tolerations}),
        # The user's keys override those above, but not those below. See also template.py.
        **target.pod,
        "restartPolicy": "Never",
        "subdomain": name,
        "containers": [_drop_empty(container)],
        "volumes": volumes,
    }


def _volumes_and_mounts(target: KubernetesTarget) -> tuple[list[Manifest], list[Manifest]]:
    volumes: list[Manifest] = [
        {"name": "scratch", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": target.shared_memory}},
    ]
    mounts: list[Manifest] = [
        {"name": "scratch", "mountPath": SCRATCH},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    # Kubernetes never mounts a claim that is listed as two volumes, so its mounts share one.
    volume_names: dict[str, str] = {}
    for volume in claimed_volumes(target):
        if volume.claim not in volume_names:
            name = f"claim-{len(volume_names)}"
            volume_names[volume.claim] = name
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": volume.claim}})
        name = volume_names[volume.claim]
        mounts.append({"name": name, "mountPath": volume.path, "readOnly": volume.read_only})
    return volumes, mounts


def _environment(target: KubernetesTarget, name: str) -> list[Manifest]:
    variables: list[Manifest] = []
    for key, value in target.env.items():
        escaped = value.replace("$", "$$")  # Kubernetes would expand $(NAME).
        variables.append({"name": key, "value": escaped})
    for key, source in secret_variables(target, name).items():
        variables.append({"name": key, "valueFrom": {"secretKeyRef": source.model_dump()}})
    return variables


def _drop_empty(values: Manifest) -> Manifest:
    return {key: value for key, value in values.items() if value}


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
