"""The command that checks a set-up before a job is paid for."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from pixkiln.deployments._cli.output import Json, columns, show


def doctor(
    *,
    target: Annotated[str, Parameter(help="The target whose nodes to check.")] = "local",
    nodes: Annotated[int | None, Parameter(help="How many of them.")] = None,
    scaling: Annotated[bool, Parameter(help="Also time training on 1, 2, 4 ... ranks.")] = False,
    json: Json = False,
) -> int:
    """Check the servers, the storage and a target's nodes, by running a small job there.

    Example:
      pixkiln doctor --target hpc --scaling
    """
    from pixkiln.deployments._doctor.nodes import check_nodes, failed_job, measure_scaling
    from pixkiln.deployments._doctor.services import check_services
    from pixkiln.deployments._doctor.trial import workload
    from pixkiln.model_zoo._errors import InputError, PixkilnError
    from pixkiln.tasks._config.settings import load_settings
    from pixkiln.tasks._launch.backends.registry import launcher_for

    if nodes is not None and nodes < 1:
        raise InputError(f"nodes is {nodes}: it must be 1 or more.")
    chosen = load_settings().target(target)
    count = (launcher := launcher_for(chosen)).count_nodes(nodes)
    with redirect_stdout(sys.stderr):
        checks = check_services()
        found, processes = check_nodes(
            launcher, count, infiniband=getattr(chosen, "infiniband", False)
        )
        rates: list[dict[str, float]] = []
        try:
            rates.extend(
                measure_scaling(launcher, count, processes) if scaling and processes else ()
            )
        except PixkilnError as error:  # The rates so far stay.
            found.append(failed_job("scaling", error))
    checks += found
    lines = columns(("ok" if c.ok else "FAILED", c.name, c.detail) for c in checks)
    if rates:
        network, size, batch = workload(launcher.gpus > 0)
        rows = (
            (r["nodes"], r["ranks"], f"{r['images_per_second']:,.0f}", f"{r['efficiency']:.0%}")
            for r in rates
        )
        lines += ["", f"{network} at {size} px, with {batch} images a rank in each step:"]
        lines += columns([("nodes", "ranks", "images/s", "efficiency"), *rows])
        lines.append("A run's batch size is global: left as it is, it scales less well than this.")
    ok = all(check.ok for check in checks)
    show(json, {"ok": ok, "checks": list(map(asdict, checks)), "scaling": rates}, *lines)
    return 0 if ok else 1
