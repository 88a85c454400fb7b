"""The system's kubectl, which already knows the user's clusters and logins."""

import json
import re
import shutil
import subprocess
from typing import Any

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks._launch.backends.common.shell import UnreachableError
from pixkiln.tasks._launch.backends.kubernetes.manifests import Manifest

ANSWER_SECONDS = 60
_NO_ANSWER = re.compile(
    r"Unable to connect|connection.* refused|timeout|ServiceUnavailable|InternalError|EOF", re.I
)


class Kubectl:
    def __init__(self, target: KubernetesTarget) -> None:
        where = {"context": target.context, "namespace": target.chosen_namespace}
        self.command = ["kubectl", *(f"--{key}={value}" for key, value in where.items() if value)]

    def run(self, *arguments: str, items: list[Manifest] | None = None) -> Any:
        if not shutil.which("kubectl"):
            raise PixkilnError("This target needs kubectl on the worker's PATH.")
        listed = {"apiVersion": "v1", "kind": "List", "items": items}
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                input=json.dumps(listed) if items else "",
                capture_output=True,
                text=True,
                timeout=ANSWER_SECONDS,  # --request-timeout would hide a pod's own credentials.
            )
        except subprocess.TimeoutExpired:
            raise UnreachableError(f"Kubernetes gave no answer in {ANSWER_SECONDS} s") from None
        if done.returncode:
            said = re.sub(r"(X-Amz-\w+)=[^&\s]+", r"\1=...", done.stderr.strip()[-1500:])
            if _NO_ANSWER.search(said):
                raise UnreachableError(f"Kubernetes cannot be reached ({said.splitlines()[-1]})")
            raise PixkilnError(f"kubectl {arguments[0]} failed: {said}")
        return json.loads(done.stdout)["items"] if "-ojson" in arguments else None
