"""The manifests, and what can go wrong with pods, against a real API server."""

import base64
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from pixkiln.deployments.pools import Containers, job_template
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.jobs import claiming
from pixkiln.tasks.jobs.launcher import ResourceRequest, Status
from tests.support.commands import run_command
from tests.support.compose import PASSWORDS, checkout, read_services
from tests.support.hosts import as_toml
from tests.support.kubernetes import kubernetes_cluster
from tests.support.launching import begin, check_probe_runs, launcher, logged, run_job, staged_job
from tests.support.manifests import RUNAI, plan
from tests.support.site import wait_for
from tests.support.team import job_configuration, kill_with_children

pytestmark = pytest.mark.usefixtures("home")
POD_FILE = """
apiVersion: v1
kind: Pod
metadata:
  name: ignored
  labels: {kueue.x-k8s.io/queue-name: research, pixkiln/attempt: mine}
  annotations: {k8s.v1.cni.cncf.io/networks: ib}
spec:
  restartPolicy: Always
  nodeSelector: {zone: b}
  volumes: [{name: nvme, hostPath: {path: /nvme}}]
  containers:
    - command: [sleep, infinity]
      env: [{name: NCCL_DEBUG, value: INFO}]
      resources: {limits: {cpu: 8, rdma/hca: 1, nvidia.com/gpu: null}}
      securityContext: {capabilities: {add: [IPC_LOCK]}}
      volumeMounts: [{name: nvme, mountPath: /nvme}]
"""


@pytest.fixture(scope="module")
def shared_cluster(node_python):
    with (
        tempfile.TemporaryDirectory() as folder,
        kubernetes_cluster(Path(folder), node_python) as cluster,
    ):
        cluster.kubelet.pull_errors["typo"] = "ImagePullBackOff"
        cluster.kubelet.mount_errors["certs"] = 'configmap "certs" not found'
        cluster.kubelet.unschedulable["no-claim"] = (
            '0/3 nodes are available: persistentvolumeclaim "scans" not found. preemption: 0/3'
        )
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


def with_volume(volume):
    return {"pod_template": {"spec": {"volumes": [volume]}}}


def validate_job(cluster, handle):
    """The planned Job, as the API server would store it."""
    _, job = handle["manifests"]
    return json.loads(
        cluster.kubectl("create --dry-run=server --validate=strict -ojson -f-", [job])
    )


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
        (
            with_volume({"name": "certs", "configMap": {"name": "certs"}}) | {"start_seconds": 1},
            r'cannot start: .*FailedMount: configmap "certs" not found',
        ),
        (
            with_volume({"name": "own", "persistentVolumeClaim": {"claimName": "own"}}),
            'has no volume claim "own"',
        ),
        ({"image": "no-claim"}, 'has no volume claim "scans"'),
    ],
    ids=["image", "deadline", "setup", "mount", "claim in a template", "claim at the scheduler"],
)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(cluster, tmp_path, settings, message):
    with pytest.raises(PixkilnError, match=message):
        run_job(staged_job(tmp_path / "job"), cluster.target | {"nodes": 1} | settings)
    wait_for(lambda: not cluster.objects(), 30)


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"claim": "shard"}, 'has no volume claim "shard"'),
        ({"volumes": [{"claim": "scans", "path": "/scans"}]}, 'has no volume claim "scans"'),
        ({"folder": "/mnt/not-mounted"}, "/mnt/not-mounted, does not exist on the worker"),
    ],
)
def test_a_missing_volume_is_refused_before_any_work(cluster, home, settings, message):
    (home / "pixkiln.toml").write_text(as_toml("pods", cluster.target | settings))
    refusal = run_command("train", "--dataset", "digits", "--target", "pods", status=2)
    assert message in refusal.stderr
    assert not (home / "jobs").exists()


@pytest.mark.full
def test_a_job_that_is_started_afresh_leaves_nothing_in_the_staging_area(cluster, home):
    target = cluster.target | {"nodes": 1, "image": "typo"}
    job = staged_job(home / "jobs/job")
    job.record.target = target
    begin(job, launcher(target))
    job.save()
    assert list(cluster.folder.glob(f"shared/jobs/job-{job.record.key[:8]}-*"))
    with claiming.claim({}, job_id="job", flow_run_id="another", fresh=True):
        assert not list(cluster.folder.glob(f"shared/jobs/job-{job.record.key[:8]}-*"))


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


@pytest.mark.full
def test_a_probe_runs_on_two_pods(cluster, tmp_path):
    check_probe_runs(tmp_path, cluster.target)


@pytest.mark.full
def test_a_suspended_job_waits_and_one_that_is_suspended_later_is_preempted(cluster, tmp_path):
    job = staged_job(tmp_path / "job", epochs=10_000)
    job.record.attempts = 1
    backend = launcher(cluster.target | {"nodes": 1})
    handle = backend.plan(job, ResourceRequest())
    handle["manifests"][1]["spec"]["suspend"] = True  # As Kueue's webhook does.
    backend.start(handle)
    name = handle["object"]
    cluster.kubectl(f"wait --for=condition=Suspended job/{name}")
    assert backend.poll(handle) == Status("waiting", f"a queue has suspended Job {name}")

    cluster.kubectl(f'patch job {name} -p {{"spec":{{"suspend":false}}}}')
    wait_for(lambda: backend.poll(handle).state == "running" and logged(job, "pulse"))
    (pod_process,) = (each for each in cluster.kubelet.running.values() if each.poll() is None)
    paths = {process.environ()["LD_LIBRARY_PATH"] for process in pod_process.children(True)[1:]}
    assert paths == {"/usr/local/nvidia/lib64"}

    cluster.kubectl(f'patch job {name} -p {{"spec":{{"suspend":true}}}}')
    wait_for(lambda: backend.poll(handle).state == "ended", 60)
    assert backend.poll(handle).failure.kind == "preempted"
    backend.stop(handle)
    backend.collect(handle)
    (stopped,) = logged(job, "stopped")
    assert (job.folder / f"checkpoints/step-{stopped['step']:09}.pt").exists()


