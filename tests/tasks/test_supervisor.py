"""The supervisor and the local launcher, with real torchrun and failures inside the ranks."""

import os
import signal
import zipfile
from pathlib import Path

import psutil
import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import JobSpec
from pixkiln.tasks.config.settings import JobSettings
from pixkiln.tasks.config.targets.base import LocalTarget
from pixkiln.tasks.jobs import claiming, jobs
from pixkiln.tasks.jobs.attempt_log import Failure, diagnose
from pixkiln.tasks.jobs.backends import standby
from pixkiln.tasks.jobs.backends.local import LocalLauncher
from pixkiln.tasks.jobs.launcher import CODE_FILE, ResourceRequest
from pixkiln.tasks.jobs.supervisor import Supervisor
from pixkiln.tasks.runtime import machine
from tests.support import launching
from tests.support.jobs import make_job, result, train_in_process
from tests.support.launching import is_alive, run_at_startup
from tests.support.site import wait_for

pytestmark = pytest.mark.usefixtures("home")
FEATURES_OF_60_IMAGES = """
    from pixkiln.model_zoo.probe.features import Extractor
    extract = Extractor.__call__

    def with_little_memory(self, pixels):
        if len(pixels) > 60:
            raise MemoryError
        return extract(self, pixels)

    Extractor.__call__ = with_little_memory
"""


def supervise(before_each_step, processes=2, on_event=lambda _: None, job_changes=None, **policy):
    """Run a job of eight steps, and check that no rank survives it. Returns the job and events."""
    events = []

    def record_event(event):
        events.append(event)
        on_event(event)

    with claiming.claim({"name": "test"}, job_id="job", flow_run_id="run", fresh=False) as job:
        make_job(job.folder, **job_changes or {})
        run_at_startup(job, launching.before_each_step(before_each_step) + FEATURES_OF_60_IMAGES)
        try:
            Supervisor(
                job=job,
                launcher=LocalLauncher(LocalTarget()),
                spec=JobSpec.read(job.folder),
                resources=ResourceRequest(processes=processes),
                policy=JobSettings(**policy),
                on_event=record_event,
                is_cancelled=lambda: False,
            ).run()
        finally:
            rank_pids = [event["pid"] for event in events if event["kind"] == "rank"]
            assert rank_pids
            assert not any(map(is_alive, rank_pids))
    return job, events


@pytest.mark.full
def test_a_ranks_exception_is_the_message_and_is_not_retried():
    """bytedance/HLLM issue 9"""
    with pytest.raises(PixkilnError, match="Rank 1 failed: KeyError: 'lost'") as error:
        supervise("if (rank, step) == (1, 3): raise KeyError('lost')")
    assert "sitecustomize.py" in str(error.value)
    assert "ChildFailedError" not in str(error.value)
    assert jobs.read_job("job").record.attempts == 1


@pytest.mark.full
def test_a_killed_rank_is_named_once_the_retries_are_spent():
    """bytedance/HLLM issue 9"""
    with pytest.raises(PixkilnError, match=r"Rank 1 was ended by SIGKILL.*memory.*after 1 retries"):
        supervise("if (rank, step) == (1, 3): os.kill(os.getpid(), 9)", preemption_retries=1)


@pytest.mark.full
def test_a_stall_stops_all_ranks():
    """alan-turing-institute/autocast issue 381"""
    with pytest.raises(PixkilnError, match=r"stalled after step \d: no progress for 3 s"):
        supervise("if (rank, step) == (1, 3): time.sleep(600)", stall_seconds=3)


@pytest.mark.full
def test_out_of_memory_halves_the_micro_batch_and_says_so(run_log):
    job, events = supervise("if self.micro_batch_size > 12: bytearray(2**60)", processes=1)
    starts = [event for event in events if event["kind"] == "start"]
    assert [event["micro_batch_size"] for event in starts] == [24, 12]
    assert "Out of memory with 24 images" in run_log[0]
    assert result(job.folder)["steps"] == 8


@pytest.mark.full
def test_a_probe_that_runs_out_of_memory_computes_its_features_in_smaller_batches():
    job, events = supervise(
        "pass", processes=1, job_changes={"recipe": "probe", "network": "simple_cnn"}
    )
    sizes = [event["micro_batch_size"] for event in events if event["kind"] == "features"]
    assert (sizes[0], sizes[-1]) == (120, 60)
    assert job.record.attempts == 2


@pytest.mark.full
def test_a_failure_after_the_choice_to_compile_resumes_without_compiling(run_log):
    """pytorch/pytorch issue 93797"""
    announce = "__import__('pixkiln.model_zoo.events').model_zoo.events.emit('compiling')"
    is_auto = "self.context.job.recipe.compile == 'auto'"
    job, _ = supervise(f"if step == 3 and {is_auto}: {announce}; 1 / 0", processes=1)
    assert "Resuming without compiling" in run_log[0]
    assert result(job.folder)["steps"] == 8


