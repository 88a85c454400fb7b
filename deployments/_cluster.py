"""A cluster's Terraform folder: planning a change, applying it, and the SSH target that results."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._errors import InputError, PixkilnError, suggest
from pixkiln.tasks._config.settings import (
    CLUSTER_KEYS_FILE,
    CLUSTER_TARGET_FILE,
    FORMAT_VERSION,
    cluster_folder,
    load_settings,
    resolve_settings_path,
    settings_path,
)
from pixkiln.tasks._system.text import read_text

_VARIABLES, _PLAN = "../variables.tfvars.json", "../change.tfplan"
_STATE = "-state=../terraform.tfstate"


@dataclass(frozen=True, kw_only=True)
class Change:
    nodes_before: int
    nodes: int
    create: list[str]
    update: list[str]
    delete: list[str]

    def __bool__(self) -> bool:
        return bool(self.create or self.update or self.delete)


class Terraform:
    """The state lies beside a copy of the module, which each command makes anew."""

    def __init__(self, name: str | None) -> None:
        clusters = load_settings().clusters
        if name is None and len(clusters) == 1:
            (name,) = clusters
        if name not in clusters:
            hint = suggest(name or "", clusters)
            raise InputError(f"Name a [clusters.NAME] table of {settings_path()}.{hint}")
        self.name, self._cluster, self._folder = name, clusters[name], cluster_folder(name)
        if not (program := shutil.which("tofu") or shutil.which("terraform")):
            raise PixkilnError("This needs OpenTofu (tofu) or Terraform on the PATH.")
        self._program, self._module = program, self._folder / "module"

    def _run(self, *arguments: str, quiet: bool = False) -> str:
        # Not subprocess.run, which would kill it on Ctrl-C, before it has saved its state.
        process = subprocess.Popen(
            [self._program, *arguments],
            cwd=self._module,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if quiet else sys.stderr.fileno(),
            text=True,
        )
        try:
            output = process.communicate()[0]
        finally:
            process.wait()
        if process.returncode:
            raise PixkilnError(
                f"{Path(self._program).name} {arguments[0]} failed: see its message above. "
                f"The state, with whatever was made, is in {self._folder}."
            )
        return output or ""

    def _outputs(self) -> dict[str, Any]:
        found = json.loads(self._run("output", "-json", _STATE, quiet=True))
        return {key: output["value"] for key, output in found.items()}

    def _prepare(self) -> None:
        own = self._cluster.module and resolve_settings_path(self._cluster.module)
        source = own or Path(__file__).with_name("terraform")
        if not any(source.glob("*.tf")):
            raise InputError(f"{source} holds no Terraform module.")
        for old in self._module.glob("*.tf"):
            old.unlink()
        hidden = shutil.ignore_patterns(".*", "*.tfstate*")
        shutil.copytree(
            source, self._module, ignore=hidden, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        self._run("init", "-input=false", "-no-color", quiet=True)

    def plan(self, nodes: int | None, *, destroy: bool = False) -> Change:
        cluster = self._cluster
        key_file = Path(cluster.public_key).expanduser()
        key = "" if destroy and not key_file.exists() else read_text(key_file).strip()
        if "PRIVATE KEY" in key:
            raise InputError(f"{cluster.public_key} is a private key. Name the .pub file.")
        self._prepare()
        outputs = self._outputs()
        before = len(outputs.get("hosts", ()))
        nodes = 0 if destroy else nodes or before or cluster.nodes
        fixed = {"location", "instance_type", "image", "allowed_cidrs", "disk_gib", "infiniband"}
        variables = cluster.model_dump(mode="json", include=fixed) | {
            "name": self.name,
            "nodes": nodes,
            "existing_nodes": before,
            "pinned_ib_network": outputs.get("ib_network"),
            "public_key": key,
        }
        if destroy:  # It must not depend on free capacity.
            variables |= {"nodes": before, "pinned_ib_network": outputs.get("ib_network") or "none"}
        write_json(self._module / _VARIABLES, variables)
        flags = "-input=false", "-no-color", _STATE, f"-var-file={_VARIABLES}", f"-out={_PLAN}"
        self._run("plan", *flags, *(["-destroy"] if destroy else []))
        changes = json.loads(self._run("show", "-json", _PLAN, quiet=True)).get(
            "resource_changes", ()
        )
        by_action = {
            action: [c["address"] for c in changes if action in c["change"]["actions"]]
            for action in ("create", "update", "delete")
        }
        return Change(nodes_before=before, nodes=nodes, **by_action)

    def apply(self) -> list[dict[str, str]]:
        """Carry out exactly what was last planned. Returns the hosts."""
        before = self._outputs().get("hosts", [])
        self._run("apply", "-input=false", "-no-color", _STATE, _PLAN)
        outputs, keys = self._outputs(), self._folder / CLUSTER_KEYS_FILE
        hosts: list[dict[str, str]] = outputs.get("hosts", [])
        for gone in (host for host in before if host not in hosts and keys.exists()):
            address = gone["login"].rpartition("@")[2]
            subprocess.run(["ssh-keygen", "-f", keys, "-R", address], capture_output=True)
        if not hosts:
            (self._folder / CLUSTER_TARGET_FILE).unlink(missing_ok=True)
            return hosts
        target = {
            "hosts": hosts,
            "folder": outputs["folder"],
            "infiniband": self._cluster.infiniband,
        }
        write_json(self._folder / CLUSTER_TARGET_FILE, {"format_version": FORMAT_VERSION, **target})
        return hosts
