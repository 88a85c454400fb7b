"""What can go wrong between the worker and two real hosts."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.jobs.backends.shell import Shell
from tests.support.hosts import make_key
from tests.support.launching import (
    begin,
    check_probe_runs,
    launcher,
    logged,
    run_at_startup,
    run_before_each_step,
    run_job,
    staged_job,
)
from tests.support.site import wait_for

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
# Each host has three GPUs. In place of torchrun, a process prints its GPUs and waits to be stopped.
FAKE_GPUS = """
import os, pathlib, sys
if "torch.distributed.run" in sys.orig_argv[:4]:
    print("got", os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    sys.stdin.read()
    os._exit(0)
elif sys.orig_argv[-1].endswith("node.gpus"):
    print('{"GPU-a": null, "GPU-b": "CUDA error: out of memory", "GPU-c": null}', flush=True)
    os._exit(0)
else:
    from pixkiln.model_zoo.node import gpus
    gpus.LOCK_FOLDER = pathlib.Path("/mnt")  # The hosts share /tmp, but not /mnt.
"""


def endless_job(folder):
    """It pauses before each step, so that it takes no core from other tests."""
    job = staged_job(folder, epochs=10_000)
    run_before_each_step(job, "time.sleep(0.3)")
    return job


def test_a_job_outlives_its_connection_but_not_its_flow(hosts, tmp_path, run_log):
    (ant, bee), target = hosts
    needs_quoting = 'it\'s $(touch /mnt/ran) `touch /mnt/ran` "so"'
    target["env"]["WORDS"] = needs_quoting
    target |= {
        "reattach_seconds": 10,
        "infiniband": True,
        "setup": ["echo hi", "export SET=up NCCL_NET_GDR_LEVEL=2 # x"],
    }
    ssh_launcher = launcher(target)
    job = endless_job(tmp_path / "job")
    handle = begin(job, ssh_launcher)

    def wait_for_progress():
        expected_heartbeats = len(logged(job, "pulse")) + 2

        def has_progressed():
            assert ssh_launcher.poll(handle).state != "ended"
            return len(logged(job, "pulse")) >= expected_heartbeats

        wait_for(has_progressed)

    wait_for_progress()
    environment = bee.processes("-u", ".trainer")[-1].environ()
    assert environment["WORDS"] == needs_quoting
    assert not (bee.disk / "ran").exists()
    assert environment["SET"] == "up"
    assert environment["NCCL_IB_DISABLE"] == "0"
    assert environment["NCCL_NET_GDR_LEVEL"] == "2"
    assert environment["GLOO_SOCKET_IFNAME"] == "cable"

    ant.drop_connections()
    bee.drop_connections()
    wait_for_progress()

    # Nothing polls now, as if the flow had been killed.
    wait_for(lambda: not ant.processes(".trainer") and not bee.processes(".trainer"), 40)
    wait_for(lambda: ssh_launcher.poll(handle).state == "ended", 10)
    assert logged(job, "stopped")
    assert "No flow run has monitored" in logged(job, "warning")[0]["message"]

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
    with pytest.raises(PixkilnError, match=r"no connection from bee|Node bee failed: no answer"):
        run_job(staged_job(tmp_path / "cut"), target)
    bee.run("ip link set cable up")

    def shut_down_bee_once(event):
        if event["kind"] == "pulse" and bee.sshd.poll() is None:
            ant.run("ip link set cable down")  # First, so that ant sees no connection close.
            bee.shut_down()

    with pytest.raises(PixkilnError, match=r"bee cannot be reached.*Gave up after 5 s"):
        run_job(endless_job(tmp_path / "gone"), target, shut_down_bee_once)
    assert not ant.processes(".trainer")


def test_the_hosts_gpus_and_packages_are_checked_before_anything_is_sent(hosts, tmp_path):
    (ant, _), target = hosts
    without_gpu_count = {key: value for key, value in target.items() if key != "gpus"}
    assert launcher(without_gpu_count).gpus == 0
    packages = ("torch", "timm", "prefect", "mlflow")
    with pytest.raises(
        PixkilnError, match=r"On ant: .* on ant cannot import timm, prefect, mlflow"
    ):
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


def test_a_probe_runs_on_hosts_whose_login_shell_is_tcsh(hosts, need, tmp_path):
    (ant, bee), target = hosts
    tcsh = need(shutil.which("tcsh"), "tcsh")
    for host in (ant, bee):
        host.set_login_shell(tcsh)

    awkward = bytes(range(1, 256)) * 40 + rb"!! !$ \x41 \\ %s \c"
    quoted = os.fsdecode(awkward).replace("'", "'\\''")
    output = Shell("ant", target["ssh_options"]).run(f"echo $SHELL\nprintf %s '{quoted}'")
    assert output == f"{tcsh}\n".encode() + awkward
    check_probe_runs(tmp_path, target | {"setup": ["echo 'hello!'"]})


def test_ssh_options_and_the_users_configuration_override_the_defaults(hosts, monkeypatch):
    (ant, bee), target = hosts
    strict = [*target["ssh_options"], "-o", "StrictHostKeyChecking=yes"]
    with pytest.raises(PixkilnError, match="its host key is not known"):
        Shell(ant.name, strict).run("true")

    def effective_settings(*options):
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", popen := Mock(wraps=subprocess.Popen))
            Shell(bee.name, [*target["ssh_options"], *options]).run("true")
        _, *arguments = popen.call_args.args[0]
        return subprocess.check_output(["ssh", "-G", *arguments], text=True).splitlines()

    assert {"connecttimeout 10", "serveraliveinterval 5"} < set(effective_settings())
    assert "serveraliveinterval 60" in effective_settings("-oServerAliveInterval=60")
    with (bee.folder.parent / "config").open("a") as config:
        config.write(" ConnectTimeout 90\n RemoteCommand tmux\n")
    assert "connecttimeout 90" in effective_settings()


def test_a_connection_that_the_user_has_opened_is_used_where_no_key_logs_in(hosts):
    """As at a site with multi-factor authentication."""
    (ant, _), target = hosts
    with tempfile.TemporaryDirectory() as sockets:
        options = [*target["ssh_options"], "-o", f"ControlPath={sockets}/%h"]
        by_hand = ["ssh", *options, "-o", "StrictHostKeyChecking=accept-new", "-MN", ant.name]
        with subprocess.Popen(by_hand) as master:
            try:
                wait_for(Path(sockets, ant.name).exists, 20)
                (ant.folder.parent / "key.pub").write_text("")
                assert Shell(ant.name, options).run("hostname") == b"ant\n"
                subprocess.run(["ssh", *options, "-O", "exit", ant.name], check=True)
                master.wait(20)
            finally:
                master.kill()  # An idle ssh can miss a SIGTERM.
        with pytest.raises(PixkilnError, match="log in by hand with ControlMaster"):
            Shell(ant.name, options).run("hostname")


def test_two_jobs_never_take_one_gpu_and_a_waiting_job_holds_none(hosts, tmp_path):
    _, target = hosts
    ant, bee = target["hosts"]

    def start(name, gpus, *on_hosts):
        job = staged_job(tmp_path / name)
        run_at_startup(job, FAKE_GPUS)
        backend = launcher(target | {"hosts": list(on_hosts), "gpus": gpus})
        return backend, begin(job, backend)

    def gpus_of(backend, handle):
        def lines():
            assert backend.poll(handle).state != "ended"
            log = Path(handle["log"])
            found = re.findall("got (.*)", log.read_text()) if log.exists() else []
            return len(found) == handle["nodes"] and sorted(found)

        return wait_for(lines, 60)

    first = start("first", 2, ant)
    assert gpus_of(*first) == ["ant GPU-a,GPU-b"]
    backend, handle = both = start("both", 2, ant, bee)
    wait_for(lambda: "has the hosts' GPUs" in backend.poll(handle).detail, 60)
    beside = start("beside", 1, ant)
    assert gpus_of(*beside) == ["ant GPU-c"]
    on_bee = start("on_bee", 3, bee)
    assert gpus_of(*on_bee) == ["bee GPU-a,GPU-b,GPU-c"]
    assert backend.poll(handle).state == "waiting"

    for other_backend, other_handle in (first, on_bee):
        other_backend.stop(other_handle)
    assert gpus_of(*both) == ["ant GPU-a,GPU-b", "bee GPU-a,GPU-b"]
