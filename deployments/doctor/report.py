"""Running all checks for one target."""

from dataclasses import dataclass

from pixkiln.deployments.doctor.checks import Check, check_services, failed_job_check
from pixkiln.deployments.doctor.nodes import check_nodes
from pixkiln.deployments.doctor.trial import Throughput, Workload, measure_scaling, workload_for
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.config.targets.ray import RayTarget
from pixkiln.tasks.jobs.backends.launchers import launcher_for
from pixkiln.tasks.prediction.ray_cluster import check_cluster


@dataclass(frozen=True, kw_only=True)
class Report:
    checks: list[Check]
    scaling: list[Throughput]
    workload: Workload | None
    """What was timed for `scaling`. It is None if nothing was."""


def examine(target_name: str, requested_nodes: int | None, *, scaling: bool) -> Report:
    target = load_settings().any_target(target_name)
    if isinstance(target, RayTarget):
        if scaling or requested_nodes:
            raise InputError("--nodes and --scaling are for a target that trains, and not for Ray.")
        return Report(checks=check_services() + _check_ray(target), scaling=[], workload=None)
    launcher = launcher_for(target)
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


def _check_ray(target: RayTarget) -> list[Check]:
    try:
        actors, findings = check_cluster(target)
    except PixkilnError as error:
        return [Check("Ray", False, str(error))]
    nodes = [Check(name, ok, detail) for name, (ok, detail) in findings.items()]
    return [Check("Ray", True, f"a run gets {actors}"), *nodes]
