"""The command that makes, resizes and destroys a Crusoe cluster. No flow does any of that."""

import sys
from dataclasses import asdict
from typing import Annotated, Literal

from cyclopts import Parameter

from pixkiln.deployments._cli.output import Json, show
from pixkiln.model_zoo._errors import InputError, PixkilnError


def cluster(
    action: Literal["plan", "up", "down"],
    name: Annotated[str | None, Parameter(help="Its name, if pixkiln.toml has several.")] = None,
    /,
    *,
    nodes: Annotated[int | None, Parameter(help="Grow or shrink to this many nodes.")] = None,
    yes: Annotated[bool, Parameter(help="Do not ask for confirmation.")] = False,
    json: Json = False,
) -> None:
    """Preview (plan), create or resize (up), or destroy (down) a Crusoe cluster to train on.

    Example:
      pixkiln cluster up big --nodes 4
    """
    # These import filelock and every settings model, which `--help` does not need.
    from pixkiln.deployments._cluster import Terraform
    from pixkiln.tasks._system.home import lock

    if nodes is not None and (nodes < 1 or action == "down"):
        raise InputError(
            "--nodes must be 1 or more, and applies only to plan and up. To remove all nodes, use "
            "down."
        )
    terraform = Terraform(name)
    with lock(f"cluster-{terraform.name}"):
        plan = terraform.plan(nodes, destroy=action == "down")
        record = {"name": terraform.name, **asdict(plan)}
        summary = (
            f"{terraform.name}: {plan.nodes_before} node(s) now, {plan.nodes} afterwards; "
            f"{len(plan.create)} resource(s) to create, {len(plan.update)} to change and "
            f"{len(plan.delete)} to destroy."
        )
        if action == "plan":
            show(json, record, summary)
            return
        if plan.has_changes and not yes:
            _confirm(summary)
        hosts = terraform.apply()

    if hosts:
        lines = [
            f"{terraform.name} has {len(hosts)} node(s), which cost money until you take it down.",
            f"Next: pixkiln doctor --target {terraform.name}",
        ]
    else:
        lines = [f"{terraform.name} is down."]
    show(json, record | {"hosts": hosts}, *lines)


def _confirm(summary: str) -> None:
    """Return only if the user types yes."""
    if not sys.stdin.isatty():
        raise InputError(f"{summary} There is no terminal to ask for confirmation, so add --yes.")
    prompt = f"{summary}\nDestroying a node also deletes its disk. To continue, type yes: "
    print(prompt, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() != "yes":
        raise PixkilnError("Nothing was changed.")
