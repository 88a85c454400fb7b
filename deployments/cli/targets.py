"""The commands that check a target, make a Crusoe cluster, and list Clore's servers.

No flow makes, resizes or destroys a cluster.
"""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from pixkiln.deployments.cli.options import Json, flags_from, format_columns, show
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.parameters import OffersParameters

if TYPE_CHECKING:
    from pixkiln.deployments.doctor.report import Report
    from pixkiln.tasks.jobs.backends.clore.offers import Offer


_MAX_OFFERS_SHOWN = 20
_HEADER = (
    "server",
    "GPUs",
    "memory",
    "reliability",
    "an hour, with fees",
    "download",
    "likely cost",
)


def doctor(
    *,
    target: Annotated[str, Parameter(help="The target whose nodes to check.")] = "local",
    nodes: Annotated[int | None, Parameter(help="How many nodes to check.")] = None,
    scaling: Annotated[bool, Parameter(help="Also time training on 1, 2, 4 ... ranks.")] = False,
    json: Json = False,
) -> int:
    """Check the servers, each champion, the storage and a target's nodes, with a small job there.

    Example:
      pixkiln doctor --target hpc --scaling
    """
    from pixkiln.deployments.doctor.report import examine  # Imports numpy and httpx.

    if nodes is not None and nodes < 1:
        raise InputError(f"nodes is {nodes}: it must be 1 or more.")
    with redirect_stdout(sys.stderr):  # Only the report goes to stdout.
        report = examine(target, nodes, scaling=scaling)

    ok = all(check.ok for check in report.checks)
    record = {
        "ok": ok,
        "checks": [asdict(check) for check in report.checks],
        "scaling": [asdict(throughput) for throughput in report.scaling],
    }
    rows = [("ok" if check.ok else "FAILED", check.name, check.detail) for check in report.checks]
    show(json, record, *format_columns(rows), *_scaling_lines(report))
    return 0 if ok else 1


def _scaling_lines(report: "Report") -> list[str]:
    workload = report.workload
    if not workload:
        return []
    header = ("nodes", "ranks", "images/s", "efficiency")
    rows = [
        (each.nodes, each.ranks, f"{each.images_per_second:,.0f}", f"{each.efficiency:.0%}")
        for each in report.scaling
    ]
    return [
        "",
        f"{workload.network} at {workload.image_size} px, "
        f"with {workload.batch_size_per_rank} images a rank in each step:",
        *format_columns([header, *rows]),
        "A real run's batch_size is global. To scale this well, raise it with the number of ranks.",
    ]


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
    from pixkiln.deployments.cluster import Terraform
    from pixkiln.tasks.runtime.home import lock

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


@flags_from(OffersParameters)
def offers(*, json: Json = False, **values: Any) -> None:
    """List the free Clore servers that match, best first. It needs no key, and rents nothing.

    Example:
      pixkiln offers --gpu-type "RTX 4090" --max-price 0.50
    """
    params = validate_model(OffersParameters, values)

    # These import httpx and every settings model, which `--help` does not need.
    from pixkiln.tasks.config.settings import load_settings
    from pixkiln.tasks.config.targets.clore import CloreTarget
    from pixkiln.tasks.jobs.backends.clore import costs
    from pixkiln.tasks.jobs.backends.clore.api import CloreClient
    from pixkiln.tasks.jobs.backends.clore.offers import matching_offers

    target = load_settings().target(params.target)
    if not isinstance(target, CloreTarget):
        raise InputError(f'"{params.target}" is not a Clore target.')
    overrides = params.model_dump(exclude={"target"}, exclude_none=True)
    target = target.for_run(params.target, overrides)

    matches, summary = matching_offers(CloreClient(target.api_url).servers(), target)
    workload = costs.Workload()
    priced = [
        (offer, costs.likely_cost(offer, target, workload))
        for offer in costs.ranked(matches, target, workload)
    ]
    rows = [_table_row(offer, cost) for offer, cost in priced[:_MAX_OFFERS_SHOWN]]
    table = format_columns([_HEADER, *rows]) if rows else []
    records = [asdict(offer) | {"likely_cost": cost} for offer, cost in priced]
    show(json, {"offers": records}, *table, summary)


def _table_row(offer: "Offer", likely_cost: float) -> tuple[str, ...]:
    return (
        str(offer.server),
        f"{offer.gpus} x {offer.gpu_type}",
        f"{offer.gpu_memory_gb:g} GB",
        f"{offer.reliability:.1%}",
        f"${offer.price_per_hour:.3f}",
        f"{offer.download_mbps:,.0f} Mb/s" if offer.download_mbps else "unknown",
        f"${likely_cost:.2f}",
    )
