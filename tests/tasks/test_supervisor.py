"""The supervising loop and the local launcher over real torchrun, with faults inside the ranks."""

import os
import signal
import zipfile

import psutil
import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._job import JobSpec
from pixkiln.tasks._config.settings import JobSettings
from pixkiln.tasks._config.targets.base import LocalTarget
from pixkiln.tasks._launch import claiming, gpus, jobs
from pixkiln.tasks._launch.backends.local import LocalLauncher
from pixkiln.tasks._launch.diagnosis import diagnose
from pixkiln.tasks._launch.launcher import ResourceRequest
from pixkiln.tasks._launch.supervisor import Supervisor
from tests.support.jobs import make_job, result, train_here

pytestmark = pytest.mark.usefixtures("home")

SABOTAGE = """
import os, signal, time
if "RANK" in os.environ:
    from pixkiln.model_zoo._trainer.learner import Learner
    def step(self, step, batches, real=Learner.step, rank=int(os.environ["RANK"])):
        {}
        return real(self, step, batches)
    Learner.step = step
"""


def supervise(fault="pass", processes=2, on_event=None, **policy):
    """`fault` is a line that each rank runs before each step."""
    with claiming.claim({"name": "test"}, job_id="job", flow_run_id="run", fresh=False) as job:
        make_job(job.folder)
        with zipfile.ZipFile(job.folder / "code.zip", "w") as code:
            code.writestr("sitecustomize.py", SABOTAGE.format(fault))
        events = []
        try:
            Supervisor(
                job=job,
                launcher=LocalLauncher(LocalTarget()),
                spec=JobSpec.read(job.folder),
                shape=ResourceRequest(processes=processes),
                policy=JobSettings(**policy),
                on_event=lambda event: (events.append(event), on_event and on_event(event)),
                is_cancelled=lambda: False,
            ).run()
        finally:
            ranks = [event["pid"] for event in events if event["kind"] == "rank"]
            assert ranks and not [pid for pid in ranks if is_alive(pid)]
    return job, events


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"


def test_r10_a_ranks_exception_is_the_message_and_is_not_retried():
    with pytest.raises(PixkilnError, match="Rank 1 failed: KeyError: 'lost'") as error:
        supervise("if (rank, step) == (1, 3): raise KeyError('lost')")
    assert "sitecustomize.py" in str(error.value) and "ChildFailedError" not in str(error.value)
    assert jobs.read_job("job").record.attempts == 1


def test_r10_a_killed_rank_is_named_once_the_retries_are_spent():
    with pytest.raises(PixkilnError, match=r"Rank 1 was ended by SIGKILL.*memory.*after 1 retries"):
        supervise("if (rank, step) == (1, 3): os.kill(os.getpid(), 9)", preemption_retries=1)


def test_r9_a_stall_stops_all_ranks():
    with pytest.raises(PixkilnError, match=r"stalled after step \d: no progress for 3 s"):
        supervise("if (rank, step) == (1, 3): time.sleep(600)", stall_seconds=3)


def test_out_of_memory_halves_the_pass_and_says_so(run_log):
    job, events = supervise("if self.micro_batch_size > 12: bytearray(2**60)", processes=1)
    assert [e["micro_batch_size"] for e in events if e["kind"] == "start"] == [24, 12]
    assert "Out of memory with 24 images" in run_log[0] and result(job.folder)["steps"] == 8


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_r1_ranks_checkpoint_when_torchrun_goes_and_repeat_no_step(tmp_path, number):
    def hit_torchrun_once(event):
        if event["kind"] == "metrics" and event["step"] == 2:
            os.kill(jobs.read_job("job").record.handle["pid"], number)

    job, events = supervise("time.sleep(0.4)", processes=1, on_event=hit_torchrun_once)
    assert [e["step"] for e in events if "lr" in e.get("values", {})] == [*range(1, 9)]
    assert result(job.folder)["resumed_from_step"] >= 2
    assert result(job.folder)["weights_sha256"] == train_here(make_job(tmp_path))["weights_sha256"]


def test_two_jobs_never_take_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(gpus, "visible_gpus", lambda _: ["GPU-a", "GPU-b", "GPU-c"])
    launchers, handles = [LocalLauncher(LocalTarget()) for _ in range(3)], []
    for number, (launcher, count) in enumerate(zip(launchers, (2, 2, 1), strict=True)):
        job = jobs.Job("job", jobs.JobRecord(settings={}, attempts=number + 1), tmp_path)
        handles.append(launcher.plan(job, ResourceRequest(processes=count)))
        handles[-1]["command"] = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; cat"]
        launcher.start(handles[-1])
    states = [launcher.poll(h).state for launcher, h in zip(launchers, handles, strict=True)]
    assert states == ["running", "waiting", "running"]
    launchers[0].stop(handles[0])
    launchers[1].poll(handles[1])
    for launcher, handle in zip(launchers, handles, strict=True):
        launcher.stop(handle)
    given = [(tmp_path / f"attempt-{n}.log").read_text().split()[-1] for n in (1, 2, 3)]
    assert given == ["GPU-a,GPU-b", "GPU-a,GPU-b", "GPU-c"]


def test_an_abort_is_an_error_unless_nccl_lost_a_peer():
    log = '@pixkiln {"kind": "pulse", "time": 0}\n'
    log += "  rank      : 1 (local_rank: 1)\n  exitcode  : -6 (pid: 9)\n"
    assert diagnose(log, 1).kind == "error"
    assert diagnose(f"Watchdog caught collective operation timeout\n{log}", 1).kind == "preempted"