@pytest.mark.full
def test_a_pod_template_is_merged_as_kubernetes_merges(cluster, home, tmp_path):
    (home / "pod.yaml").write_text(POD_FILE)
    own_volume = {"volumes": [{"name": "own", "emptyDir": {}}]}
    job = validate_job(cluster, plan(tmp_path, pod_template="pod.yaml", pod=own_volume))
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    pod = job["spec"]["template"]
    assert pod["metadata"]["labels"]["pixkiln/attempt"] == job["metadata"]["name"]
    assert pod["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "ib"}

    spec = pod["spec"]
    assert spec["restartPolicy"] == "Never"
    assert spec["nodeSelector"] == {"pool": "a100", "zone": "b"}
    volumes = {volume["name"] for volume in spec["volumes"]}
    assert volumes == {"scratch", "shm", "claim-0", "own", "nvme"}
    (container,) = spec["containers"]
    assert container["image"] == "trainer:1"
    assert container["command"][1] == "-c"
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert container["resources"]["limits"] == {"cpu": "8", "memory": "16Gi", "rdma/hca": "1"}
    assert len(container["volumeMounts"]) == 4
    assert {"WORDS", "PIXKILN_CODE", "NCCL_DEBUG"} < {item["name"] for item in container["env"]}


@pytest.mark.full
def test_a_misspelled_field_of_a_pod_template_is_refused(cluster, tmp_path):
    target = cluster.target | {"pod_template": {"spec": {"securityContex": {"runAsUser": 1}}}}
    with pytest.raises(PixkilnError, match="securityContex"):
        run_job(staged_job(tmp_path / "job"), target)
    wait_for(lambda: not cluster.objects(), 30)


@pytest.mark.full
def test_pods_that_a_security_policy_refuses_fail_the_job_at_once(cluster, tmp_path):
    label = "pod-security.kubernetes.io/enforce"
    cluster.kubectl(f"label namespace default {label}=restricted")
    try:
        with pytest.raises(PixkilnError, match=r"violates PodSecurity.*runAsNonRoot.*pod_template"):
            run_job(staged_job(tmp_path / "job"), cluster.target)
    finally:
        cluster.kubectl(f"label namespace default {label}-")


def variables_of(container, secret):
    """What the kubelet would give it from the manifest and the one Secret."""
    variables = dict(secret) if "envFrom" in container else {}
    for each in container.get("env", ()):
        key = each.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
        variables[each["name"]] = secret[key] if key else each.get("value")
    return variables


@pytest.mark.full
def test_a_teams_manifests_are_accepted_and_match_the_compose_file(cluster, need, tmp_path):
    need(shutil.which("docker-compose"), "docker-compose")
    services = read_services(checkout(tmp_path / "compose", PASSWORDS))
    copy = checkout(tmp_path / "cluster", PASSWORDS, quote="")
    cluster.kubectl("create namespace pixkiln")
    applied = cluster.kubectl(
        f"apply --kustomize {copy} --dry-run=server --validate=strict -o json"
    )
    objects = {(o["kind"], o["metadata"]["name"]): o for o in json.loads(applied)["items"]}
    stored = objects["Secret", "pixkiln-worker"]["data"]
    secret = {name: base64.b64decode(value).decode() for name, value in stored.items()}
    pods = [
        o["spec"]["template"]["spec"] for o in objects.values() if "template" in o.get("spec", ())
    ]

    containers = {each["name"]: each for pod in pods for each in pod["containers"]}
    containers["gpu"] = containers.pop("worker")
    assert containers.keys() == services.keys()
    for name, service in services.items():
        container = containers[name]
        assert container.get("command") == (service.get("entrypoint") or service.get("command"))
        is_ours = service["image"] == "pixkiln:team"
        assert container["image"] == (containers["gpu"] if is_ours else service)["image"]
        expected = dict(service.get("environment", {}))
        expected.pop("NVIDIA_VISIBLE_DEVICES", None)  # The device plugin sets it.
        if name == "storage":
            del expected["AWS_ENDPOINT_URL"], expected["AWS_DEFAULT_REGION"]
        assert expected.items() <= variables_of(container, secret).items(), name
    assert containers["gpu"]["resources"]["limits"] == {"nvidia.com/gpu": "1"}

    # The Job of a Kubernetes work pool, without the two fields that only Prefect wants.
    template = job_template("gpu", Containers(type="kubernetes", image="pixkiln:1"))
    job = job_configuration(template, {}).job_manifest | {"metadata": {"name": "run"}}
    pods.append(job["spec"]["template"]["spec"])
    del pods[-1]["parallelism"], pods[-1]["completions"]
    cluster.kubectl("create --dry-run=server --validate=strict -f -", [job])
    for volume in (volume for pod in pods for volume in pod["volumes"]):
        if "configMap" in volume:
            assert ("ConfigMap", volume["configMap"]["name"]) in objects
        if claim := volume.get("persistentVolumeClaim"):
            assert ("PersistentVolumeClaim", claim["claimName"]) in objects
