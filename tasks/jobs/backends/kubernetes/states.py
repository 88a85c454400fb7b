"""Pure functions that read the status of a Job and its pods. An unknown state is unfinished."""

import re
from collections.abc import Iterator
from itertools import product

from pixkiln.model_zoo.stopping import STOPPED_STATUS
from pixkiln.tasks.jobs.attempt_log import Failure
from pixkiln.tasks.jobs.backends.kubernetes.manifests import Manifest

_MAIN = "containerStatuses"
_INIT = "initContainerStatuses"
_STUCK_REASONS = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
)
_MOUNT_FAILURES = ("FailedMount", "FailedAttachVolume")
_PULL_EVENTS = ("Pulling", "Pulled")
# The scheduler gives the same reason for every pod that it holds back. Only its message differs.
_MISSING_CLAIM = re.compile(r'persistentvolumeclaim "([^"]+)" (?:not found|is being deleted)')
_UNUSABLE_CLAIM = re.compile(r"unbound immediate PersistentVolumeClaims|non-existent (pv|persis)")
# A policy, a LimitRange or a quota refuses the pod for what it is, and not for the load.
_PERMANENT_REFUSAL = re.compile(r"violates PodSecurity|must specify|(max|min)imum \S+ usage per")
_STOPPED_EXIT_CODES = (STOPPED_STATUS, 137, 143)
"""The exit codes after a requested stop, after SIGKILL and after SIGTERM."""


def conditions(item: Manifest, status: str = "True") -> dict[str, Manifest]:
    """The conditions of a Job or a pod that have this `status`, by their type."""
    listed = item.get("status", {}).get("conditions") or ()
    return {condition["type"]: condition for condition in listed if condition["status"] == status}


def phase(pod: Manifest) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def is_job_finished(job: Manifest) -> bool:
    job_conditions = conditions(job)
    return "Complete" in job_conditions or "Failed" in job_conditions


def is_suspended(job: Manifest) -> bool:
    """A queue such as Kueue holds a Job back, and preempts it, by suspending it."""
    return bool(job.get("spec", {}).get("suspend")) or "Suspended" in conditions(job)


def is_permanent_refusal(reason: str) -> bool:
    """Whether a pod that was not created for this reason will never be."""
    return bool(_PERMANENT_REFUSAL.search(reason))


def is_pod_finished(pod: Manifest) -> bool:
    return phase(pod) in ("Succeeded", "Failed")


def why_pending(pod: Manifest) -> str:
    """Name a pending pod, with its container's reason for waiting, or else the scheduler's."""
    message = f"pod {pod['metadata']['name']} is pending"
    cause = next(_container_states([pod], "waiting", (_INIT, _MAIN)), None)
    if cause is None:
        cause = conditions(pod, "False").get("PodScheduled")
    return f"{message} ({_describe(cause)})" if cause else message


def is_stuck(pending_reason: str) -> bool:
    """Whether a pod that is pending for this reason is unlikely to start by itself."""
    if _UNUSABLE_CLAIM.search(pending_reason):
        return True
    return any(reason in pending_reason for reason in (*_STUCK_REASONS, *_MOUNT_FAILURES))


def missing_claim(pending_reason: str) -> str | None:
    """The name of the volume claim that the scheduler cannot find, if that is the reason."""
    match = _MISSING_CLAIM.search(pending_reason)
    return match[1] if match else None


def is_being_created(pod: Manifest) -> bool:
    """Whether the pod's node is mounting its volumes or pulling its images."""
    waiting = _container_states([pod], "waiting", (_INIT, _MAIN))
    return any(state.get("reason") in ("ContainerCreating", "PodInitializing") for state in waiting)


def mount_failure(pod: Manifest, events: list[Manifest]) -> str | None:
    """Why the pod's volumes are not mounted. A node pulls images only once they are."""
    failures = [event for event in events if event.get("reason") in _MOUNT_FAILURES]
    if not failures or any(event.get("reason") in _PULL_EVENTS for event in events):
        return None
    return f"pod {pod['metadata']['name']} is pending ({_describe(failures[0])})"


def exit_code(pods: list[Manifest]) -> int | None:
    """The highest exit code. None if there is none, or if a pod was told to stop."""
    codes = [state["exitCode"] for state in _container_states(pods, "terminated")]
    if not codes or any(code in _STOPPED_EXIT_CODES for code in codes):
        return None
    return int(max(codes))


def error_message(pods: list[Manifest]) -> str:
    """The termination message of the first container that failed, or an empty string."""
    for state in _container_states(pods, "terminated", (_MAIN, _INIT)):
        if state["exitCode"] not in (0, *_STOPPED_EXIT_CODES):
            return _describe(state)
    return ""


def find_failure(job: Manifest, pods: list[Manifest]) -> Failure | None:
    """A failure that Kubernetes caused. Any other failure is diagnosed from the log."""
    job_conditions = conditions(job)
    job_failure = job_conditions.get("FailureTarget") or job_conditions.get("Failed") or {}
    if job_failure.get("reason") == "DeadlineExceeded":
        return Failure(
            "error", "The Job reached the target's max_hours. Retry the run to resume it."
        )
    for pod in pods:
        pod_failure = _pod_failure(pod)
        if pod_failure:
            return pod_failure
    if job_failure.get("reason") == "PodFailurePolicy":
        return Failure("preempted", f"A pod was evicted ({job_failure.get('message')}).")
    return None


def _pod_failure(pod: Manifest) -> Failure | None:
    name = pod["metadata"]["name"]
    if any(state.get("reason") == "OOMKilled" for state in _container_states([pod], "terminated")):
        return Failure("error", f"Pod {name} was OOMKilled. Raise the target's memory.")
    # An eviction shows as a condition, or as a reason in the pod's own status.
    eviction = conditions(pod).get("DisruptionTarget")
    status = pod.get("status", {})
    if not eviction and status.get("reason"):
        eviction = status
    if eviction:
        return Failure("preempted", f"Pod {name} was evicted ({_describe(eviction)}).")
    return None


def _container_states(
    pods: list[Manifest], state: str, kinds: tuple[str, ...] = (_MAIN,)
) -> Iterator[Manifest]:
    """The details of each container that is in `state`, such as "waiting" or "terminated"."""
    for pod, kind in product(pods, kinds):
        for container in pod.get("status", {}).get(kind) or ():
            details = container.get("state", {}).get(state)
            if details:
                yield details


def _describe(record: Manifest) -> str:
    """Join the `reason` and the `message` of a state or a condition. Either can be missing."""
    parts = [record.get("reason"), record.get("message", "").strip()]
    return ": ".join(part for part in parts if part)
