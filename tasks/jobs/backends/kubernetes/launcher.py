"""Run torchrun in the pods of an Indexed Job. The pods find each other through a Service."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.node.pod import CODE_VARIABLE, LINKS_VARIABLE
from pixkiln.tasks.config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks.jobs.attempt_log import Failure
from pixkiln.tasks.jobs.backends import scripts
from pixkiln.tasks.jobs.backends.kubernetes import manifests, states
from pixkiln.tasks.jobs.backends.kubernetes.kubectl import (
    TIMEOUT_SECONDS,
    Kubectl,
    with_user_template,
)
from pixkiln.tasks.jobs.backends.kubernetes.manifests import ATTEMPT_LABEL, Manifest, runai_command
from pixkiln.tasks.jobs.backends.kubernetes.staging_area import StagingArea
from pixkiln.tasks.jobs.backends.remote import remote_handle, remote_location, with_retries
from pixkiln.tasks.jobs.backends.shell import UnreachableError
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import (
    STOP_TIMEOUT_SECONDS,
    Handle,
    Launcher,
    ResourceRequest,
    Status,
)

log = logging.getLogger(__name__)
_POLL_SECONDS = 2.0
_STOP_POLL_SECONDS = 0.5
# GKE mounts NVIDIA's driver here, and leaves it to the image to find it.
_ADD_DRIVER_PATHS = (
    'export PATH="$PATH:/usr/local/nvidia/bin" '
    'LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"'
)


class KubernetesLauncher(Launcher):
    has_queue = True

    def __init__(self, target: KubernetesTarget) -> None:
        self._target = target
        self._kubectl = Kubectl(target)
        self._last_status = Status("running")
        self._polled_at = 0.0
        self._last_not_stuck_at = time.monotonic()
        # By the Job's name. They are kept because an evicted pod soon vanishes, with its reason.
        self._failures: dict[str, Failure] = {}
        self._preempted_by_queue: set[str] = set()

    def check_ready(self) -> None:
        self._check_volumes([volume.claim for volume in manifests.claimed_volumes(self._target)])

    def _check_volumes(self, claims: list[str]) -> None:
        target = self._target
        if not claims:
            return
        # The user's role may not include claims. The scheduler then reports a missing one.
        existing = set(claims)
        with suppress(PixkilnError):
            existing = self._kubectl.existing("persistentvolumeclaims", claims)
        for claim in claims:
            if claim not in existing:
                raise InputError(self._missing_claim_message(claim))
        if target.claim and not Path(target.folder).is_dir():
            raise InputError(
                f"The target's folder, {target.folder}, does not exist on the worker. Mount the "
                f'volume claim "{target.claim}" there, or correct folder.'
            )

    def _missing_claim_message(self, claim: str) -> str:
        namespace = self._target.chosen_namespace
        where = f"The namespace {namespace}" if namespace else "kubectl's current namespace"
        return (
            f'{where} has no volume claim "{claim}". Create it, or correct the target\'s '
            "namespace, claim, volumes or pod_template."
        )

    @property
    def gpus(self) -> int:
        return self._target.gpus

    def count_nodes(self, requested: int | None) -> int:
        return requested or self._target.nodes

    def plan(self, job: Job, resources: ResourceRequest) -> Handle:
        target = self._target
        nodes = self.count_nodes(resources.nodes)
        name = manifests.object_name(job)
        script = self._pod_script(job, resources, name, nodes)
        job_manifest = with_user_template(manifests.job(target, name, nodes), target, self._kubectl)
        objects = [manifests.service(name), job_manifest]
        return remote_handle(target, job, resources, script) | {
            "nodes": nodes,
            "gpus": self.gpus * (target.gpu_fraction or 1),
            "object": name,
            "manifests": objects,
            "shown": self._dry_run_text(name, nodes, objects, script),
        }

    def _pod_script(self, job: Job, resources: ResourceRequest, name: str, nodes: int) -> str:
        target = self._target
        hosts = " ".join(f"{name}-{index}" for index in range(nodes))
        first_host = f"${{MASTER_ADDR:-{name}-0.{name}}}"  # A PyTorchJob would set MASTER_ADDR.
        node_flags = f'--names=\'{hosts}\' --node="$node" --first="{first_host}"'
        node_flags += ' --neighbour="$HOSTNAME"'  # A pod knows its own name before DNS does.
        ranks = resources.ranks_per_node(target, self.gpus)
        lines = [
            *scripts.script_header(target, job.record.attempts),
            _ADD_DRIVER_PATHS,
            scripts.inline_python_check(list(resources.packages)),
            scripts.node_command(target, job, nodes, ranks, node_flags),
        ]
        return "\n".join(lines) + "\n"

    def _dry_run_text(self, name: str, nodes: int, objects: list[Manifest], script: str) -> str:
        import yaml  # Slow to import, and no other back end needs it.

        target = self._target
        secret = manifests.secret(name, {CODE_VARIABLE: "(a link)", LINKS_VARIABLE: "(a link)"})
        documents = yaml.safe_dump_all([secret, *objects], sort_keys=False, explicit_start=True)
        text = (
            f"Job files are staged in {target.folder}. For {' '.join(self._kubectl.command)} "
            f"apply:\n{documents}\nrun.sh FOLDER NODE:\n{script}"
        )
        if target.scheduler == "runai":
            text += f"\nWith runai, that would be:\n{runai_command(target, name, nodes)}"
        return text

    def _staging_area(self, handle: Handle) -> StagingArea:
        return StagingArea(handle, self._target.s3_endpoint)

    def start(self, handle: Handle) -> None:
        service, job = handle["manifests"]
        self._check_volumes(manifests.claims_of(job))
        pod_variables = self._staging_area(handle).upload_job_files()
        secret = manifests.secret(handle["object"], pod_variables)
        created_job = self._apply([secret, service, job])[-1]
        # Kubernetes deletes what a Job owns together with the Job, even if this flow is killed.
        self._apply([manifests.with_owner(item, created_job) for item in (secret, service)])
        metadata = created_job["metadata"]
        log.info(f"Created Job {metadata['name']} in the namespace {metadata['namespace']}.")
        self._polled_at = 0.0
        self._last_not_stuck_at = time.monotonic()

    def _apply(self, objects: list[Manifest]) -> list[Manifest]:
        timeout = min(TIMEOUT_SECONDS, self._target.start_seconds)
        return with_retries(lambda: self._kubectl.apply(objects), timeout)

    def poll(self, handle: Handle) -> Status:
        if time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._last_status = self._refresh(handle, send_heartbeat=True)
            self._polled_at = time.monotonic()
        return self._last_status

    def _refresh(self, handle: Handle, *, send_heartbeat: bool) -> Status:
        """Ask the cluster for the attempt's status, and bring the attempt's log up to date."""
        try:
            status = self._query_status(handle)
        except UnreachableError as error:
            status = Status("waiting", str(error))

        staging_area = self._staging_area(handle)
        try:
            if send_heartbeat and status.state != "ended":
                staging_area.send_heartbeat()
            staging_area.download_logs()
        except PixkilnError as error:
            return Status("waiting", str(error).rstrip("."))

        is_unexplained_failure = status.state == "ended" and status.detail and not status.failure
        if is_unexplained_failure and not _has_rank_event(Path(handle["log"])):
            # The pod failed before its ranks could log the reason.
            return Status("ended", failure=Failure("error", f"A pod failed. {status.detail}"))
        return status

    def _query_status(self, handle: Handle) -> Status:
        name = handle["object"]
        objects = self._kubectl.get("jobs,pods", _selector(name))
        job = next((item for item in objects if item["kind"] == "Job"), {})
        pods = [item for item in objects if item["kind"] == "Pod"]

        suspension = self._suspension_status(handle, job, pods)
        if suspension:
            return suspension

        new_failure = states.find_failure(job, pods)
        if new_failure:
            self._failures.setdefault(name, new_failure)
        failure = self._failures.get(name)

        is_job_over = not job or states.is_job_finished(job)
        if is_job_over and all(states.is_pod_finished(pod) for pod in pods):
            return Status("ended", states.error_message(pods), states.exit_code(pods), failure)

        pending = [states.why_pending(pod) for pod in pods if states.phase(pod) == "Pending"]
        for claim in filter(None, map(states.missing_claim, pending)):
            return Status("ended", failure=Failure("error", self._missing_claim_message(claim)))
        pending += self._mount_failures(pods)
        stuck = [reason for reason in pending if states.is_stuck(reason)]
        if not stuck:
            self._last_not_stuck_at = time.monotonic()
        elif time.monotonic() - self._last_not_stuck_at > self._target.start_seconds:
            return Status("ended", failure=Failure("error", f"The Job cannot start: {stuck[0]}."))
        if pending:
            reason = stuck[0] if stuck else pending[0]
            return Status("waiting", reason, failure=failure)

        is_winding_down = is_job_over or failure or states.conditions(job)
        if len(pods) < handle["nodes"] and not is_winding_down:
            return _status_without_pods(self._why_no_pods(name))
        return Status("running", failure=failure)

    def _mount_failures(self, pods: list[Manifest]) -> list[str]:
        """Only events tell of these. One pod is asked about, and the next when that has started."""
        pod = next(filter(states.is_being_created, pods), None)
        if pod is None:
            return []
        events = self._events(f"involvedObject.name={pod['metadata']['name']}")
        failure = states.mount_failure(pod, events)
        return [failure] if failure else []

    def _events(self, fields: str) -> list[Manifest]:
        with suppress(PixkilnError):  # The user's role may not include events.
            return self._kubectl.get("events", f"--field-selector={fields}")
        return []

    def _suspension_status(
        self, handle: Handle, job: Manifest, pods: list[Manifest]
    ) -> Status | None:
        """A Job that is suspended after its start is over, and the next attempt queues again.

        If it were resumed, its pods would start from the checkpoint that they first had.
        """
        name = handle["object"]
        is_suspended = states.is_suspended(job)
        if is_suspended and not Path(handle["log"]).exists():
            return Status("waiting", f"a queue has suspended Job {name}")
        if is_suspended:
            self._preempted_by_queue.add(name)
        if name not in self._preempted_by_queue:
            return None
        is_saving = is_suspended and not all(states.is_pod_finished(pod) for pod in pods)
        failure = Failure("preempted", f"A queue suspended Job {name} while it ran.")
        return Status("running" if is_saving else "ended", failure=failure)

    def _why_no_pods(self, name: str) -> str:
        """A quota refuses a pod before it exists, so the reason is only in the Job's events."""
        events = self._events(f"involvedObject.name={name},reason=FailedCreate")
        if not events:
            return f"Job {name} does not have its pods yet"
        # The pod's name differs with each try. Without it, the same reason is logged only once.
        return re.sub(r'"\S+" (?=is forbidden)', "", events[-1]["message"]).rstrip(".")

    def collect(self, handle: Handle) -> None:
        self._staging_area(handle).collect()

    def stop(self, handle: Handle) -> None:
        name = handle["object"]
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        with suppress(PixkilnError):  # Whatever fails here, the Job must still be deleted.
            if self._is_running(handle):
                self._staging_area(handle).request_stop()
            while self._is_running(handle) and time.monotonic() < deadline:
                time.sleep(_STOP_POLL_SECONDS)
        # If the cluster cannot be reached, the pods' watchdog stops them after reattach_seconds.
        with suppress(UnreachableError):
            self._kubectl.delete([f"job/{name}", f"service/{name}", f"secret/{name}"])
            while time.monotonic() < deadline and self._kubectl.get("pods", _selector(name)):
                time.sleep(_STOP_POLL_SECONDS)
        self._polled_at = 0.0

    def _is_running(self, handle: Handle) -> bool:
        return self._refresh(handle, send_heartbeat=False).state == "running"

    def release(self, job: Job) -> None:
        """There is nothing to release, because `stop` deletes each attempt's objects."""

    def discard(self, job: Job) -> None:
        location = remote_location(self._target, job)
        for attempt in range(1, job.record.attempts + 1):
            self._staging_area(location | {"attempt": attempt, "nodes": 0}).remove()


def _status_without_pods(reason: str) -> Status:
    if not states.is_permanent_refusal(reason):
        return Status("waiting", reason)
    message = (
        f"Kubernetes refuses the pods. {reason}. Add what is required to the target's pod_template."
    )
    return Status("ended", failure=Failure("error", message))


def _selector(name: str) -> str:
    """kubectl's flag that selects the objects of one attempt."""
    return f"-l{ATTEMPT_LABEL}={name}"


def _has_rank_event(log_path: Path) -> bool:
    return log_path.exists() and '"rank"' in log_path.read_text("latin1")
