"""torchrun in the pods of an Indexed Job, which find each other through a headless Service."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._node.pod import CODE_VARIABLE, LINKS_VARIABLE
from pixkiln.model_zoo._trainer.stopping import GRACE_SECONDS
from pixkiln.tasks._config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks._launch.backends.common import scripts
from pixkiln.tasks._launch.backends.common.remote import remote_handle, with_retries
from pixkiln.tasks._launch.backends.common.shell import UnreachableError
from pixkiln.tasks._launch.backends.kubernetes import manifests, states
from pixkiln.tasks._launch.backends.kubernetes.kubectl import ANSWER_SECONDS, Kubectl
from pixkiln.tasks._launch.backends.kubernetes.manifests import LABEL, Manifest
from pixkiln.tasks._launch.backends.kubernetes.staging_area import StagingArea
from pixkiln.tasks._launch.diagnosis import Failure
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Handle, Launcher, ResourceRequest, Status

log = logging.getLogger(__name__)
_POLL_SECONDS = 2.0


class KubernetesLauncher(Launcher):
    has_queue = True

    def __init__(self, target: KubernetesTarget) -> None:
        self._target = target
        self._kubectl = Kubectl(target)
        self._status, self._polled, self._unstuck = Status("running"), 0.0, time.monotonic()
        self._endings: dict[str, Failure] = {}  # An evicted pod soon vanishes, with its reason.

    @property
    def gpus(self) -> int:
        return self._target.gpus

    def count_nodes(self, asked: int | None) -> int:
        return asked or self._target.nodes

    def plan(self, job: Job, shape: ResourceRequest) -> Handle:
        import yaml

        target, nodes, name = (
            self._target,
            self.count_nodes(shape.nodes),
            manifests.object_name(job),
        )
        hosts = [f"{name}-{index}" for index in range(nodes)]
        more = f"--names='{' '.join(hosts)}' --node=\"$node\""
        more += f' --first="${{MASTER_ADDR:-{hosts[0]}.{name}}}"'  # A PyTorchJob would set that.
        lines = [
            *scripts.opening(target, job.record.attempts),
            scripts.inline_python_check(list(shape.packages)),
            scripts.node_command(target, job, nodes, shape.ranks_per_node(target, self.gpus), more),
        ]
        handle = remote_handle(target, job, shape, "\n".join([*lines, ""]))
        objects = [manifests.service(name), manifests.job(target, name, nodes)]
        hidden = manifests.secret(name, dict.fromkeys((CODE_VARIABLE, LINKS_VARIABLE), "(a link)"))
        shown = (
            f"Files travel through {target.folder}. For {' '.join(self._kubectl.command)} apply:\n"
            f"{yaml.safe_dump_all([hidden, *objects], sort_keys=False, explicit_start=True)}"
            f"\nrun.sh FOLDER NODE:\n{handle['script']}"
        )
        if target.scheduler == "runai":
            shown += f"\nWith runai, that would be:\n{manifests.runai_command(target, name, nodes)}"
        held = {"nodes": nodes, "gpus": self.gpus * (target.gpu_fraction or 1)}
        return handle | held | {"object": name, "manifests": objects, "shown": shown}

    def _staging_area(self, handle: Handle) -> StagingArea:
        return StagingArea(handle, self._target.s3_endpoint)

    def start(self, handle: Handle) -> None:
        def apply(*items: Manifest) -> list[Manifest]:
            flags = "--server-side", "--force-conflicts", "--field-manager=pixkiln", "-ojson", "-f-"
            call = lambda: self._kubectl.run("apply", *flags, items=list(items))  # noqa: E731
            return list(with_retries(call, min(ANSWER_SECONDS, self._target.start_seconds)))

        service, job = handle["manifests"]
        secret = manifests.secret(handle["object"], self._staging_area(handle).send())
        made = apply(secret, service, job)[-1]["metadata"]
        # So that they go when the Job does, also if this flow is killed.
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": made["name"], "uid": made["uid"]}
        owned = {"ownerReferences": [owner]}
        apply(*(item | {"metadata": item["metadata"] | owned} for item in (secret, service)))
        log.info(f"Created Job {made['name']} in the namespace {made['namespace']}.")
        self._polled, self._unstuck = 0.0, time.monotonic()

    def poll(self, handle: Handle) -> Status:
        if time.monotonic() - self._polled >= _POLL_SECONDS:
            self._status, self._polled = self._look(handle, want=True), time.monotonic()
        return self._status

    def _look(self, handle: Handle, *, want: bool) -> Status:
        try:
            found = self._kubectl.run("get", "jobs,pods", f"-l{LABEL}={handle['object']}", "-ojson")
            status = self._judge(handle, found)
        except UnreachableError as error:
            status = Status("waiting", str(error))
        try:
            if want and status.state != "ended":
                self._staging_area(handle).want()
            self._staging_area(handle).read_logs()
        except PixkilnError as error:
            return Status("waiting", str(error).rstrip("."))
        if status.state == "ended" and not status.ending and status.detail:
            told = Path(handle["log"]).exists() and '"rank"' in Path(handle["log"]).read_text(
                "latin1"
            )
            if not told:  # It failed before its ranks could say why.
                return Status("ended", ending=Failure("error", f"A pod failed. {status.detail}"))
        return status

    def _judge(self, handle: Handle, found: list[Manifest]) -> Status:
        name = handle["object"]
        job = next((item for item in found if item["kind"] == "Job"), {})
        pods = [item for item in found if item["kind"] == "Pod"]
        if seen := states.ending(job, pods):
            self._endings.setdefault(name, seen)
        ending, live = self._endings.get(name), list(filter(states.is_live, pods))
        is_over = not job or states.conditions(job).keys() & {"Complete", "Failed"}
        if is_over and not live:
            return Status("ended", states.last_words(pods), states.exit_code(pods), ending)
        pending = [states.why_pending(pod) for pod in live if states.phase(pod) == "Pending"]
        stuck = [why for why in pending if any(reason in why for reason in states.STUCK)]
        if not stuck:
            self._unstuck = time.monotonic()
        elif time.monotonic() - self._unstuck > self._target.start_seconds:
            return Status("ended", ending=Failure("error", f"The Job cannot start: {stuck[0]}."))
        if pending:
            return Status("waiting", (stuck or pending)[0], ending=ending)
        if len(pods) < handle["nodes"] and not (is_over or ending or states.conditions(job)):
            return Status("waiting", self._why_no_pods(name))
        return Status("running", ending=ending)

    def _why_no_pods(self, name: str) -> str:
        """A quota refuses a pod before it exists, so only the Job's events tell."""
        which = f"--field-selector=involvedObject.name={name},reason=FailedCreate"
        if events := self._kubectl.run("get", "events", which, "-ojson"):
            return re.sub(r'"\S+" (?=is forbidden)', "", events[-1]["message"]).rstrip(".")
        return f"Job {name} does not have its pods yet"

    def collect(self, handle: Handle) -> None:
        self._staging_area(handle).collect()

    def stop(self, handle: Handle) -> None:
        deadline = time.monotonic() + GRACE_SECONDS + 4
        if self._look(handle, want=False).state == "running":
            with suppress(PixkilnError):
                self._staging_area(handle).unwant()
            while self._look(handle, want=False).state == "running" and time.monotonic() < deadline:
                time.sleep(0.5)
        which = f"-l{LABEL}={handle['object']}"
        with suppress(UnreachableError):  # It then stops by itself, after reattach_seconds.
            names = (f"{kind}/{handle['object']}" for kind in ("job", "service", "secret"))
            self._kubectl.run("delete", *names, "--ignore-not-found", "--wait=false")
            while time.monotonic() < deadline and self._kubectl.run("get", "pods", which, "-ojson"):
                time.sleep(0.5)
        self._polled = 0.0

    def release(self, job: Job) -> None:
        """Each attempt's objects go when it is stopped."""
