import logging
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from pixkiln.tasks import registry
from pixkiln.tasks.orchestration.servers.prefect_internals import flush_logs_and_events
from tests.support import scheduling
from tests.support.constants import set_constants
from tests.support.environments import STARTUP, without_pixkiln
from tests.support.images import REAL_DATA
from tests.support.site import Site, isolated

# Before Prefect is imported: no test may find a real server, profile, account or model hub.
_scratch = tempfile.TemporaryDirectory()
_environment = isolated(os.environ)
os.environ.clear()
os.environ.update(
    _environment | registry.DEFAULT_ENVIRONMENT,  # These were set when it was imported.
    PIXKILN_HOME=f"{_scratch.name}/home",
    PREFECT_HOME=f"{_scratch.name}/prefect",
    PREFECT_SERVER_ALLOW_EPHEMERAL_MODE="false",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(STARTUP), os.getenv("PYTHONPATH"))))
# The tests start hundreds of Python processes. Each module should be compiled only once.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.fsync = lambda _: None  # As in the processes that the tests start.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # In a background job; some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` and xdist read the marks.
def pytest_collection_modifyitems(config, items):
    scheduling.mark_stack_tests_as_full(items)
    if config.getoption("loadgroup", default=False):
        scheduling.group_and_sort(items, config.workerinput["workercount"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Stop the shared stack once this worker moves on to other tests. Idle servers use the CPU."""
    stack = item.funcargs.get("stack") if item.funcargs else None
    try:
        return (yield)
    finally:
        if stack and not (nextitem and scheduling.uses_stack(nextitem)):
            flush_logs_and_events()
            stack.down()


@pytest.fixture
def need():
    """`need(present, what)` skips the test if something is missing. In CI it fails the test."""

    def check(present, what, *, only_in_ci=False):
        if not present and os.environ.get("CI"):
            pytest.fail(f"needs {what}")
        if not present and not only_in_ci:
            pytest.skip(f"needs {what}")
        return present

    return check


@pytest.fixture
def real_data(need):
    need(REAL_DATA.is_dir(), f"the real data in {REAL_DATA} (PIXKILN_TEST_DATA)")
    return REAL_DATA


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty PIXKILN_HOME for this process."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("PIXKILN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    """One PIXKILN_HOME for a file's tests. Making a registry's database takes seconds."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXKILN_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """The home of the shared servers and workers. Tests use it through `site`."""
    with Site(tmp_path_factory.mktemp("stack")) as site:
        yield site


@pytest.fixture
def shortcuts():
    """Flows in this process train without torchrun, and predict without ONNX Runtime.

    A test that is about either of those calls `shortcuts.close()` first.
    """
    from tests.support.launching import without_torchrun
    from tests.support.predictions import without_onnx

    with ExitStack() as patches:
        patches.enter_context(without_torchrun())
        patches.enter_context(without_onnx())
        yield patches


@pytest.fixture
def site(stack, shortcuts, monkeypatch):
    """The shared stack, running. Flows and commands that are called in this process use it too.

    A test that uses it is marked `full`. Give each model and job a name that no other test uses.
    """
    from prefect.settings import PREFECT_API_URL, temporary_settings

    if not stack.is_up:
        stack.up()
    monkeypatch.setenv("PIXKILN_HOME", str(stack.home))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", stack.addresses["MLFLOW_TRACKING_URI"])
    with temporary_settings({PREFECT_API_URL: stack.addresses["PREFECT_API_URL"]}):
        yield stack
    stack.configure("")


@pytest.fixture
def run_log():
    """The lines that pixkiln logs in this process."""
    lines = []
    log = logging.getLogger("pixkiln")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield lines
    log.removeHandler(handler)


@pytest.fixture(scope="session")
def node_python(tmp_path_factory):
    """A Python that has torch, but neither pixkiln, Prefect, MLflow nor timm."""
    return without_pixkiln(tmp_path_factory.mktemp("node"), "prefect", "mlflow", "timm") / "python"


@pytest.fixture
def hosts(need, tmp_path, node_python):
    from tests.support.hosts import SSHD, two_hosts

    need(os.geteuid() == 0 and shutil.which(SSHD) and shutil.which("nc"), "root, sshd and nc")
    with two_hosts(tmp_path / "hosts", node_python) as found:
        yield found


@pytest.fixture
def slurm(need, node_python, tmp_path, monkeypatch):
    from tests.support.slurm import slurm_cluster

    need(os.geteuid() == 0 and shutil.which("/usr/sbin/slurmctld"), "root and Slurm")
    monkeypatch.setenv("HOME", str(tmp_path))  # Its login shells must not run the user's profile.
    with tempfile.TemporaryDirectory() as folder, slurm_cluster(Path(folder), node_python) as found:
        yield found


@pytest.fixture
def market(need, node_python, tmp_path):
    from tests.support.clore import clore_market
    from tests.support.hosts import SSHD

    need(os.geteuid() == 0 and shutil.which(SSHD), "root and sshd")
    with clore_market(tmp_path / "market", node_python) as found:
        yield found
    assert not any(order["beside"] for order in found.ours()), "two orders were open at once"


@pytest.fixture
def quick_market(market, monkeypatch):
    """For launchers in this process, which do not wait out the rate limits."""
    from tests.support.clore import KEY

    monkeypatch.setenv("CLORE_API_KEY", KEY)
    set_constants(monkeypatch, clore_rate_limit_seconds={"request": 0, "create": 0})
    return market


@pytest.fixture
def kubernetes(need, node_python, monkeypatch):
    from tests.support.kubernetes import kubernetes_cluster

    need(os.geteuid() == 0 and shutil.which("kube-apiserver"), "root and Kubernetes")
    with (
        tempfile.TemporaryDirectory() as folder,
        kubernetes_cluster(Path(folder), node_python) as cluster,
    ):
        for name, value in cluster.variables.items():
            monkeypatch.setenv(name, value)
        yield cluster


@pytest.fixture
def gpus(monkeypatch):
    from tests.support.pretend_gpu import pretend_gpus

    with pretend_gpus(monkeypatch) as found:
        yield found
