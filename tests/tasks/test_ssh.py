"""What can go wrong between the worker and two real hosts."""

import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.backends.common.shell import Shell
from tests.support.hosts import make_key
from tests.support.launching import begin, launcher, logged, see_through, staged
from tests.support.site import wait_for

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
ENDLESS = {"epochs": 10_000}


def test_a_job_outlives_its_connection_but_not_its_flow(hosts, tmp_path, run_log):
    (ant, bee), target = hosts
    words = 'it\'s $(touch /mnt/ran) `touch /mnt/ran` "so"'
    target["env"]["WORDS"] = words
    target |= {
        "reattach_seconds": 10,
        "infiniband": True,
        "setup": ["echo hi", "export SET=up # x"],
    }
    ssh, job = launcher(target), staged(tmp_path / "job", **ENDLESS)
    handle = begin(job, ssh)

    def steps_go_by():
        pulses = len(logged(job, "pulse"))
        wait_for(lambda: ssh.poll(handle).state != "ended" and logged(job, "pulse")[pulses + 1 :])

    steps_go_by()
    given = bee.processes("-u", "_trainer")[-1].environ()
    assert (given["WORDS"], given["SET"], given["NCCL_IB_HCA"]) == (words, "up", "mlx5")
    assert given["GLOO_SOCKET_IFNAME"] == "cable" and not (bee.disk / "ran").exists()
    for host in (ant, bee):
        host.kill("nc 127.0.0.1")
    steps_go_by()

    wait_for(lambda: not ant.processes("_trainer") + bee.processes("_trainer"), 40)
    wait_for(lambda: ssh.poll(handle).state == "ended", 10)
    assert logged(job, "stopped") and "No flow has followed" in logged(job, "warning")[0]["message"]

    assert sum("Sending" in line for line in run_log) == 2
    with pytest.raises(PixkilnError, match="reached max_hours"):
        see_through(job, target | {"max_hours": 1e-4})
    assert sum("Sending" in line for line in run_log) == 2


def test_r8_a_node_that_is_out_of_the_others_reach_or_vanishes_is_named(hosts, tmp_path):
    (ant, bee), target = hosts
    target["start_seconds"] = 5
    bee.run("ip link set cable down")
    with pytest.raises(PixkilnError, match=r"no word from bee|Node bee failed: no answer"):
        see_through(staged(tmp_path / "cut"), target)
    bee.run("ip link set cable up")

    def pull_the_plug(event):
        if event["kind"] == "pulse" and bee.sshd.poll() is None:
            ant.run("ip link set cable down")  # First, so that no connection is seen to close.
            bee.end()

    with pytest.raises(PixkilnError, match=r"bee cannot be reached.*Gave up after 5 s"):
        see_through(staged(tmp_path / "gone", **ENDLESS), target, pull_the_plug)
    assert not ant.processes("_trainer")


def test_refusals_come_before_anything_is_sent(hosts, tmp_path):
    (ant, bee), target = hosts
    job = staged(tmp_path / "job")
    assert launcher({key: value for key, value in target.items() if key != "gpus"}).gpus == 0
    with pytest.raises(PixkilnError, match=r"On ant: .*cannot import timm, prefect, mlflow"):
        see_through(job, target, packages=("torch", "timm", "prefect", "mlflow"))
    assert not list(ant.disk.glob("*/store/*"))

    for key, message in (
        (ant.folder / "host_key", "has changed"),
        (bee.folder / "../key", "none of"),
    ):
        host = ant if key.name == "host_key" else bee
        public = key.with_suffix(".pub").read_text()
        make_key(key)
        if host is bee:
            key.with_suffix(".pub").write_text(public)
        host.kill("nc 127.0.0.1")
        with pytest.raises(PixkilnError, match=f"Cannot log in to {host.name}: .*{message}"):
            Shell(host.name, [*target["ssh_options"], "-S", "none"]).run("true")
