"""A job, a rental or a user's file must not be lost when a site or the worker misbehaves."""

import os

import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import JobSpec
from pixkiln.tasks.config.settings import JobSettings
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs import claiming
from pixkiln.tasks.jobs.backends.clore import api, ledger, reaper
from pixkiln.tasks.jobs.backends.kubernetes import states
from pixkiln.tasks.jobs.backends.kubernetes.kubectl import Kubectl
from pixkiln.tasks.jobs.backends.remote import RemoteJob
from pixkiln.tasks.jobs.backends.shell import Shell, UnreachableError
from pixkiln.tasks.jobs.launcher import ResourceRequest
from pixkiln.tasks.jobs.supervisor import Supervisor
from tests.support.constants import set_constants
from tests.support.images import write
from tests.support.launching import launcher, staged_job

pytestmark = pytest.mark.usefixtures("home")


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Its sbatch accepts every job, and its Python has every package."""
    programs = write(tmp_path / "bin", {"sbatch": b"#!/bin/sh\necho 17", "squeue": b"#!/bin/sh"})
    for program in programs.iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    folder = str(tmp_path / "scratch")
    return {"kind": "slurm", "folder": folder, "python": "true", "start_seconds": 0.01}


def test_an_order_is_cancelled_even_if_the_ledger_cannot_be_written(monkeypatch):
    rental = ledger.Rental(
        id="key-1",
        job_id="job",
        job_key="key",
        settings=CloreTarget(budget=1).model_dump(),
        server=1,
        gpus=1,
        price_per_hour=0.4,
        dollars_per_coin=1,
        budget=1,
        earlier_orders=[],
        order=7,
    )
    rental.folder.mkdir(parents=True)
    rental.save()
    os.utime(rental.folder, (0, 0))
    cancelled = []
    monkeypatch.setattr(api.CloreClient, "cancel", lambda _, order: cancelled.append(order))
    for listing in ("open_orders", "all_orders"):
        monkeypatch.setattr(api.CloreClient, listing, lambda _: [])
    monkeypatch.setattr(ledger, "write_json", raising(OSError("No space left on device")))
    ended, errors = reaper.reap()
    assert (cancelled, len(ended), errors) == ([7], 1, [])


def test_a_job_that_slurm_may_have_queued_is_not_forgotten(slurm, tmp_path, monkeypatch):
    set_constants(monkeypatch, host_retry_seconds=0.01)
    run = Shell.run

    def go_down_after_sbatch(shell, script, *arguments):
        if "sbatch" in script:
            monkeypatch.setattr(Shell, "run", raising(UnreachableError("no answer")))
        return run(shell, script, *arguments)

    monkeypatch.setattr(Shell, "run", go_down_after_sbatch)
    job = staged_job(tmp_path / "job")
    job.record.target = slurm
    supervisor = Supervisor(
        job=job,
        launcher=launcher(slurm),
        spec=JobSpec.read(job.folder),
        resources=ResourceRequest(),
        policy=JobSettings(),
        on_event=print,
        is_cancelled=lambda: False,
    )
    with pytest.raises(PixkilnError, match="no answer"):
        supervisor.run()
    with pytest.raises(PixkilnError, match="may still be queued"):
        claiming.leave_target(job, must_leave_queue=True)
    assert job.record.handle["attempt"] == 1


def test_pruning_the_remote_store_deletes_only_pixkilns_files(slurm, tmp_path):
    names = ["a" * 32, "a" * 32 + ".Xy12zQ", "thesis.csv", f"mine/{'b' * 32}"]
    store = write(tmp_path / "scratch/store", dict.fromkeys(names, b"old"))
    for name in names:
        os.utime(store / name, (0, 0))
    backend = launcher(slurm)
    handle = backend.plan(staged_job(tmp_path / "job"), ResourceRequest())
    RemoteJob(Shell(None), handle).send()
    assert [(store / name).exists() for name in names] == [False, False, True, True]


def test_an_init_container_that_cannot_start_or_fails_is_named():
    def pod(init_state):
        status = {
            "containerStatuses": [{"state": {"waiting": {"reason": "PodInitializing"}}}],
            "initContainerStatuses": [{"state": init_state}],
        }
        return {"metadata": {"name": "p"}, "status": status}

    assert states.is_stuck(states.why_pending(pod({"waiting": {"reason": "ImagePullBackOff"}})))
    failed = pod({"terminated": {"exitCode": 1, "reason": "Error", "message": "no token"}})
    assert states.error_message([failed]) == "Error: no token"


def test_a_job_is_deleted_even_if_its_status_may_not_be_read(tmp_path, monkeypatch):
    staging = {"folder": str(tmp_path / "stage"), "claim": "shared"}
    backend = launcher({"kind": "kubernetes", "image": "pixkiln", **staging})
    handle = backend.plan(staged_job(tmp_path / "job"), ResourceRequest())
    deleted = []
    monkeypatch.setattr(Kubectl, "get", raising(PixkilnError("forbidden")))
    monkeypatch.setattr(Kubectl, "delete", lambda _, names: deleted.extend(names))
    with pytest.raises(PixkilnError, match="forbidden"):
        backend.stop(handle)
    assert f"job/{handle['object']}" in deleted
