"""Running a short operation in a fork of this process, and killing it or cutting off its server.

A fork has imported everything, so a fault hits the operation's own work. It counts only if the
process died of the kill, or lost a message to the outage. The operation is then repeated.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from shutil import which
from typing import Any
from unittest import mock

import httpx
import pytest

from benchmarks.faults.relay import FORK, Relay
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.orchestration.servers.temporary import is_healthy
from pixkiln.tasks.registry import DEFAULT_ENVIRONMENT
from pixkiln.tasks.runtime.failures import expected_failures
from pixkiln.tasks.storage import s3_client
from tests.support.constants import set_constants
from tests.support.servers import s3_server
from tests.support.site import free_port, isolated, wait_for

FAILED, REFUSED = 10, 11
"""Exit statuses for pixkiln's own errors. Any other exception is a problem."""
SHORT_OUTAGE_SECONDS = 1
LONG_OUTAGE_SECONDS = 8
TIMEOUT_SECONDS = 300
CASES_PER_TIMING = 5


@dataclass(frozen=True, kw_only=True)
class Store:
    """Files and SQLite in a home, or else an MLflow server and an S3 server behind relays."""

    folder: Path
    environment: dict[str, str]
    relays: tuple[Relay, ...] = ()
    s3: Any = None
    """A client that goes past the relay."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One operation, ready to run. A state is a dict of facts, as `look` returns it."""

    run: Callable[[], object]
    retry: Callable[[], object] | None = None
    """If that is not the same as `run`."""
    look: Callable[[], dict]
    before: dict
    after: dict
    atomic: tuple[str, ...]
    """The facts that must all be as before, or all as after, however the operation ends."""


@contextmanager
def local_and_served_stores(folder):
    if not which("minio"):
        sys.exit("minio is not on the PATH: see docs/contributing.md.")
    environment = isolated(os.environ) | DEFAULT_ENVIRONMENT
    environment["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"  # A fork may share no connection.
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        # Otherwise each kill inside a promotion would cost half a minute, until its lock expires.
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        set_constants(patch, registry_lock_poll_seconds=0.001)

        mlflow_port = stack.enter_context(mlflow_server(folder))
        s3_address, s3 = stack.enter_context(s3_server(folder, which("minio")))
        ports = mlflow_port, httpx.URL(s3_address).port
        to_mlflow, to_s3 = (stack.enter_context(closing(Relay(port))) for port in ports)
        addresses = {"MLFLOW_TRACKING_URI": to_mlflow.address, "AWS_ENDPOINT_URL": to_s3.address}
        yield {
            "local": Store(
                folder=folder / "local", environment={"PIXKILN_HOME": f"{folder}/local/home"}
            ),
            "served": Store(
                folder=folder / "served",
                environment={"PIXKILN_HOME": f"{folder}/served/home"} | addresses,
                relays=(to_mlflow, to_s3),
                s3=s3,
            ),
        }


@contextmanager
def mlflow_server(folder):
    """It also serves the artifacts. Yields its port."""
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    command += ["--artifacts-destination", f"{folder}/artifacts"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "mlflow.log").open("w") as log:
        server = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}/health"), what="MLflow server")
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def silently():
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        yield


def start(function):
    def run():
        try:
            with expected_failures(), silently():
                function()
        except PixkilnError as error:
            print(f"  {str(error)[:150]}", flush=True)
            sys.exit(REFUSED if isinstance(error, InputError) else FAILED)

    process = FORK.Process(target=run)
    process.start()
    return process


def finish(process):
    """Returns the exit status. A process that hangs is killed."""
    process.join(TIMEOUT_SECONDS)
    process.kill()
    process.join()
    return process.exitcode


def kill(process, store, rng):
    """Returns whether the fault has hit, and whether the process ended as it may."""
    process.kill()
    status = finish(process)
    return status == -signal.SIGKILL, status in (0, -signal.SIGKILL)


