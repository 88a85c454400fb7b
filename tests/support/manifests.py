"""Kubernetes targets for the tests that only plan a Job."""

from pixkiln.tasks.jobs.launcher import ResourceRequest
from tests.support.launching import launcher, staged_job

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


def plan(folder, **changes):
    job = staged_job(folder)
    job.id = "A_long.name" * 7  # Too long for a Kubernetes name, and with characters it forbids.
    return launcher(EVERY_SETTING | changes).plan(job, ResourceRequest())
