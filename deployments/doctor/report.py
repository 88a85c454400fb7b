"""Running all checks for one target."""

from dataclasses import dataclass

from pixkiln.deployments.doctor.checks import Check, check_services, failed_job_check
from pixkiln.deployments.doctor.nodes import check_nodes
from pixkiln.deployments.doctor.trial import Throughput, Workload, measure_scaling, workload_for
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.jobs.backends.launchers import launcher_for


@dataclass(frozen=True, kw_only=True)
class Report:
    checks: list[Check]
    scaling: list[Throughput]
    workload: Workload | None
    """What was timed for `scaling`. It is None if nothing was."""


def examine(target_name: str, requested_nodes: int | None, *, scaling: bool) -> Report:
    launcher = launcher_for(load_settings().target(target_name))
    nodes = launcher.count_nodes(requested_nodes)
    service_checks = check_services()
    node_checks, ranks_per_node = check_nodes(launcher, nodes)
    checks = service_checks + node_checks

    throughputs = []
    if scaling and ranks_per_node:
        try:
            for throughput in measure_scaling(launcher, nodes, ranks_per_node):
                throughputs.append(throughput)
        except PixkilnError as error:  # The measurements before the failure are still reported.
            checks.append(failed_job_check("scaling", error))
    workload = workload_for(launcher) if throughputs else None
    return Report(checks=checks, scaling=throughputs, workload=workload)
