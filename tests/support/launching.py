"""Running jobs on any target, without a flow."""

import os
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from pixkiln.model_zoo.events import emit
from pixkiln.model_zoo.job import JobSpec
from pixkiln.tasks.config.settings import JobSettings, Settings
from pixkiln.tasks.jobs.backends.launchers import launcher_for
from pixkiln.tasks.jobs.backends.local import LocalLauncher
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.jobs.launcher import CODE_FILE, Launcher, ResourceRequest
from pixkiln.tasks.jobs.staging import write_code
from pixkiln.tasks.jobs.supervisor import Supervisor
from tests.support.environments import STARTUP
from tests.support.jobs import events_in, make_job, result, train_in_process

# A job's code comes first on the path, so this hides the tests' usual sitecustomize.
_SITECUSTOMIZE = """
import os, time
{usual_sitecustomize}
if "RANK" in os.environ:
    from pixkiln.model_zoo.trainer.learner import Learner
    rank = int(os.environ["RANK"])
    real_step = Learner.step

    def patched_step(self, step, *arguments):
        {line}
        return real_step(self, step, *arguments)

    Learner.step = patched_step
"""


def launcher(table):
    """The launcher for a `[targets.test]` table."""
    return launcher_for(Settings(targets={"test": table}).target("test"))


def without_torchrun():
    """In this block, a local job of one rank trains in this process, before `start` returns.

    Starting torchrun and a rank takes longer than the rest of a tiny train run.
    """
    start_torchrun = LocalLauncher.start

    def start(local_launcher, handle):
        folder = Path(handle["job"])
        spec = JobSpec.read(folder)
        if handle["processes"] > 1 or spec.strategy != "ddp" or spec.checkup:
            start_torchrun(local_launcher, handle)
            return
        stdout = os.dup(1)
        try:
            with Path(handle["log"]).open("ab") as log:
                os.dup2(log.fileno(), 1)
            emit("began", node=0)
            train_in_process(folder)
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)

    return mock.patch.multiple(LocalLauncher, start=start, standing_by=Launcher.standing_by)


def staged_job(folder, **changes):
    """A small job that is ready to start. `changes` are the arguments of `make_job`."""
    write_code(make_job(folder, **changes))
    return Job("job", JobRecord(settings={}), folder)


def run_before_each_step(job, line):
    """Make each rank run a line of Python, which may use `rank`, `step` and the learner `self`."""
    run_at_startup(job, before_each_step(line))


def before_each_step(line):
    """The text of a sitecustomize.py that does that."""
    usual_sitecustomize = (STARTUP / "sitecustomize.py").read_text()
    return _SITECUSTOMIZE.format(usual_sitecustomize=usual_sitecustomize, line=line)


def run_at_startup(job, code):
    """Make each Python process of the job run this code first."""
    with zipfile.ZipFile(job.folder / CODE_FILE, "a") as archive:
        archive.writestr("sitecustomize.py", code)


def begin(job, job_launcher):
    """Start the job's next attempt, and return its handle."""
    job.record.attempts += 1
    job.record.handle = job_launcher.plan(job, ResourceRequest())
    job_launcher.start(job.record.handle)
    return job.record.handle


def logged(job, kind):
    """The newest attempt's events of one kind."""
    return events_in(job.log().read_text(), kind) if job.log().exists() else []


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_job(job, table, on_event=lambda _: None, **resources):
    """Run the job to its end under the supervisor."""
    job.record.target = table
    Supervisor(
        job=job,
        launcher=launcher(table),
        spec=JobSpec.read(job.folder),
        resources=ResourceRequest(**resources),
        policy=JobSettings(preemption_retries=1),
        on_event=on_event,
        is_cancelled=lambda: False,
    ).run()


def check_probe_runs(folder, table):
    """Run a probe with 50 of its features cached, and compare it with one that ran here."""
    reference = make_job(folder / "reference", "probe", network="simple_cnn")
    train_in_process(reference)
    features = np.load(reference / "new_features.npy")

    job = staged_job(folder / "probe", recipe="probe", network="simple_cnn")
    rows = np.load(job.folder / "probe.npy")
    rows["is_cached"][:50] = True
    np.save(job.folder / "probe.npy", rows)
    np.save(job.folder / "cached_features.npy", features[:50])
    run_job(job, table)

    assert job.record.attempts == 1
    assert len(logged(job, "rank")) == 2
    np.testing.assert_allclose(np.load(job.folder / "new_features.npy"), features[50:], atol=1e-3)
    held_out = np.load(job.folder / "held_out.npz")
    assert held_out.files == np.load(reference / "held_out.npz").files
    accuracy = result(job.folder)["validation"]["accuracy"]
    assert accuracy == result(reference)["validation"]["accuracy"]
