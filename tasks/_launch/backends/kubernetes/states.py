"""What a Job and its pods say of an attempt. Pure. An unknown state counts as unfinished."""

from collections.abc import Iterator

from pixkiln.model_zoo._trainer.stopping import STOPPED_STATUS
from pixkiln.tasks._launch.backends.kubernetes.manifests import Manifest
from pixkiln.tasks._launch.diagnosis import Failure

STUCK = (
    *("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"),
    *("CreateContainerConfigError", "CreateContainerError"),
)
"""A pod that waits for one of these holds its GPUs, and will not start by itself."""
_SIGNALLED = (STOPPED_STATUS, 137, 143)


def conditions(item: Manifest, status: str = "True") -> dict[str, Manifest]:
    found = item.get("status", {}).get("conditions") or ()
    return {condition["type"]: condition for condition in found if condition["status"] == status}


def phase(pod: Manifest) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def is_live(pod: Manifest) -> bool:
    return phase(pod) not in ("Succeeded", "Failed")


def _containers(pod: Manifest, state: str) -> Iterator[Manifest]:
    for container in pod.get("status", {}).get("containerStatuses") or ():
        if found := container.get("state", {}).get(state):
            yield found


def _said(record: Manifest) -> str:
    return ": ".join(filter(None, (record.get("reason"), record.get("message", "").strip())))


def why_pending(pod: Manifest) -> str:
    causes = [*_containers(pod, "waiting"), conditions(pod, "False").get("PodScheduled")]
    cause = next((f" ({_said(cause)})" for cause in causes if cause), "")
    return f"pod {pod['metadata']['name']} is pending{cause}"


def exit_code(pods: list[Manifest]) -> int | None:
    """None if a pod was told to stop."""
    codes = [end["exitCode"] for pod in pods for end in _containers(pod, "terminated")]
    return None if not codes or set(codes) & set(_SIGNALLED) else max(codes)


def ending(job: Manifest, pods: list[Manifest]) -> Failure | None:
    """None where the log knows better."""
    failure = conditions(job).get("FailureTarget") or conditions(job).get("Failed") or {}
    if failure.get("reason") == "DeadlineExceeded":
        return Failure("error", "The Job reached the target's max_hours. Retry resumes it.")
    for pod in pods:
        name, status = pod["metadata"]["name"], pod.get("status", {})
        if any(end.get("reason") == "OOMKilled" for end in _containers(pod, "terminated")):
            return Failure("error", f"Pod {name} was OOMKilled. Raise the target's memory.")
        if cause := conditions(pod).get("DisruptionTarget") or (status.get("reason") and status):
            return Failure("preempted", f"Pod {name} was evicted ({_said(cause)}).")
    if failure.get("reason") == "PodFailurePolicy":
        return Failure("preempted", f"A pod was evicted ({failure.get('message')}).")
    return None


def last_words(pods: list[Manifest]) -> str:
    """Of a container that failed."""
    ends = (end for pod in pods for end in _containers(pod, "terminated"))
    return next((_said(end) for end in ends if end["exitCode"] not in (0, *_SIGNALLED)), "")