@pytest.mark.full
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_ranks_checkpoint_when_torchrun_is_ended_and_repeat_no_step(tmp_path, signal_number):
    """PrefectHQ/prefect issue 20979"""

    def signal_torchrun_once(event):
        if event["kind"] == "metrics" and event["step"] == 2:
            os.kill(jobs.read_job("job").record.handle["pid"], signal_number)

    job, events = supervise("time.sleep(0.4)", processes=1, on_event=signal_torchrun_once)
    trained_steps = [event["step"] for event in events if "lr" in event.get("values", {})]
    assert trained_steps == list(range(1, 9))
    assert result(job.folder)["resumed_from_step"] >= 2
    uninterrupted = train_in_process(make_job(tmp_path))
    assert result(job.folder)["weights_sha256"] == uninterrupted["weights_sha256"]


def single_rank():
    return LocalLauncher(LocalTarget()), ResourceRequest(processes=1, needs_torchrun=False)


def start_stub(job, launcher, resources, program):
    """Start an attempt whose copy of the trainer is this program. Returns its handle."""
    with zipfile.ZipFile(job.folder / CODE_FILE, "w") as archive:
        for package in ("pixkiln", "pixkiln/model_zoo"):
            archive.writestr(f"{package}/__init__.py", "")
        archive.writestr("pixkiln/model_zoo/trainer.py", f"import os, sys, time\n{program}")
    job.record.attempts += 1
    handle = launcher.plan(job, resources)
    launcher.start(handle)
    return handle


def standbys():
    children = psutil.Process().children()
    return [each for each in children if is_alive(each.pid) and standby.__file__ in each.cmdline()]


def test_a_standby_runs_the_jobs_own_code_and_another_process_can_stop_it(tmp_path, monkeypatch):
    monkeypatch.setattr("pixkiln.model_zoo.node.gpus.LOCK_FOLDER", tmp_path)
    monkeypatch.setattr(machine, "visible_gpus", lambda _: ["GPU-a"])
    job = jobs.Job("job", jobs.JobRecord(settings={}), tmp_path)
    launcher, resources = single_rank()
    facts = "sys.argv[1], os.environ['CUDA_VISIBLE_DEVICES'], 'torch' in sys.modules"
    with launcher.standing_by(resources):
        (waiting,) = standbys()
        handle = start_stub(job, launcher, resources, f"print({facts}); time.sleep(300)")
    assert handle["pid"] == waiting.pid
    wait_for(lambda: f"{tmp_path} GPU-a True" in job.log().read_text(), 120)
    held = {Path(file.path) for file in waiting.open_files()}
    assert len({path for path in held if path.parent == tmp_path} - {job.log()}) == 1  # The GPU.

    restarted, _ = single_rank()
    assert restarted.poll(handle).state == "running"
    restarted.stop(handle)
    wait_for(lambda: launcher.poll(handle).state == "ended", 20)
    assert launcher.poll(handle).failure == Failure("preempted", "Rank 0 was ended by SIGTERM.")


def test_a_standby_that_is_unused_ends_and_one_that_has_died_is_replaced(tmp_path):
    job = jobs.Job("job", jobs.JobRecord(settings={}), tmp_path)
    launcher, resources = single_rank()
    with launcher.standing_by(resources):
        (unused,) = standbys()
    assert not is_alive(unused.pid)

    with launcher.standing_by(resources):
        (killed,) = standbys()
        killed.kill()
        wait_for(lambda: not is_alive(killed.pid), 20)
        handle = start_stub(job, launcher, resources, "os.kill(os.getpid(), 14)")
    wait_for(lambda: launcher.poll(handle).state == "ended", 60)
    assert launcher.poll(handle).failure == Failure("error", "Rank 0 was ended by SIGALRM.")


def test_two_jobs_never_take_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("pixkiln.model_zoo.node.gpus.LOCK_FOLDER", tmp_path)
    monkeypatch.setattr(machine, "visible_gpus", lambda _: ["GPU-a", "GPU-b", "GPU-c"])

    def start(attempt, gpu_count):
        """In place of torchrun, start a command that prints its GPUs and waits to be stopped."""
        launcher = LocalLauncher(LocalTarget())
        job = jobs.Job("job", jobs.JobRecord(settings={}, attempts=attempt), tmp_path)
        handle = launcher.plan(job, ResourceRequest(processes=gpu_count))
        handle["command"] = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; cat"]
        launcher.start(handle)
        return launcher, handle

    attempts = [start(1, gpu_count=2), start(2, gpu_count=2), start(3, gpu_count=1)]
    states = [launcher.poll(handle).state for launcher, handle in attempts]
    assert states == ["running", "waiting", "running"]

    first_launcher, first_handle = attempts[0]
    second_launcher, second_handle = attempts[1]
    first_launcher.stop(first_handle)
    second_launcher.poll(second_handle)
    for launcher, handle in attempts:
        launcher.stop(handle)
    logs = [(tmp_path / f"attempt-{attempt}.log").read_text() for attempt in (1, 2, 3)]
    assert [log.split()[-1] for log in logs] == ["GPU-a,GPU-b", "GPU-a,GPU-b", "GPU-c"]


def test_an_abort_is_an_error_unless_nccl_lost_a_peer():
    log = '@pixkiln {"kind": "pulse", "time": 0}\n'
    log += "  rank      : 1 (local_rank: 1)\n  exitcode  : -6 (pid: 9)\n"
    assert diagnose(log, 1).kind == "error"
    assert diagnose(f"Watchdog caught collective operation timeout\n{log}", 1).kind == "preempted"
