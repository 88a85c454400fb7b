"""Running the system's kubectl, which knows the user's clusters, and merges their pod templates."""

import json
import re
import shutil
import subprocess

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.targets.kubernetes import KubernetesTarget, normalise_template
from pixkiln.tasks.jobs.backends.kubernetes.manifests import ATTEMPT_LABEL, Manifest
from pixkiln.tasks.jobs.backends.shell import UnreachableError

TIMEOUT_SECONDS = 60
_MAX_ERROR_CHARACTERS = 1500
_TRANSIENT_ERROR = re.compile(
    r"Unable to connect|connection.* (refused|reset|lost)|\btimeout\b|timed out|\bEOF\b"
    r"|ServiceUnavailable|unable to handle the request|InternalError|deadline exceeded"
    r"|Too ?Many ?Requests|etcdserver: (leader changed|no leader)",
    re.IGNORECASE,
)


class Kubectl:
    """Each method raises UnreachableError for a failure that may pass by itself."""

    def __init__(self, target: KubernetesTarget) -> None:
        self.command = ["kubectl"]
        if target.context:
            self.command.append(f"--context={target.context}")
        if target.chosen_namespace:
            self.command.append(f"--namespace={target.chosen_namespace}")

    def get(self, kinds: str, selector: str) -> list[Manifest]:
        return _parse_list(self._run("get", kinds, selector, "-ojson"))

    def existing(self, kind: str, names: list[str]) -> set[str]:
        """Those of the names that an object of this kind has."""
        lines = self._run("get", kind, *names, "--ignore-not-found", "-oname").split()
        return {line.partition("/")[2] for line in lines}

    def apply(self, objects: list[Manifest]) -> list[Manifest]:
        """Create or update the objects, and return them as the server has stored them."""
        flags = ["--server-side", "--force-conflicts", "--field-manager=pixkiln", "-ojson", "-f-"]
        document = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return _parse_list(self._run("apply", *flags, stdin=document))

    def merge(self, manifest: Manifest, patch: Manifest) -> Manifest:
        """Apply a strategic merge patch. This does not contact the cluster."""
        flags = ["--local", "--type=strategic", f"--patch={json.dumps(patch)}", "-ojson", "-f-"]
        merged: Manifest = json.loads(self._run("patch", *flags, stdin=json.dumps(manifest)))
        return merged

    def delete(self, names: list[str]) -> None:
        """Ask for the deletion, without waiting for it."""
        self._run("delete", *names, "--ignore-not-found", "--wait=false")

    def _run(self, verb: str, *arguments: str, stdin: str = "") -> str:
        if not shutil.which("kubectl"):
            raise PixkilnError("This target needs kubectl on the worker's PATH.")
        try:
            process = subprocess.run(
                [*self.command, verb, *arguments],
                input=stdin,
                capture_output=True,
                text=True,
                # With --request-timeout, kubectl inside a pod would ignore that pod's credentials.
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise UnreachableError(f"Kubernetes gave no answer in {TIMEOUT_SECONDS} s") from None
        if process.returncode:
            message = _hide_signatures(process.stderr.strip()[-_MAX_ERROR_CHARACTERS:])
            if _TRANSIENT_ERROR.search(message):
                raise UnreachableError(f"Kubernetes cannot be reached ({message.splitlines()[-1]})")
            raise PixkilnError(f"kubectl {verb} failed: {message}")
        return process.stdout


def _parse_list(output: str) -> list[Manifest]:
    items: list[Manifest] = json.loads(output)["items"]
    return items


def _hide_signatures(message: str) -> str:
    """An error can quote the Secret, whose presigned links must not reach a log."""
    return re.sub(r"(X-Amz-\w+)=[^&\s]+", r"\1=...", message)


def with_user_template(job: Manifest, target: KubernetesTarget, kubectl: Kubectl) -> Manifest:
    """The user's values win, except for the few without which an attempt cannot run."""
    assert isinstance(target.pod_template, dict), "the settings read a template's file"
    merged = job
    for template in (_template_in_pod(target), target.pod_template):
        if template:
            merged = kubectl.merge(merged, _job_patch(template))
    if merged is job:
        return job
    return kubectl.merge(merged, _job_patch(_essentials(job["spec"]["template"])))


def _template_in_pod(target: KubernetesTarget) -> Manifest:
    """The two lists of `pod` that must be merged with pixkiln's. Its other keys are simply set."""
    lists = {key: target.pod[key] for key in ("containers", "volumes") if key in target.pod}
    try:
        return normalise_template({"spec": lists})
    except ValueError as error:
        raise InputError(f"The target's pod is not valid: {error}.") from None


def _job_patch(template: Manifest) -> Manifest:
    """The Job gets the labels too, because a queue such as Kueue looks for its label there."""
    labels = template.get("metadata", {}).get("labels", {})
    return {"metadata": {"labels": labels}, "spec": {"template": template}}


def _essentials(template: Manifest) -> Manifest:
    spec = template["spec"]
    (container,) = spec["containers"]
    return {
        "metadata": {"labels": {ATTEMPT_LABEL: template["metadata"]["labels"][ATTEMPT_LABEL]}},
        "spec": {
            "restartPolicy": spec["restartPolicy"],
            "subdomain": spec["subdomain"],
            "containers": [{"name": container["name"], "command": container["command"]}],
        },
    }
