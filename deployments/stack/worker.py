"""One worker in the foreground, as a container or a service manager runs it.

A container's other processes are killed when its first one ends, and Prefect's worker tells its
runs nothing. So this stops them as `down` does, and waits while their jobs save a checkpoint.
"""

import logging
from contextlib import suppress

from pixkiln.deployments.pools import read_pool
from pixkiln.deployments.stack import lifecycle
from pixkiln.deployments.stack.connect import check_prefect
from pixkiln.deployments.stack.dead_runs import end_dead_runs
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.orchestration.servers.state import Stack
from pixkiln.tasks.runtime.failures import expected_failures
from pixkiln.tasks.runtime.home import lock

log = logging.getLogger(__name__)


def run_worker(role: str, limit: int | None) -> int:
    """`role` is a pool, or the work queue `promote`. Returns the exit status."""
    load_settings()  # Report a mistake in pixkiln.toml before any run meets it.
    check_prefect()
    pool_name = prefixed("gpu" if role == "gpu" else "cpu")
    pool = call_prefect(lambda client: read_pool(client, pool_name))
    if pool is None:
        raise PixkilnError(f"There is no work pool {pool_name}. Run: pixkiln deploy")

    service = f"worker-{prefixed(role)}"
    name = lifecycle.worker_name(service)
    arguments = ["prefect", "worker", "start", "--pool", pool_name, "--type", pool.type]
    arguments += ["--name", name, "--install-policy", "never"]
    arguments += ["--limit", str(limit)] if limit else []
    arguments += ["--work-queue", prefixed(role)] if role == "promote" else []

    def stop() -> None:
        lifecycle.stop(Stack(), [service], grace_seconds=lifecycle.WORKER_GRACE_SECONDS)
        if pool.type == "process":  # A run in a container of its own outlives its worker.
            with suppress(PixkilnError), expected_failures():  # Or else, at the next start.
                for run in end_dead_runs([name], lifecycle.live_run_ids):
                    log.info(f"The run {run} was interrupted. It can be retried in Prefect.")

    lifecycle.use_absolute_paths()
    with lock(name.replace(" ", "-"), f"this home has a {role} worker on this machine already"):
        stop()  # What a worker that was killed has left.
        try:
            return int(bool(lifecycle.spawn(service, arguments, {}).wait()))
        except KeyboardInterrupt:
            return 0
        finally:
            stop()
