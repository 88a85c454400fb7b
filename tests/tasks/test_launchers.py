"""One contract for every back end, and the mistakes that can be made in a target."""

import io
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.model.weights import read_model
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Settings, read_hostfile
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.jobs import job_files
from pixkiln.tasks.jobs.backends import remote, shell
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.jobs.launcher import ResourceRequest
from pixkiln.tasks.jobs.staging import stage, write_code
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.plan import make_plan
from tests.support.constants import set_constants
from tests.support.data import look
from tests.support.images import colours, write
from tests.support.jobs import make_job, result, train_ranks
from tests.support.launching import (
    begin,
    is_alive,
    launcher,
    logged,
    run_before_each_step,
    run_job,
    staged_job,
)
from tests.support.site import wait_for

pytestmark = pytest.mark.usefixtures("home")
EPOCHS = 10  # Of four steps each.
PODS = {"kind": "kubernetes", "image": "a", "folder": "s3://a"}


@pytest.fixture(params=["local", "ssh", "slurm", "kubernetes", "clore"])
def target(request, monkeypatch):
    """The table of a target of each kind, with two ranks in all."""
    if request.param == "ssh":
        _, table = request.getfixturevalue("hosts")
        return table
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
def uninterrupted_digest(tmp_path_factory):
    folder = make_job(tmp_path_factory.mktemp("uninterrupted"), epochs=EPOCHS)
    train_ranks(folder, 2)
    return result(folder)["weights_sha256"]


@pytest.mark.full
def test_each_back_end_reattaches_stops_and_resumes_exactly(target, uninterrupted_digest, tmp_path):
    keeping = {"checkpoint_epochs": 2, "keep_checkpoints": True}
    job = staged_job(tmp_path / "job", epochs=EPOCHS, job=keeping)
    first_launcher = launcher(target)

    # Planning starts nothing.
    unstarted = first_launcher.plan(job, ResourceRequest())
    assert "torch.distributed.run" in unstarted["shown"]
    assert not job.log().exists()
    assert launcher(target).poll(unstarted).state == "ended"

    # A restarted flow finds the attempt from its stored handle. The pause keeps a short job
    # running until it is stopped, and costs no CPU time.
    run_before_each_step(job, "time.sleep(1)")
    handle = json.loads(json.dumps(begin(job, first_launcher)))
    second_launcher = launcher(target)
    wait_for(lambda: second_launcher.poll(handle).state == "running" and logged(job, "pulse"))

    # Stopping ends all ranks and leaves a checkpoint. Stopping and releasing can be repeated.
    second_launcher.stop(handle)
    second_launcher.stop(handle)
    assert second_launcher.poll(handle).state == "ended"
    assert [is_alive(event["pid"]) for event in logged(job, "rank")] == [False, False]
    second_launcher.collect(handle)
    stopped_step = logged(job, "stopped")[0]["step"]
    assert stopped_step > 0
    assert (job.folder / f"checkpoints/step-{stopped_step:09}.pt").exists()
    first_launcher.stop(handle)
    first_launcher.release(job)
    first_launcher.release(job)

    # With a new key, the job finds none of its files on the nodes, so the checkpoint must be sent.
    job.record.key = "elsewhere"
    job.record.handle = None
    write_code(job.folder)  # This removes the pause.
    run_job(job, target)
    assert result(job.folder)["resumed_from_step"] == stopped_step
    card, _ = read_model(job.folder / "model")
    assert card.weights_sha256 == uninterrupted_digest
    kept = [torch.load(path) for path in sorted(job.folder.glob("epochs/epoch-*.pt"))]
    assert [checkpoint["progress"]["step"] for checkpoint in kept] == [8, 16, 24, 32, 40]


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
        (
            {"kind": "kubernetes", "image": "a", "folder": "s3://a", "project": "a"},
            "both scheduler and project",
        ),
        (PODS | {"gpu_memory": "8G"}, "gpu_memory needs a scheduler"),
        (PODS | {"gpu_memory": "8 GB"}, "gpu_memory is '8 GB'"),
        (PODS | {"pod_template": "gone.yaml"}, "Cannot read .*gone.yaml"),
        (PODS | {"pod_template": {"labels": {}}}, "metadata and spec, but it has labels"),
        (PODS | {"pod_template": {"kind": "Job"}}, "a Pod, and not a Job"),
        (PODS | {"pod_template": {"spec": {"containers": {}}}}, "a list of tables"),
        (PODS | {"pod_template": {"spec": {"containers": [{"name": "a"}]}}}, 'must be "trainer"'),
        ({"kind": "ssh", "hostfile": "gone"}, "Cannot read .*gone"),
    ],
)
def test_a_mistake_is_named_by_its_key(table, message):
    with pytest.raises(InputError, match=message):
        launcher(table)


