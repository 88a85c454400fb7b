"""Slurm sites that hide things, that have several clusters, or whose nodes differ."""

import os
import shlex

import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.jobs.launcher import ResourceRequest
from tests.support.images import write
from tests.support.launching import begin, check_probe_runs, launcher, run_job, staged_job
from tests.support.site import wait_for

pytestmark = pytest.mark.usefixtures("home")
# --clusters needs Slurm's database. These scripts make the test's cluster answer only as "far".
SBATCH_TO_FAR = """
echo "Welcome to the site"
echo "$($real $(printf '%s\\n' "${@:1:$#-1}" | grep -v -e ^-M -e ^--clusters) "${!#}");far"
"""
QUERY_FAR = """
[[ " $* " = *" --clusters="*far* ]] || exit 0
echo "CLUSTER: far"
exec $real $(printf '%s\\n' "$@" | grep -v ^--clusters)
"""


@pytest.fixture
def site(slurm, monkeypatch):
    """The cluster, with the wrappers of `Slurm.wrap` in use on its login and compute nodes."""
    monkeypatch.setenv("SLURM_CONF", slurm.variables["SLURM_CONF"])
    monkeypatch.setenv("PATH", f"{slurm.bin}:{os.environ['PATH']}")
    slurm.target["setup"] = [f'PATH="{slurm.bin}:$PATH"']
    return slurm


def submissions(slurm):
    return slurm.run("squeue --all --states=all -h -o %T").split()


@pytest.mark.full
def test_a_probe_runs_once_in_a_hidden_partition_whose_nodes_are_private(
    site, tmp_path, monkeypatch
):
    site.hide_from_users()
    assert "NodeAddr" not in os.popen("scontrol --all show node n1 2>&1").read()
    monkeypatch.setenv("SQUEUE_PARTITION", "main")  # As a profile may set it.
    check_probe_runs(tmp_path, site.target | {"partition": "secret"})

    monkeypatch.delenv("SQUEUE_PARTITION")
    assert not os.popen("squeue --states=all -h").read()
    assert len(submissions(site)) == 1


@pytest.mark.full
def test_a_job_is_followed_and_cancelled_on_another_cluster_or_else_not_repeated(site, tmp_path):
    site.wrap("sbatch", SBATCH_TO_FAR)
    site.wrap("squeue scancel", QUERY_FAR)
    # Without an option, as with SBATCH_CLUSTERS, only sbatch's output names the cluster.
    for options in (["--clusters=near,far"], ["-Mfar"], []):
        backend = launcher(site.target | {"options": ["--hold", *options]})
        handle = begin(staged_job(tmp_path / "job"), backend)
        assert backend.poll(handle).detail == "the Slurm job is PENDING (JobHeldUser)"
        backend.stop(handle)
        assert not site.queue()

    site.wrap("squeue", "")
    with pytest.raises(PixkilnError, match="accepted job 4, but neither squeue nor sacct"):
        run_job(staged_job(tmp_path / "job"), site.target | {"options": ["--hold"]})
    assert submissions(site) == ["CANCELLED"] * 4


@pytest.mark.full
def test_packages_are_checked_on_the_compute_nodes_and_a_lost_reply_submits_nothing_more(
    site, tmp_path, run_log
):
    library = write(tmp_path / "library", {"compute_only.py": b""})
    site.target["setup"].append(f'[ -z "$SLURM_JOB_ID" ] || export PYTHONPATH={library}')
    # The shell that waits for sbatch dies, and sbatch answers only after the first retry.
    site.wrap("sbatch", 'kill -KILL $PPID; sleep 3; exec $real "$@"')
    with pytest.raises(PixkilnError, match=r"cannot import timm\. Install"):
        run_job(staged_job(tmp_path / "job"), site.target, packages=("compute_only", "timm"))
    assert any("import compute_only, timm" in line and "anyway" in line for line in run_log)
    wait_for(lambda: submissions(site) == ["FAILED"], 20)


@pytest.mark.parametrize(
    ("options", "gres", "gpus"),
    [
        ([], "gpu:a100:2", 2),
        (["--gpus-per-node=4"], None, 4),
        (["--gpus-per-node", "volta:3,kepler:1"], None, 4),
        (["--gpus-per-task=h100:8"], None, 8),
        (["--gpus=2"], None, 2),
        (["-G2"], None, 2),
        (["--gres=gpu:v100:4"], "gpu:v100:4", 4),
        (["--gres", "gpu"], "gpu", 1),
        (["--gres=lscratch:100"], "lscratch:100,gpu:a100:2", 2),
        (["--gres-flags=enforce-binding", "--gpu-bind=closest"], "gpu:a100:2", 2),
    ],
    ids=str,
)
def test_gpus_are_requested_in_one_way_and_each_gets_a_rank(tmp_path, options, gres, gpus):
    backend = launcher({"kind": "slurm", "gpus": 2, "gpu_type": "a100", "options": options})
    handle = backend.plan(staged_job(tmp_path), ResourceRequest())
    words = shlex.split(handle["command"])
    values = [word.removeprefix("--gres=") for word in words if word.startswith("--gres=")]
    assert (values[-1] if values else None) == gres
    assert f"--nproc-per-node={gpus} " in handle["script"]
