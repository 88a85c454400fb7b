"""Planning and applying changes to a cluster with Terraform, and saving it as an SSH target."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.errors import InputError, PixkilnError, suggest
from pixkiln.tasks.config.settings import (
    CLUSTER_KEYS_FILE,
    CLUSTER_TARGET_FILE,
    FORMAT_VERSION,
    cluster_folder,
    load_settings,
    resolve_settings_path,
    settings_path,
)
from pixkiln.tasks.runtime.text import read_text

Host = dict[str, str]
"""A node's `login` and `address`."""

# These paths are relative to the copy of the module, in which Terraform runs.
_VARIABLES_FILE = "../variables.tfvars.json"
_PLAN_FILE = "../change.tfplan"
_STATE_FLAG = "-state=../terraform.tfstate"

_PLACEHOLDER_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43
"""The provider checks the key's form even to destroy, when the key's file may be long gone."""
_BATCH_FLAGS = ("-input=false", "-no-color")
_SETTINGS_PASSED_ON = {
    "location",
    "instance_type",
    "image",
    "allowed_cidrs",
    "disk_gib",
    "infiniband",
}
"""The cluster's settings that are also variables of the module, under the same names."""


@dataclass(frozen=True, kw_only=True)
class ClusterPlan:
    """What `apply` would do. The lists hold the addresses of Terraform resources."""

    nodes_before: int
    nodes: int
    create: list[str]
    update: list[str]
    delete: list[str]

    @property
    def has_changes(self) -> bool:
        return bool(self.create or self.update or self.delete)


class Terraform:
    """Runs OpenTofu or Terraform for one cluster.

    The cluster's folder holds the state, and a copy of the module that each `plan` refreshes.
    """

    def __init__(self, name: str | None) -> None:
        clusters = load_settings().clusters
        if name is None and len(clusters) == 1:
            name = next(iter(clusters))
        if name not in clusters:
            hint = suggest(name or "", clusters)
            raise InputError(
                f"Give the name of a [clusters.NAME] table in {settings_path()}.{hint}"
            )
        self.name = name
        self._settings = clusters[name]
        self._folder = cluster_folder(name)
        self._module_copy = self._folder / "module"

        program = shutil.which("tofu") or shutil.which("terraform")
        if not program:
            raise PixkilnError("This needs OpenTofu (tofu) or Terraform on the PATH.")
        self._program = program

    def plan(self, nodes: int | None, *, destroy: bool = False) -> ClusterPlan:
        """Save a plan for `apply`. Without `nodes`, a cluster that is up keeps its size."""
        public_key = _PLACEHOLDER_KEY if destroy else self._read_public_key()
        self._init_module()
        outputs = self._outputs()
        nodes_before = len(outputs.get("hosts", ()))
        nodes_after = 0 if destroy else (nodes or nodes_before or self._settings.nodes)

        variables = self._settings.model_dump(mode="json", include=_SETTINGS_PASSED_ON) | {
            "name": self.name,
            "nodes": nodes_after,
            "existing_nodes": nodes_before,
            "pinned_ib_network": outputs.get("ib_network"),
            "public_key": public_key,
        }
        flags = [*_BATCH_FLAGS, _STATE_FLAG, f"-var-file={_VARIABLES_FILE}", f"-out={_PLAN_FILE}"]
        if destroy:
            # Destroying must not depend on free capacity, so the module is asked for no new node.
            variables["nodes"] = nodes_before
            variables["pinned_ib_network"] = outputs.get("ib_network") or "none"
            flags.append("-destroy")
        write_json(self._module_copy / _VARIABLES_FILE, variables)
        self._run("plan", *flags)

        saved_plan = json.loads(self._run("show", "-json", _PLAN_FILE, capture=True))
        return ClusterPlan(
            nodes_before=nodes_before,
            nodes=nodes_after,
            create=_resources_to("create", saved_plan),
            update=_resources_to("update", saved_plan),
            delete=_resources_to("delete", saved_plan),
        )

    def apply(self) -> list[Host]:
        """Carry out exactly what was last planned, and update the target. Returns the hosts."""
        hosts_before = self._outputs().get("hosts", [])
        self._run("apply", *_BATCH_FLAGS, _STATE_FLAG, _PLAN_FILE)
        outputs = self._outputs()
        hosts: list[Host] = outputs.get("hosts", [])
        for host in hosts_before:
            if host not in hosts:
                self._forget_host_key(host)

        target_file = self._folder / CLUSTER_TARGET_FILE
        if hosts:
            target = {
                "format_version": FORMAT_VERSION,
                "hosts": hosts,
                "folder": outputs["folder"],
                "infiniband": self._settings.infiniband,
            }
            write_json(target_file, target)
        else:
            target_file.unlink(missing_ok=True)
        return hosts

    def _read_public_key(self) -> str:
        key = read_text(Path(self._settings.public_key).expanduser()).strip()
        if "PRIVATE KEY" in key:
            raise InputError(f"{self._settings.public_key} is a private key. Name the .pub file.")
        return key

    def _init_module(self) -> None:
        """Copy the user's module, or else pixkiln's, into the cluster's folder, and run `init`."""
        if self._settings.module:
            source = resolve_settings_path(self._settings.module)
        else:
            source = Path(__file__).with_name("terraform")
        if not any(source.glob("*.tf")):
            raise InputError(f"{source} holds no Terraform module.")
        for old_file in self._module_copy.glob("*.tf"):
            old_file.unlink()
        shutil.copytree(
            source,
            self._module_copy,
            ignore=shutil.ignore_patterns(".*", "*.tfstate*"),
            dirs_exist_ok=True,
            copy_function=shutil.copyfile,
        )
        self._run("init", *_BATCH_FLAGS, capture=True)

    def _forget_host_key(self, host: Host) -> None:
        """A later node may get the address of a destroyed one, but with another host key."""
        known_hosts = self._folder / CLUSTER_KEYS_FILE
        if known_hosts.exists():
            address = host["login"].rpartition("@")[2]
            subprocess.run(["ssh-keygen", "-f", known_hosts, "-R", address], capture_output=True)

    def _outputs(self) -> dict[str, Any]:
        """The module's output values, as the state has them now."""
        outputs = json.loads(self._run("output", "-json", _STATE_FLAG, capture=True))
        return {name: output["value"] for name, output in outputs.items()}

    def _run(self, command: str, *arguments: str, capture: bool = False) -> str:
        """With `capture`, the output is returned. Otherwise the user sees it on stderr."""
        # subprocess.run would kill Terraform on Ctrl-C, before it has saved its state.
        process = subprocess.Popen(
            [self._program, command, *arguments],
            cwd=self._module_copy,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else sys.stderr.fileno(),
            text=True,
        )
        try:
            output, _ = process.communicate()
        finally:
            process.wait()
        if process.returncode:
            raise PixkilnError(
                f"{Path(self._program).name} {command} failed: see its message above. The state "
                f"file, which lists any resources that were created, is in {self._folder}."
            )
        return output or ""


def _resources_to(action: str, saved_plan: dict[str, Any]) -> list[str]:
    """The addresses of the resources to which the plan applies `action`."""
    resources = saved_plan.get("resource_changes", ())
    return [item["address"] for item in resources if action in item["change"]["actions"]]