@pytest.mark.parametrize(
    "table",
    [
        {"kind": "ssh", "hosts": ["a"]},
        {"kind": "slurm"},
        {"kind": "kubernetes", "image": "a", "folder": "s3://a"},
        {"kind": "clore"},
    ],
    ids=lambda table: table["kind"],
)
def test_each_remote_launcher_knows_whether_it_uses_infiniband(table):
    assert not launcher(table).uses_infiniband
    assert launcher(table | {"infiniband": True}).uses_infiniband


def test_a_node_gets_each_own_image_once_and_a_removal_changes_one_pack(tmp_path, monkeypatch):
    set_constants(monkeypatch, sent_pack_bytes=40 * 16 * 16 * 3)
    folder = staged_job(tmp_path / "job").folder
    pixels = np.fromfile(folder / "pixels", np.uint8).reshape(120, -1)
    np.save(folder / "label_sets.npy", np.eye(4, dtype=bool))  # No image has the last set.

    def send(rows):
        np.save(folder / "train.npy", rows)
        files, _ = job_files.job_files(folder)
        return {file.name: b"".join(file.chunks()) for file in files}

    rows = np.load(folder / "train.npy")[[90, 3, 50, 3, 7]]
    sent = send(rows)
    packs = [np.frombuffer(sent[f"pack-{n}"], np.uint8).reshape(-1, 768) for n in range(3)]
    assert [len(pack) for pack in packs] == [2, 1, 1 + 24]
    for row, on_node in zip(rows, np.load(io.BytesIO(sent["train.npy"])), strict=True):
        assert (packs[on_node["pack"]][on_node["row"]] == pixels[row["row"]]).all()
        assert on_node["label"] == row["label"]
    assert np.load(io.BytesIO(sent["label_sets.npy"])).sum(axis=1).tolist() == [1, 1, 1, 0]
    changed = {name for name, content in send(rows[:-1]).items() if content != sent[name]}
    assert changed == {"pack-0", "train.npy"}


def test_a_file_that_cannot_be_read_while_it_is_sent_is_named():
    def chunks():
        yield bytes(2**20)
        raise PixkilnError("the pack is damaged")

    with pytest.raises(PixkilnError, match="the pack is damaged"):
        shell.Shell(None).run("cat >/dev/null; exit 1", chunks())


def test_a_job_does_not_resume_with_other_gradient_clipping(tmp_path):
    data = build_dataset(look(write(tmp_path / "data", colours(each=10))))
    chooser = RecipeChooser(TrainParameters(model="simple_cnn").model_spec(), Settings())
    plan = make_plan(chooser, data, None, gpu=False)
    job = Job("job", JobRecord(settings={"start_weights": None}), tmp_path / "job")
    write(job.folder, {"checkpoints/step-000000004.pt": b""})

    def start_attempt(**options):
        (tmp_path / "deepspeed.json").write_text(json.dumps(options))
        params = TrainParameters(deepspeed_config=str(tmp_path / "deepspeed.json"))
        stage(job, plan, data, params, flow_run_url="").write(job.folder)

    start_attempt(gradient_clipping=1.0)
    start_attempt(gradient_clipping=1.0, steps_per_print=5)
    with pytest.raises(InputError, match=r"gradient_clipping was 1\.0, is 0\.5"):
        start_attempt(gradient_clipping=0.5)


def test_a_command_that_hangs_counts_as_no_answer(monkeypatch):
    set_constants(monkeypatch, shell_timeout_seconds=0.2)
    with pytest.raises(shell.UnreachableError, match="no answer"):
        shell.Shell(None).run("sleep 1000 | cat")


