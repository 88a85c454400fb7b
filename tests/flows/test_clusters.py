"""A deployment's run on real sshd hosts and on a real Slurm."""

import json

import pytest

from tests.support.hosts import as_toml
from tests.support.site import wait_for

pytestmark = pytest.mark.full


def steps_since_start(site, job, starts):
    def stepping():
        begun = site.events(job, "start")[starts - 1 :]
        return begun and [e for e in site.events(job, "pulse") if e["time"] > begun[0]["time"]]

    wait_for(stepping, what=f"step after start {starts} of {job}")


def test_two_ssh_hosts_through_a_killed_rank_and_a_killed_flow(site, hosts):
    (ant, bee), target = hosts
    for host in (ant, bee):
        host.run(f"mount -t tmpfs none {site.home}")  # They cannot see the worker's files.
    site.configure(as_toml("pair", target | {"folder": "/proc/no"}))
    same = "--dataset", "digits", "--name", "pair", "--epochs", 50, "--job-id", "pair"
    assert "On ant: mkdir" in site.pixkiln("train", *same, "--target", "pair", status=1).stderr
    site.configure(as_toml("pair", target))
    flags = "--dataset", "digits", "--target", "pair", "--dry-run"
    shown = site.json("train", *flags)["dry_run"]
    assert "--nnodes=2" in shown and not list(ant.disk.iterdir())

    where = {"dataset": "digits", "name": "pair", "target": "pair", "job_id": "pair"}
    run = site.submit("train/cifar", epochs=50, checkpoint_seconds=1, **where)
    wait_for(lambda: site.events("pair", "checkpoint"))
    sent = {file.name for file in bee.disk.glob("*/store/*")}
    assert sent and all(digest in shown for digest in sent)
    bee.kill("-u ", "_trainer")
    steps_since_start(site, "pair", 2)
    assert site.events("pair", "start")[1]["step"] > 0

    (flow,) = (p for p in site.flows() if p.environ().get("PREFECT__FLOW_RUN_ID") == run)
    flow.kill()
    assert site.finish(run)["type"] == "CRASHED" and ant.processes("_trainer")
    site.retry(run)
    assert site.finish(run)["type"] == "COMPLETED" and site.record("pair")["attempts"] == 3
    champion = site.mlflow().get_model_version_by_alias("pair", "champion")
    assert float(champion.tags["pixkiln.test_accuracy"]) > 0.95
    assert not list(ant.disk.glob("*/jobs/*")) and not bee.processes("_trainer")


def test_r12_slurm_through_a_requeue_the_warning_and_a_cancel(site, slurm):
    site.configure(as_toml("batch", slurm.over_ssh()))
    where = {"dataset": "digits", "name": "batch", "target": "batch"}
    run = site.submit("train/cifar", job_id="batch", epochs=40, **where)
    for starts, line in enumerate(("scontrol requeue {}", "scancel --batch --signal=USR1 {}"), 1):
        steps_since_start(site, "batch", starts)
        (number,) = slurm.queue()
        slurm.run(line.format(number))
        wait_for(lambda: slurm.queue("%i,%T") == [f"{number},PENDING"], 60)  # noqa: B023
        wait_for(lambda: site.log(run).count("Slurm job is PENDING (BeginTime)") >= starts, 30)  # noqa: B023
        slurm.run(f"scontrol update JobId={number} StartTime=now")
    assert site.finish(run)["type"] == "COMPLETED" and site.record("batch")["attempts"] == 1
    stops, starts = ([e["step"] for e in site.events("batch", k)] for k in ("stopped", "start"))
    assert starts == [0, *stops] and len(stops) == 2
    assert int(site.mlflow().get_model_version_by_alias("batch", "champion").version) == 1

    run = site.submit("train/cifar", job_id="endless", epochs=10_000, **where)
    steps_since_start(site, "endless", 1)
    site.cancel(run)
    wait_for(lambda: not slurm.queue() and not slurm.processes("_trainer"), 20, "empty queue")
    assert site.finish(run)["type"] == "CANCELLED"
    assert list(slurm.folder.glob("*/jobs/endless-*/checkpoints/step-*.pt"))


def test_doctor_on_two_hosts_that_share_a_disk(site, hosts):
    ant, bee = hosts[0]
    bee.run(f"mount --bind {ant.disk} /mnt")
    site.configure(as_toml("pair", hosts[1] | {"infiniband": True}))
    done = site.pixkiln("doctor", "--target", "pair", "--scaling", "--json", status=1)
    found = json.loads(done.stdout)
    checks = {check["name"]: check for check in found["checks"]}
    failed = {name for name in checks if not checks[name]["ok"]}
    assert failed == {"node 0 InfiniBand", "node 1 InfiniBand", "all-reduce"}
    assert "over 2 rank(s)" in checks["all-reduce"]["detail"]
    assert "by gloo over TCP. That is not InfiniBand" in checks["all-reduce"]["detail"]
    assert checks["node 1 versions"]["detail"].startswith("bee:") and "reachability" in checks
    one, two = found["scaling"]
    assert two["efficiency"] == pytest.approx(
        two["images_per_second"] / one["images_per_second"] / 2
    )
