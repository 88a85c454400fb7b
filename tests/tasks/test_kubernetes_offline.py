"""Dry runs, damaged output and kubectl's errors. These tests need no cluster."""

import shlex
import zipfile
from itertools import pairwise

import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks.jobs.backends.kubernetes.kubectl import Kubectl
from pixkiln.tasks.jobs.backends.shell import UnreachableError
from pixkiln.tasks.jobs.launcher import ResourceRequest
from tests.support.launching import launcher, staged_job
from tests.support.manifests import EVERY_SETTING, RUNAI, plan

pytestmark = pytest.mark.usefixtures("home")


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


@pytest.mark.parametrize(
    ("memory", "mebibytes"), [("8Gi", "8192"), ("8G", "7630"), ("500M", "477")]
)
def test_a_gpu_can_be_requested_by_memory(tmp_path, memory, mebibytes):
    handle = plan(tmp_path, **RUNAI | {"gpu_fraction": None, "gpu_memory": memory})
    pod = handle["manifests"][1]["spec"]["template"]
    assert pod["metadata"]["annotations"] == {
        "gpu-memory": mebibytes,
        "gpu-fraction-num-devices": "2",
    }
    assert "nvidia.com/gpu" not in pod["spec"]["containers"][0]["resources"]["limits"]
    assert f"--gpu-request-type memory --gpu-memory-request {memory} " in handle["shown"]


@pytest.mark.parametrize("members", [None, [], ["result.json", "model/other"]], ids=str)
def test_damaged_output_is_named_and_does_not_block_a_retry(tmp_path, members):
    job = staged_job(tmp_path / "job")
    backend = launcher(EVERY_SETTING | {"folder": str(tmp_path), "claim": "shared"})
    handle = backend.plan(job, ResourceRequest())
    parcel = tmp_path / "jobs" / f"{handle['name']}-{handle['attempt']}" / "parcel.zip"
    parcel.parent.mkdir(parents=True)
    parcel.touch()
    if members is not None:
        with zipfile.ZipFile(parcel, "w") as archive:
            for name in members:
                archive.writestr(name, "{}")
    with pytest.raises(PixkilnError, match=r"parcel\.zip, was damaged .* Retry the run"):
        backend.collect(handle)
    backend.collect(handle)
    assert not (job.folder / "result.json").exists()


def test_the_runai_command_for_one_node_is_not_distributed(tmp_path):
    assert "runai training submit pixkiln-" in plan(tmp_path, nodes=1, **RUNAI)["shown"]


@pytest.mark.parametrize(
    ("stderr", "is_transient"),
    [
        ("Error from server: etcdserver: request timed out", True),
        ("Error from server: etcdserver: leader changed", True),
        ("Error from server (TooManyRequests): the server has received too many requests", True),
        ("Error from server (Timeout): the server was unable to return a response", True),
        ("error: http2: client connection lost", True),
        ('The Job "geofence" is invalid: timeoutSeconds: Invalid value', False),
        ("Error from server: etcdserver: request is too large", False),
        ("error: You must be logged in to the server (Unauthorized)", False),
    ],
)
def test_only_an_overloaded_or_unreachable_api_server_is_waited_for(
    tmp_path, monkeypatch, stderr, is_transient
):
    (tmp_path / "kubectl").write_text('#!/bin/sh\necho "$MESSAGE" >&2; exit 1')
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MESSAGE", stderr)
    with pytest.raises(PixkilnError) as caught:
        Kubectl(KubernetesTarget(**EVERY_SETTING)).get("pods", "-lx")
    assert isinstance(caught.value, UnreachableError) == is_transient
