"""A deployment's run on real sshd hosts and on a real Slurm."""

from tests.support.commands import command_json, run_command
from tests.support.hosts import as_toml
from tests.support.site import suspended, wait_for

EPOCHS = 25  # Enough to be interrupted twice, and each time after some steps.


def wait_for_steps(site, job, *, after_start):
    """`after_start` counts the job's starts from 1."""

    def has_stepped():
        starts = site.events(job, "start")
        if len(starts) < after_start:
            return False
        started = starts[after_start - 1]["time"]
        return any(event["time"] > started for event in site.events(job, "pulse"))

    wait_for(has_stepped, what=f"step after start {after_start} of {job}")


def test_two_ssh_hosts_through_a_killed_rank_and_a_killed_flow(site, hosts):
    (ant, bee), target = hosts
    for host in (ant, bee):
        host.run(f"mount -t tmpfs none {site.home}")  # They cannot see the worker's files.
    site.configure(as_toml("pair", target | {"folder": "/proc/no"}))
    command = "train", "--dataset", "digits", "--target", "pair"
    same_job = "--name", "pair", "--epochs", EPOCHS, "--job-id", "pair"
    assert "On ant: mkdir" in run_command(*command, *same_job, status=1).stderr
    site.configure(as_toml("pair", target))
    dry_run = command_json(*command, "--dry-run")["dry_run"]
    assert "--nnodes=2" in dry_run and not list(ant.disk.iterdir())

    where = {"dataset": "digits", "name": "pair", "target": "pair", "job_id": "pair"}
    run = site.submit("train/cifar", epochs=EPOCHS, checkpoint_seconds=1, **where)
    wait_for(lambda: site.events("pair", "checkpoint"))
    bee.kill("-u ", ".trainer")
    sent = {file.name for file in bee.disk.glob("*/store/*")}
    assert sent and all(digest in dry_run for digest in sent)
    wait_for_steps(site, "pair", after_start=2)
    assert site.events("pair", "start")[1]["step"] > 0

    # The job must not finish before the retry is there to reattach to it.
    with suspended(ant.processes("-u ", ".trainer") + bee.processes("-u ", ".trainer")):
        site.flow(run).kill()
        assert site.finish(run)["type"] == "CRASHED" and ant.processes(".trainer")
        site.retry(run)
        wait_for(lambda: site.state(run)["type"] == "RUNNING")
    assert site.finish(run)["type"] == "COMPLETED" and site.record("pair")["attempts"] == 3
    champion = site.mlflow().get_model_version_by_alias("pair", "champion")
    assert float(champion.tags["pixkiln.test_accuracy"]) > 0.95
    assert not list(ant.disk.glob("*/jobs/*")) and not bee.processes(".trainer")


def test_slurm_through_a_requeue_the_warning_signal_and_a_cancel(site, slurm):
    """pytorch/pytorch issue 154849."""
    site.configure(as_toml("batch", slurm.over_ssh()))
    where = {"dataset": "digits", "name": "batch", "target": "batch"}
    run = site.submit("train/cifar", job_id="batch", epochs=EPOCHS, **where)

    def interrupt(command, *, after_start):
        wait_for_steps(site, "batch", after_start=after_start)
        (number,) = slurm.queue()
        slurm.run(f"{command} {number}")
        wait_for(lambda: slurm.queue("%i,%T") == [f"{number},PENDING"], 60)
        wait_for(lambda: site.log(run).count("Slurm job is PENDING (BeginTime)") >= after_start, 60)
        slurm.run(f"scontrol update JobId={number} StartTime=now")

    interrupt("scontrol requeue", after_start=1)
    interrupt("scancel --batch --signal=USR1", after_start=2)
    assert site.finish(run)["type"] == "COMPLETED" and site.record("batch")["attempts"] == 1
    stops = [event["step"] for event in site.events("batch", "stopped")]
    starts = [event["step"] for event in site.events("batch", "start")]
    assert starts == [0, *stops] and len(stops) == 2
    assert int(site.mlflow().get_model_version_by_alias("batch", "champion").version) == 1

    run = site.submit("train/cifar", job_id="endless", epochs=10_000, **where)
    wait_for_steps(site, "endless", after_start=1)
    site.cancel(run)
    wait_for(lambda: not slurm.queue() and not slurm.processes(".trainer"), 20, "empty queue")
    assert site.finish(run)["type"] == "CANCELLED"
    assert list(slurm.folder.glob("*/jobs/endless-*/checkpoints/step-*.pt"))


def test_a_search_runs_its_trials_on_a_cluster(site, kubernetes):
    """test_exposure.py has one on SSH hosts."""
    site.configure(as_toml("cluster", kubernetes.target))
    where = "--dataset", "digits", "--name", "tuned-in-pods", "--target", "cluster"
    tuned = command_json("tune", *where, "--epochs", 1, "--trials", 2, "--nodes", 1)
    assert [trial["state"] for trial in tuned["trials"]] == ["complete", "complete"]
    records = [site.record(trial["job_id"]) for trial in tuned["trials"]]
    assert [record["target"]["kind"] for record in records] == ["kubernetes"] * 2
    assert tuned["version"] == 1
    assert tuned["accuracy"] > 0.5


def test_doctor_on_two_hosts_that_share_a_disk(site, hosts):
    (ant, bee), target = hosts
    bee.run(f"mount --bind {ant.disk} /mnt")
    site.configure(as_toml("pair", target | {"infiniband": True}))
    report = command_json("doctor", "--target", "pair", "--scaling", status=1)
    checks = {check["name"]: check for check in report["checks"]}
    failed = {name for name in checks if not checks[name]["ok"]}
    assert failed == {"node 0 InfiniBand", "node 1 InfiniBand", "all-reduce"}
    assert "over 2 rank(s)" in checks["all-reduce"]["detail"]
    assert "by gloo over TCP. That is not InfiniBand" in checks["all-reduce"]["detail"]
    assert checks["node 1 versions"]["detail"].startswith("bee:") and "reachability" in checks
    # test_scaling.py checks the arithmetic. These rates come from real jobs.
    one, two = report["scaling"]
    assert (one["nodes"], one["ranks"], one["efficiency"]) == (1, 1, 1)
    assert (two["nodes"], two["ranks"]) == (2, 2)
    assert one["images_per_second"] > 10 and two["images_per_second"] > 10