def test_a_command_that_is_killed_is_not_called_a_timeout():
    with pytest.raises(shell.UnreachableError, match=r"was ended by signal 9 \(Killed\)$"):
        shell.Shell(None).run("kill -KILL $$")


def test_an_unreachable_host_is_retried_with_one_warning_until_the_timeout(monkeypatch, run_log):
    set_constants(monkeypatch, host_retry_seconds=0.01)
    down = shell.UnreachableError("ant is down")
    assert remote.with_retries(Mock(side_effect=[down, down, "reply"]), 60) == "reply"
    assert run_log == ["ant is down. Trying for up to 60 s."]
    with pytest.raises(shell.UnreachableError, match=r"^ant is down\. Gave up after 0.05 s\.$"):
        remote.with_retries(Mock(side_effect=down), 0.05)
    with pytest.raises(PixkilnError, match=r"^refused$"):
        remote.with_retries(Mock(side_effect=[PixkilnError("refused"), "reply"]), 60)


def test_a_deepspeed_hostfile_is_read_and_a_bad_line_is_named(tmp_path):
    path = tmp_path / "hostfile"
    path.write_bytes(
        b"\xef\xbb\xbf# ours\r\nworker-1 slots=8\r\n\r\n me@worker-2\tslots=4 # old\r\n"
    )
    hosts, slots = read_hostfile(path)
    assert [host.login for host in hosts] == ["worker-1", "me@worker-2"]
    assert slots == 4
    assert launcher({"kind": "ssh", "hostfile": str(path)}).count_nodes(None) == 2
    path.write_text("worker-1\nworker-2 slot=8")
    with pytest.raises(InputError, match="line 2"):
        read_hostfile(path)


@pytest.mark.full
def test_slurm_takes_each_option_shows_why_a_job_waits_and_explains_a_refusal(
    slurm, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_CONF", slurm.variables["SLURM_CONF"])
    settings = {
        "gpus": 2,
        "gpu_type": "a100",
        "cpus": 2,
        "memory": "1G",
        "time": "1:30:00",
        "partition": "main",
        "account": "lab",
        "qos": "low",
        "constraint": "fast",
        "options": ["--hold", "--comment=a b; $(c)"],
    }
    slurm_launcher = launcher(slurm.target | settings)
    job = staged_job(tmp_path / "job")
    handle = begin(job, slurm_launcher)
    slurm_launcher.start(handle)  # A retry after a lost reply must not submit a second job.
    (slurm_id,) = slurm.queue()

    description = slurm.run(f"scontrol show job {slurm_id}")
    for expected in (
        "gpu:a100:2",
        "CPUs/Task=2",
        "MinMemoryNode=1G",
        "TimeLimit=01:30:00",
        "Account=lab",
        "Features=fast",
        "Comment=a b; $(c)",
    ):
        assert expected in description
    assert slurm_launcher.poll(handle).detail == "the Slurm job is PENDING (JobHeldUser)"

    slurm.run(f"scancel {slurm_id}")
    failure = wait_for(lambda: slurm_launcher.poll(handle).failure, 20)
    assert "Somebody cancelled" in failure.message

    job.record.handle = None
    with pytest.raises(PixkilnError, match="Invalid feature"):
        run_job(job, slurm.target | {"constraint": "slow"})
    with pytest.raises(PixkilnError, match="This setup line failed: test -z"):
        run_job(job, slurm.target | {"setup": ['test -z "$SLURM_JOB_ID"']})


@pytest.mark.parametrize("granted", [1, 4096])
def test_ranks_get_the_cores_that_slurm_granted_and_the_node_has(granted, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(granted))
    (tmp_path / "wanted").touch()
    options = "--node 0 --names one --processes 1 --wanted wanted --reattach-seconds 60"
    node = [sys.executable, "-m", "pixkiln.model_zoo.node", *options.split()]
    output = subprocess.check_output([*node, "--", "printenv", "OMP_NUM_THREADS"], cwd=tmp_path)
    threads = int(output.splitlines()[-1])
    assert threads == min(granted, len(os.sched_getaffinity(0)))