def outage(process, store, rng):
    """A short one can be waited out. A long one may outlast the operation's retries."""
    seconds = rng.choice((rng.uniform(0.1, SHORT_OUTAGE_SECONDS), LONG_OUTAGE_SECONDS))
    for relay in store.relays:
        relay.losses.value, relay.is_cut.value = 0, True
    process.join(seconds)
    for relay in store.relays:
        relay.is_cut.value = False
    status = finish(process)
    return any(relay.losses.value for relay in store.relays), status in (0, FAILED)


FAULTS = {"kill": kill, "outage": outage}


def differences(state, expected, keys=None):
    return [key for key in keys or expected if state[key] != expected[key]]


class Trials:
    """One operation on one store, with a new case for each fault."""

    def __init__(self, prepare, store, rng):
        self._prepare = lambda: prepare(store, rng)
        self._store = store
        self._rng = rng
        self._cases = 0
        self._seconds = None
        self.problems = []

    def hit(self, fault):
        """Go on until a fault has hit. Returns whether the operation had taken effect by then."""
        with mock.patch.dict(os.environ, self._store.environment):
            if self._cases == 0:
                self._warm_up()
            while True:
                if self._seconds is None or self._cases % CASES_PER_TIMING == 0:
                    self._time()
                self._cases += 1
                has_hit, took_effect = self._try(fault)
                if has_hit:
                    return took_effect

    def _warm_up(self):
        case = self._prepare()
        with silently():
            case.run()
        s3_client.client().close()
        self._check_end(case, "without a fault")

    def _time(self):
        case, began = self._prepare(), time.monotonic()
        status = finish(start(case.run))
        self._seconds = time.monotonic() - began
        assert status == 0, f"status {status} without a fault"
        self._check_end(case, "without a fault")

    def _try(self, fault):
        case, began = self._prepare(), time.monotonic()
        process = start(case.run)
        # Later moments are likelier, because an operation reads first and writes last.
        share = math.sqrt(self._rng.random())
        process.join(share * self._seconds)
        if not process.is_alive():
            self._seconds = time.monotonic() - began
        has_hit, has_ended_well = FAULTS[fault](process, self._store, self._rng)
        when = f"{fault} at {share:.0%}"
        if not has_ended_well:
            self.problems.append(f"{when}: status {process.exitcode}")

        state = case.look()
        took_effect = not differences(state, case.after, case.atomic)
        if not took_effect and (keys := differences(state, case.before, case.atomic)):
            self.problems.append(f"{when}: {keys} neither as before nor as after")
        if process.exitcode != 0:
            status = finish(start(case.retry or case.run))
            if status != 0 and not (status == REFUSED and took_effect):
                self.problems.append(f"{when}: status {status} when repeated")
        self._check_end(case, when)
        return has_hit, took_effect

    def _check_end(self, case, when):
        state = case.look()
        for key in differences(state, case.after):
            found, wanted = (str(each[key])[-200:] for each in (state, case.after))
            self.problems.append(f"{when}: {key} is {found}, and not {wanted}")


def check_family(family, variants, stores, count, rng):
    """`variants` are triples of an operation, a store's name and a fault. Returns one check."""
    trials = {(prepare, name): Trials(prepare, stores[name], rng) for prepare, name, _ in variants}
    faults = Counter()
    late = problems = 0
    for _, (prepare, name, fault) in zip(range(count), cycle(variants)):
        trial = trials[prepare, name]
        took_effect = trial.hit(fault)
        faults[fault] += 1
        late += took_effect
        moment = "after" if took_effect else "before"
        print(f"{prepare.__name__}, {name}: {fault} {moment} it took effect", flush=True)
        while trial.problems:
            problems += 1
            print(f"  PROBLEM {trial.problems.pop(0)}", flush=True)
    text = (
        f"{family}: {faults['kill']} kills and {faults['outage']} outages, of which {late} left "
        f"the change made; {problems} problem(s)"
    )
    return text, not problems
