"""The manifests, and what can go wrong with pods, against a real API server."""

import json
import os
import shlex
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.launcher import ResourceRequest
from tests.support.kubernetes import kubernetes_cluster
from tests.support.launching import begin, launcher, run_job, staged_job
from tests.support.site import wait_for
from tests.support.team import kill_with_children

pytestmark = pytest.mark.usefixtures("home")
EVERY_SETTING = {
    "kind": "kubernetes",
    "image": "trainer:1",
    "folder": "s3://photos/jobs",
    "nodes": 3,
    "gpus": 2,
    "cpu": 4,
    "memory": "16Gi",
    "shared_memory": "1Gi",
    "volumes": [{"claim": "data", "path": "/data", "read_only": True}],
    "env": {"WORDS": "it's $(HOME)"},
    "secrets": {"TOKEN": {"name": "tokens", "key": "hub"}},
    "working_dir": "/data",
    "node_selector": {"pool": "a100"},
    "tolerations": [{"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}],
    "pod": {"imagePullSecrets": [{"name": "registry"}]},
    "max_hours": 1.5,
}
RUNAI = {"scheduler": "runai", "project": "vision", "gpu_fraction": 0.5}


@pytest.fixture(scope="module")
def shared_cluster(node_python):
    with (
        tempfile.TemporaryDirectory() as folder,
        kubernetes_cluster(Path(folder), node_python) as cluster,
    ):
        cluster.kubelet.pull_errors["typo"] = "ImagePullBackOff"
        yield cluster


@pytest.fixture
def cluster(request, need, monkeypatch):
    """The module's one cluster. What a failed test leaves in it is deleted."""
    need(os.geteuid() == 0 and shutil.which("kube-apiserver"), "root and Kubernetes")
    cluster = request.getfixturevalue("shared_cluster")
    for name, value in cluster.variables.items():
        monkeypatch.setenv(name, value)
    yield cluster
    cluster.kubectl("delete jobs,resourcequotas --all")


def plan(folder, **changes):
    job = staged_job(folder)
    job.id = "A_long.name" * 7  # Too long for a Kubernetes name, and with characters it forbids.
    return launcher(EVERY_SETTING | changes).plan(job, ResourceRequest())


def validate_job(cluster, handle):
    """The planned Job, as the API server would store it."""
    _, job = handle["manifests"]
    return json.loads(
        cluster.kubectl("create --dry-run=server --validate=strict -ojson -f-", [job])
    )


def test_the_dry_run_has_the_runai_command(tmp_path):
    dry_run = plan(tmp_path, **RUNAI)["shown"]
    assert "--namespace=runai-vision" in dry_run
    words = shlex.split(dry_run.splitlines()[-1])
    assert words[:4] == ["runai", "training", "pytorch", "submit"]
    flags = dict(pairwise(words))
    assert flags["--workers"] == "2"
    assert flags["-p"] == "vision"
    assert flags["--gpu-portion-request"] == "0.5"
    assert flags["-e"] == "WORDS=it's $(HOME)"
    assert flags["--existing-pvc"] == "claimname=data,path=/data"
    assert flags["--command"] == "--"


def test_the_runai_command_for_one_node_is_not_distributed(tmp_path):
    assert "runai training submit pixkiln-" in plan(tmp_path, nodes=1, **RUNAI)["shown"]


@pytest.mark.full
def test_the_api_server_accepts_a_job_with_every_setting(cluster, tmp_path):
    job = validate_job(cluster, plan(tmp_path))
    assert job["spec"]["activeDeadlineSeconds"] == 5400
    assert job["spec"]["completions"] == 3
    pod_spec = job["spec"]["template"]["spec"]
    assert {"nodeSelector", "tolerations", "imagePullSecrets"} < pod_spec.keys()
    (container,) = pod_spec["containers"]
    assert container["resources"] == {
        "requests": {"cpu": "4", "memory": "16Gi"},
        "limits": {"memory": "16Gi", "nvidia.com/gpu": "2"},
    }
    assert container["workingDir"] == "/data"
    assert container["env"][0]["value"] == "it's $$(HOME)"
    assert container["env"][1]["valueFrom"] == {"secretKeyRef": {"name": "tokens", "key": "hub"}}


@pytest.mark.full
@pytest.mark.parametrize(
    ("scheduler", "queue_label"), [("runai", "runai/queue"), ("kai", "kai.scheduler/queue")]
)
def test_a_scheduler_gets_the_queue_the_gang_and_the_gpu_fraction(
    cluster, tmp_path, scheduler, queue_label
):
    job = validate_job(cluster, plan(tmp_path, **RUNAI | {"scheduler": scheduler}))
    assert job["metadata"]["annotations"]["kai.scheduler/batch-min-member"] == "3"
    pod = job["spec"]["template"]
    assert pod["spec"]["schedulerName"] == f"{scheduler}-scheduler"
    assert pod["metadata"]["labels"][queue_label] == "vision"
    assert pod["metadata"]["annotations"]["gpu-fraction"] == "0.5"
    assert "nvidia.com/gpu" not in pod["spec"]["containers"][0]["resources"]["limits"]


@pytest.mark.full
def test_a_job_waits_for_its_quota_starts_only_once_and_owns_its_objects(cluster, tmp_path):
    cluster.kubectl("create quota full --hard=pods=0")
    wait_for(lambda: cluster.api("GET", "resourcequotas/full")["status"], 60)
    backend = launcher(cluster.target | {"nodes": 1})
    handle = begin(staged_job(tmp_path / "job"), backend)
    backend.start(handle)  # A second start, as after a reply that was lost.
    wait_for(lambda: "exceeded quota: full" in backend.poll(handle).detail, 60)
    assert len(cluster.objects()) == 3

    cluster.kubectl(f"delete job {handle['object']}")  # The Service and the Secret go with it.
    wait_for(lambda: not cluster.objects(), 60)


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": "typo", "start_seconds": 1}, r"is pending \(ImagePullBackOff: no such image"),
        ({"image": "typo", "max_hours": 0.001}, "reached the target's max_hours"),
        ({"setup": ["false"]}, r"(?s)A pod failed.*This setup line failed: false"),
    ],
    ids=["image", "deadline", "setup"],
)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(cluster, tmp_path, settings, message):
    with pytest.raises(PixkilnError, match=message):
        run_job(staged_job(tmp_path / "job"), cluster.target | {"nodes": 1} | settings)
    wait_for(lambda: not cluster.objects(), 30)


@pytest.mark.full
def test_a_pod_that_runs_out_of_memory_is_reported_and_leaves_nothing(cluster, tmp_path):
    kubelet = cluster.kubelet

    def exhaust_memory(event):
        if event["kind"] == "pulse" and not kubelet.oom_killed:
            name = cluster.pod(0)
            kubelet.oom_killed.add(name)
            kill_with_children(kubelet.running[name])

    job = staged_job(tmp_path / "job", epochs=10_000)
    with pytest.raises(PixkilnError, match=r"was OOMKilled\. Raise the target's memory"):
        run_job(job, cluster.target | {"nodes": 1}, exhaust_memory)
    wait_for(lambda: not cluster.objects(), 30)
