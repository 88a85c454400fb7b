"""One contract for every back end, and the mistakes that can be made in a target."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.model_zoo._weights import read_model
from pixkiln.tasks._config.hostfile import read_hostfile
from pixkiln.tasks._launch.backends.common import shell
from pixkiln.tasks._launch.launcher import ResourceRequest
from tests.support.jobs import make_job, result, train_ranks
from tests.support.launching import begin, launcher, logged, see_through, staged
from tests.support.site import wait_for

pytestmark = pytest.mark.usefixtures("home")
LONG = {"epochs": 60}


@pytest.fixture(params=["local", "ssh", "slurm", "kubernetes", "clore"])
def two_ranks(request, monkeypatch):
    if request.param == "ssh":
        return request.getfixturevalue("hosts")[1]
    if request.param == "slurm":
        slurm = request.getfixturevalue("slurm")
        monkeypatch.setenv("SLURM_CONF", slurm.variables["SLURM_CONF"])
        return slurm.target
    if request.param == "kubernetes":
        return request.getfixturevalue("kubernetes").target
    if request.param == "clore":
        return request.getfixturevalue("quick_market").target | {"processes": 2}
    return {"kind": "local", "processes": 2}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    train_ranks(folder := make_job(tmp_path_factory.mktemp("calm"), **LONG), 2)
    return result(folder)["weights_sha256"]


@pytest.mark.full
def test_the_contract(two_ranks, reference, tmp_path):
    job, first = staged(tmp_path / "job", **LONG), launcher(two_ranks)
    unstarted = first.plan(job, ResourceRequest())
    assert "torch.distributed.run" in unstarted["shown"] and not job.log().exists()
    assert launcher(two_ranks).poll(unstarted).state == "ended"

    handle = json.loads(json.dumps(begin(job, first)))
    other = launcher(two_ranks)  # As in a flow that was started again.
    wait_for(lambda: other.poll(handle).state == "running" and logged(job, "pulse"))
    for _ in range(2):
        other.stop(handle)
    assert other.poll(handle).state == "ended"
    ranks = [event["pid"] for event in logged(job, "rank")]
    assert len(ranks) == 2
    assert all(not psutil.pid_exists(p) or psutil.Process(p).status() == "zombie" for p in ranks)
    other.collect(handle)
    step = logged(job, "stopped")[0]["step"]
    assert (job.folder / f"checkpoints/step-{step:09}.pt").exists()
    first.stop(handle)
    for _ in range(2):
        first.release(job)

    job.record.key, job.record.handle = "elsewhere", None  # Nothing of it is left on the nodes.
    see_through(job, two_ranks)
    assert result(job.folder)["resumed_from_step"] == step
    assert read_model(job.folder / "model")[0].weights_sha256 == reference


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"kind": "slurn"}, 'targets.test, kind is "slurn". Did you mean "slurm"'),
        (
            {"kind": "slurm", "partiton": "a"},
            '"partiton" is not a setting. Did you mean "partition"',
        ),
        ({"kind": "slurm", "account": "a\nb"}, "account is"),
        ({"kind": "ssh"}, "either hosts or hostfile"),
        ({"kind": "ssh", "hosts": ["-oProxyCommand=x"]}, "hosts.0.login is"),
        ({"kind": "ssh", "hosts": ["a", "a"]}, "name a twice"),
        ({"kind": "ssh", "hosts": ["a"], "env": {"A;B": "1"}}, "env.A;B"),
        ({"kind": "clore", "api_url": "http://clore.example"}, "api_url is"),
        ({"kind": "kubernetes", "image": "a", "folder": "/a"}, "absolute path with claim"),
        ({"kind": "kubernetes", "image": "a", "folder": "s3://a", "gpus": 0.5}, "gpus is 0.5"),
        ({"kind": "kubernetes", "image": "a", "folder": "s3://a", "project": "a"}, "go together"),
        ({"kind": "ssh", "hostfile": "gone"}, "Cannot read .*gone"),
    ],
)
def test_a_mistake_is_named_by_its_key(table, message):
    with pytest.raises(InputError, match=message):
        launcher(table)


def test_a_command_that_hangs_counts_as_no_answer(monkeypatch):
    monkeypatch.setattr(shell, "_ANSWER_SECONDS", 0.2)
    with pytest.raises(shell.UnreachableError, match="no answer"):
        shell.Shell(None).run("sleep 1000 | cat")


def test_a_deepspeed_hostfile(tmp_path):
    path = tmp_path / "hostfile"
    path.write_bytes(
        b"\xef\xbb\xbf# ours\r\nworker-1 slots=8\r\n\r\n me@worker-2\tslots=4 # old\r\n"
    )
    hosts, slots = read_hostfile(path)
    assert ([host.login for host in hosts], slots) == (["worker-1", "me@worker-2"], 4)
    assert launcher({"kind": "ssh", "hostfile": str(path)}).count_nodes(None) == 2
    path.write_text("worker-1\nworker-2 slot=8")
    with pytest.raises(InputError, match="line 2"):
        read_hostfile(path)


@pytest.mark.full
def test_slurm_takes_each_option_shows_why_a_job_waits_and_explains_a_refusal(
    slurm, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_CONF", slurm.variables["SLURM_CONF"])
    asked = {"gpus": 2, "gpu_type": "a100", "cpus": 2, "memory": "1G", "time": "1:30:00"}
    asked |= {"partition": "main", "account": "lab", "qos": "low", "constraint": "fast"}
    held = launcher(slurm.target | asked | {"options": ["--hold", "--comment=a b; $(c)"]})
    handle = begin(job := staged(tmp_path / "job"), held)
    held.start(handle)  # As after a reply that was lost.
    (number,) = slurm.queue()
    shown = slurm.run(f"scontrol show job {number}")
    for part in ("gpu:a100:2", "CPUs/Task=2", "MinMemoryNode=1G", "TimeLimit=01:30:00"):
        assert part in shown
    assert "Account=lab" in shown and "Features=fast" in shown and "Comment=a b; $(c)" in shown
    assert held.poll(handle).detail == "the Slurm job is PENDING (JobHeldUser)"
    slurm.run(f"scancel {number}")
    assert "Somebody cancelled" in wait_for(lambda: held.poll(handle).ending, 20).message
    job.record.handle = None
    with pytest.raises(PixkilnError, match="Invalid feature"):
        see_through(job, slurm.target | {"constraint": "slow"})
    with pytest.raises(PixkilnError, match="This setup line failed: test -z"):
        see_through(job, slurm.target | {"setup": ['test -z "$SLURM_JOB_ID"']})


@pytest.mark.parametrize("granted", [1, 4096])
def test_ranks_get_the_cores_that_slurm_granted_and_the_node_has(granted, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(granted))
    (tmp_path / "wanted").touch()
    options = "--node 0 --names one --processes 1 --wanted wanted --reattach-seconds 60"
    node = sys.executable, "-m", "pixkiln.model_zoo._node", *options.split()
    said = subprocess.check_output([*node, "--", "printenv", "OMP_NUM_THREADS"], cwd=tmp_path)
    assert int(said.splitlines()[-1]) == min(granted, len(os.sched_getaffinity(0)))
