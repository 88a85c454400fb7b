"""All that talks to Ray: joining a cluster, sizing the actors, and running tasks with Ray Data.

Ray places the actors, and repeats the tasks of one that dies. pixkiln never starts a cluster.
"""

import logging
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.targets.ray import RayTarget, split_address
from pixkiln.tasks.evaluation.scorer import reserved_gpus
from pixkiln.tasks.prediction.planning import PredictionPlan
from pixkiln.tasks.prediction.ray_tasks import (
    Actor,
    ActorSetup,
    ActorSize,
    ModelFiles,
    score_in_actors,
)
from pixkiln.tasks.runtime.code import code_version
from pixkiln.tasks.runtime.home import cache
from pixkiln.tasks.storage.base import check_writable

log = logging.getLogger(__name__)

Resources = Mapping[str, float]
"""A node's numbers of "CPU" and "GPU", as Ray counts them."""

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A call that comes after the end would start a cluster.
}
_CONNECT_SECONDS = 10
_NODE_CHECK_SECONDS = 300
_JOIN = (
    "This machine must be one of its nodes, with the same versions of Ray and Python: "
    "ray start --address HOST:PORT --num-cpus 0"
)


def check_ray_installed() -> None:
    if not find_spec("ray"):
        raise InputError("A Ray target needs Ray. Run: pip install 'pixkiln[ray]'")


def score_on_ray(plan: PredictionPlan, target: RayTarget) -> None:
    with _connected(target) as ray:
        size, count = plan_actors(target, [node["Resources"] for node in _live_nodes(ray)])
        log.info(f"Scoring on Ray, with {_describe(size, count)}.")
        score_in_actors(plan, size, target.env, partial(_run_tasks, target, count))


