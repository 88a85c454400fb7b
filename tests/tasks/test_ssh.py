"""What can go wrong between the worker and two real hosts."""

import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.backends.common.shell import Shell
from tests.support.hosts import make_key
from tests.support.launching import begin, launcher, logged, run_job, staged_job
from tests.support.site import wait_for

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
ENDLESS = {"epochs": 10_000}


def test_a_job_outlives_its_connection_but_not_its_flow(hosts, tmp_path, run_log):
    (ant, bee), target = hosts
    needs_quoting = 'it\'s $(touch /mnt/ran) `touch /mnt/ran` "so"'
    target["env"]["WORDS"] = needs_quoting
    target |= {
        "reattach_seconds": 10,
        "infiniband": True,
        "setup": ["echo hi", "export SET=up # x"],
    }
    ssh_launcher = launcher(target)
    job = staged_job(tmp_path / "job", **ENDLESS)
    handle = begin(job, ssh_launcher)

    def wait_for_progress():
        expected_heartbeats = len(logged(job, "pulse")) + 2

        def has_progressed():
            assert ssh_launcher.poll(handle).state != "ended"
            return len(logged(job, "pulse")) >= expected_heartbeats

        wait_for(has_progressed)

    wait_for_progress()
    environment = bee.processes("-u", "_trainer")[-1].environ()
    assert environment["WORDS"] == needs_quoting
    assert not (bee.disk / "ran").exists()
    assert environment["SET"] == "up"
    assert environment["NCCL_IB_HCA"] == "mlx5"
    assert environment["GLOO_SOCKET_IFNAME"] == "cable"

    ant.drop_connections()
    bee.drop_connections()
    wait_for_progress()

    # Nothing polls now, as if the flow had been killed.
    wait_for(lambda: not ant.processes("_trainer") and not bee.processes("_trainer"), 40)
    wait_for(lambda: ssh_launcher.poll(handle).state == "ended", 10)
    assert logged(job, "stopped")
    assert "No flow has followed" in logged(job, "warning")[0]["message"]

    # Each host was sent the files once, and the next attempt does not send them again.
    assert sum("Sending" in line for line in run_log) == 2
    with pytest.raises(PixkilnError, match="reached max_hours"):
        run_job(job, target | {"max_hours": 1e-4})
    assert sum("Sending" in line for line in run_log) == 2


def test_a_node_that_the_others_cannot_reach_or_that_vanishes_is_named(hosts, tmp_path):
    """pytorch/pytorch issue 150532"""
    (ant, bee), target = hosts
    target["start_seconds"] = 5
    bee.run("ip link set cable down")
    with pytest.raises(PixkilnError, match=r"no word from bee|Node bee failed: no answer"):
        run_job(staged_job(tmp_path / "cut"), target)
    bee.run("ip link set cable up")

    def shut_down_bee_once(event):
        if event["kind"] == "pulse" and bee.sshd.poll() is None:
            ant.run("ip link set cable down")  # First, so that ant sees no connection close.
            bee.shut_down()

    with pytest.raises(PixkilnError, match=r"bee cannot be reached.*Gave up after 5 s"):
        run_job(staged_job(tmp_path / "gone", **ENDLESS), target, shut_down_bee_once)
    assert not ant.processes("_trainer")


def test_the_hosts_gpus_and_packages_are_checked_before_anything_is_sent(hosts, tmp_path):
    (ant, _), target = hosts
    without_gpu_count = {key: value for key, value in target.items() if key != "gpus"}
    assert launcher(without_gpu_count).gpus == 0
    packages = ("torch", "timm", "prefect", "mlflow")
    with pytest.raises(PixkilnError, match=r"On ant: .*cannot import timm, prefect, mlflow"):
        run_job(staged_job(tmp_path / "job"), target, packages=packages)
    assert not list(ant.disk.glob("*/store/*"))


def test_a_changed_host_key_and_a_rejected_user_key_are_explained(hosts):
    (ant, bee), target = hosts

    def log_in(host):
        without_shared_connection = ["-S", "none"]
        Shell(host.name, [*target["ssh_options"], *without_shared_connection]).run("true")

    log_in(ant)  # This records the host's key.
    make_key(ant.folder / "host_key")
    with pytest.raises(PixkilnError, match="Cannot log in to ant: its host key has changed"):
        log_in(ant)

    authorized_keys = bee.folder.parent / "key.pub"
    authorized_keys.write_text((ant.folder / "host_key.pub").read_text())
    with pytest.raises(PixkilnError, match="Cannot log in to bee: it accepts none of your keys"):
        log_in(bee)
