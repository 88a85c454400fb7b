"""The manifests, and what can go wrong with pods, against a real API server."""

import json
import shlex
from itertools import pairwise

import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.launcher import ResourceRequest
from tests.support.launching import begin, launcher, see_through, staged
from tests.support.site import wait_for
from tests.support.team import kill_with_children

pytestmark = pytest.mark.usefixtures("home")
EVERYTHING = {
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


def planned(tmp_path, **changes):
    job = staged(tmp_path)
    job.id = "A_long.name" * 7
    return launcher(EVERYTHING | changes).plan(job, ResourceRequest())


def test_the_dry_run_has_the_runai_command(tmp_path):
    shown = planned(tmp_path, **RUNAI)["shown"]
    words = shlex.split(shown.splitlines()[-1])
    flags = dict(pairwise(words))
    assert words[:4] == ["runai", "training", "pytorch", "submit"] and flags["--command"] == "--"
    assert (flags["--workers"], flags["-p"], flags["--gpu-portion-request"]) == (
        "2",
        "vision",
        "0.5",
    )
    assert (flags["-e"], flags["--existing-pvc"]) == (
        "WORDS=it's $(HOME)",
        "claimname=data,path=/data",
    )
    assert "--namespace=runai-vision" in shown
    assert "runai training submit pixkiln-" in planned(tmp_path, nodes=1, **RUNAI)["shown"]


@pytest.mark.full
def test_the_server_accepts_the_manifests_and_each_failure_is_told_as_such(kubernetes, tmp_path):
    def accepted(**changes):
        objects = planned(tmp_path / "plan", **changes)["manifests"]
        made = kubernetes.kubectl(
            "create --dry-run=server --validate=strict -ojson -f-", objects[1:]
        )
        job = json.loads(made)
        return job, (pod := job["spec"]["template"]), pod["spec"]["containers"][0]

    job, pod, container = accepted()
    assert container["resources"] == {
        "requests": {"cpu": "4", "memory": "16Gi"},
        "limits": {"memory": "16Gi", "nvidia.com/gpu": "2"},
    }
    assert container["env"][0]["value"] == "it's $$(HOME)" and container["workingDir"] == "/data"
    assert container["env"][1]["valueFrom"] == {"secretKeyRef": {"name": "tokens", "key": "hub"}}
    assert (job["spec"]["activeDeadlineSeconds"], job["spec"]["completions"]) == (5400, 3)
    assert {"nodeSelector", "tolerations", "imagePullSecrets"} < pod["spec"].keys()
    for scheduler, queue in (("runai", "runai/queue"), ("kai", "kai.scheduler/queue")):
        job, pod, container = accepted(**RUNAI | {"scheduler": scheduler})
        assert pod["spec"]["schedulerName"] == f"{scheduler}-scheduler"
        assert pod["metadata"]["labels"][queue] == "vision"
        assert pod["metadata"]["annotations"]["gpu-fraction"] == "0.5"
        assert job["metadata"]["annotations"]["kai.scheduler/batch-min-member"] == "3"
        assert "nvidia.com/gpu" not in container["resources"]["limits"]

    target = kubernetes.target | {"nodes": 1}
    kubernetes.kubectl("create quota full --hard=pods=0")
    wait_for(lambda: kubernetes.api("GET", "resourcequotas/full")["status"], 60)
    handle = begin(staged(tmp_path / "quota"), held := launcher(target))
    held.start(handle)  # As after a reply that was lost.
    wait_for(lambda: "exceeded quota: full" in held.poll(handle).detail, 60)
    assert len(kubernetes.objects()) == 3
    kubernetes.kubectl(f"delete job {handle['object']}")  # The other two belong to it.
    wait_for(lambda: not kubernetes.objects(), 60)
    kubernetes.kubectl("delete quota full")

    def exhaust_memory(event):
        if event["kind"] == "pulse" and not kubernetes.kubelet.oom_killed:
            kubernetes.kubelet.oom_killed.add(name := kubernetes.pod(0))
            kill_with_children(kubernetes.kubelet.running[name])

    kubernetes.kubelet.refusals["typo"] = "ImagePullBackOff"
    for number, (changes, message) in enumerate(
        [
            (
                {"image": "typo", "start_seconds": 3},
                r"is pending \(ImagePullBackOff: no such image",
            ),
            ({"image": "typo", "max_hours": 0.001}, "reached the target's max_hours"),
            ({"setup": ["false"]}, r"(?s)A pod failed.*This setup line failed: false"),
            ({}, "was OOMKilled. Raise the target's memory"),
        ]
    ):
        job = staged(tmp_path / str(number), epochs=10_000)
        with pytest.raises(PixkilnError, match=message):
            see_through(job, target | changes, exhaust_memory)
        wait_for(lambda: not kubernetes.objects(), 30)