def plan_actors(target: RayTarget, nodes: Sequence[Resources]) -> tuple[ActorSize, int]:
    """The size and the number of the actors. By default there is one for each GPU, or else core."""
    shapes = [ActorSize(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    shares = [max(1, node.cpus // node.gpus) for node in shapes if node.gpus and node.cpus]
    gpus = int(bool(shares)) if target.gpus is None else target.gpus
    cpus = target.cpus or (min(shares, default=1) if gpus else 1)
    fitting = (min(node.cpus // cpus, node.gpus if gpus else node.cpus) for node in shapes)
    count = target.actors or sum(fitting)
    if not count:
        raise PixkilnError(
            f"No node of the Ray cluster has {cpus} core(s) and {gpus} GPU(s). Add nodes, or "
            "change the target's cpus and gpus. If the cluster grows on demand, set its actors."
        )
    return ActorSize(cpus, gpus), count


def _describe(size: ActorSize, count: int) -> str:
    return f"up to {count} actor(s) of {size.cpus} core(s){' and one GPU' if size.gpus else ''}"


def _live_nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


@contextmanager
def _connected(target: RayTarget) -> Iterator[Any]:
    """Yield the module `ray`. A connection that the caller's own program has made is left open."""
    check_ray_installed()
    address = _reachable_address(target)
    os.environ.update(_ENVIRONMENT)
    import ray  # An optional extra, and slow to import.

    with ExitStack() as stack:
        if not ray.is_initialized():
            with _keeping_signal_handlers():
                _join(ray, address)
            stack.callback(_keeping_signal_handlers()(ray.shutdown))
        yield ray


def _reachable_address(target: RayTarget) -> str:
    """Ray itself would try a wrong address for minutes."""
    address = target.address
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        try:
            socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
        except ValueError as error:
            raise InputError(f'Ray\'s address is "{address}": {error}') from None
        except OSError as error:
            raise PixkilnError(
                f"Ray's head node at {address} cannot be reached ({error.strerror or error}). "
                "Start it, or correct the target's address."
            ) from None
    return address


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        # Ray's own message says what to do about a token.
        advice = "" if isinstance(error, ray.exceptions.AuthenticationError) else f" {_JOIN}"
        raise PixkilnError(f"Cannot join the Ray cluster at {address}: {reason}.{advice}") from None


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Ray replaces them as it connects and disconnects, but Prefect cancels a run with SIGTERM."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)


def _guard() -> Callable[[Callable[[], Any]], dict[str, Any]]:
    """A function that does some work on a node, if the node has the worker's pixkiln.

    Ray sends a nested function as code, so this one runs on a node without pixkiln too. It must
    not use pixkiln's names from this module, and the work must unpickle what it needs.
    """
    expected = code_version()

    def guarded(work: Callable[[], Any]) -> dict[str, Any]:
        import sys

        import ray

        reply = {"node": ray.util.get_node_ip_address(), "error": "", "result": b""}
        remedy = f"Install the worker's pixkiln[ray], {expected}, for {sys.executable} there."
        try:
            from pixkiln.model_zoo import errors
            from pixkiln.tasks.runtime import code

            if (found := code.code_version()) != expected:
                return reply | {"error": f"It has pixkiln {found}. {remedy}"}
            return reply | {"result": work()}
        except ImportError as error:
            return reply | {"error": f"{error}. {remedy}"}
        except errors.PixkilnError as error:
            return reply | {"error": str(error)}

    return guarded


def _run_tasks(
    target: RayTarget, count: int, setup: ActorSetup, model: ModelFiles, tasks: list[bytes]
) -> Generator[tuple[int, str, bytes], None, None]:
    import ray.data

    guarded = _guard()
    make_actor = pickle.dumps(partial(Actor, setup))
    stored_model = ray.put(model)

    class Score:  # It is nested for the same reason as `guarded`.
        actor: Any = None

        def __call__(self, task: dict[str, Any]) -> dict[str, Any]:
            return guarded(lambda: self.score(task["files"])) | {"index": task["index"]}

        def score(self, files: bytes) -> Any:
            self.actor = self.actor or pickle.loads(make_actor)(lambda: ray.get(stored_model))
            return self.actor.score(files)

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # It would repeat the run's own log.
    items = [{"index": index, "files": task} for index, task in enumerate(tasks)]
    dataset = ray.data.from_items(items, override_num_blocks=len(items))
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = target.stall_seconds
    count = min(count, len(tasks))
    pool = ray.data.ActorPoolStrategy(min_size=1, initial_size=count, max_size=count)
    scored = dataset.map(Score, compute=pool, num_cpus=setup.size.cpus, num_gpus=setup.size.gpus)
    batches: Any = scored.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    try:
        with closing(iter(batches)) as tables:
            for reply in (reply for table in tables for reply in table.to_pylist()):
                if reply["error"]:
                    raise PixkilnError(f"Ray node {reply['node']}: {reply['error']}")
                yield reply["index"], reply["node"], reply["result"]
    except ray.data.exceptions.ExecutionTimeoutError:
        raise PixkilnError(
            f"The Ray cluster has returned no rows for {target.stall_seconds:g} s. Check its free "
            "nodes with: ray status. The finished rows are kept for the next run."
        ) from None
    except ray.exceptions.RayTaskError:  # It is a bug, which needs its traceback.
        raise
    except ray.exceptions.RayError as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise PixkilnError(
            f"Ray has failed: {reason}. The finished rows are kept for the next run."
        ) from None


def check_cluster(target: RayTarget) -> tuple[str, dict[str, tuple[bool, str]]]:
    """The actors that a run would get, and by node whether it is ready, and what was found."""
    with _connected(target) as ray:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = [node for node in _live_nodes(ray) if node["Resources"].get("CPU")]
        size, count = plan_actors(target, [node["Resources"] for node in nodes])
        guarded = _guard()
        check = ray.remote(num_cpus=0)(lambda work: guarded(lambda: pickle.loads(work)()))
        replies = []
        for node in nodes:
            gpus = size.gpus and int(node["Resources"].get("GPU", 0))
            place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            work = pickle.dumps(partial(_check_this_node, target.env, gpus))
            replies.append(check.options(scheduling_strategy=place).remote(work))
        ray.wait(replies, num_returns=len(replies), timeout=_NODE_CHECK_SECONDS)
        findings = {}
        for number, (node, pending) in enumerate(zip(nodes, replies, strict=True)):
            try:
                reply = ray.get(pending, timeout=0)
            except ray.exceptions.RayError as error:
                reply = {"error": f"It did not answer: {' '.join(str(error).split())}"}
            name = f"node {number} ({node['NodeManagerAddress']})"
            findings[name] = not reply["error"], reply["error"] or reply["result"]
    return _describe(size, count), findings


def _check_this_node(env: dict[str, str], gpus: int) -> str:
    os.environ.update(env)
    check_writable(cache())
    if gpus:
        with reserved_gpus() as devices:
            if len(devices) < gpus:
                raise PixkilnError(
                    f"Ray counts {gpus} GPU(s), but torch can use {len(devices)}. Check nvidia-smi "
                    "there, and install a torch that is built for its driver's CUDA."
                )
    return f"pixkiln {code_version()}, {gpus} GPU(s), and a cache in {cache()}"
