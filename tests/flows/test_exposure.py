"""What a job exposes: its listening sockets, and the files that it sends to a target or leaves."""

import io
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.commands import command_json, run_command
from tests.support.hosts import ADDRESSES, as_toml
from tests.support.images import colours, write
from tests.support.launching import before_each_step

LISTEN = "0A"
QUICK = "--model", "simple_cnn", "--image-size", 16


def listening_addresses(process):
    """Read from the process's own network namespace, where psutil would read this one's."""
    descriptors = set()
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            descriptors.add(str(path.readlink()))
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for line in Path(f"/proc/{process.pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_, inode = line.split()[:10]
            if state == LISTEN and f"socket:[{inode}]" in descriptors:
                words = np.frombuffer(bytes.fromhex(local.partition(":")[0]), ">u4")
                yield socket.inet_ntop(family, words.astype("=u4").tobytes())


@contextmanager
def watch_sockets(job_id):
    """Yields the addresses on which the job's processes listen meanwhile, by their role."""
    found = {}
    stop = threading.Event()

    def watch():
        while not stop.wait(0.1):
            for process in psutil.process_iter():
                with suppress(psutil.Error, OSError):
                    words = process.cmdline()
                    if not any(word.endswith(".trainer") for word in words):
                        continue
                    if job_id not in process.cwd():
                        continue
                    role = "watchdog" if "--" in words else "rank" if "-u" in words else "torchrun"
                    for address in listening_addresses(process):
                        found.setdefault(role, set()).add(address)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield found
    finally:
        stop.set()
        thread.join()


def pixels_of(files):
    return {name: Image.open(io.BytesIO(content)).tobytes() for name, content in files.items()}


def stored_files(host):
    return {path.name: path.read_bytes() for path in host.disk.glob("*/store/*")}


def images_in(files, pixels):
    everything = b"".join(files.values())
    return {name for name, image in pixels.items() if image in everything}


def test_a_local_job_listens_only_on_loopback(site, tmp_path):
    dataset = write(tmp_path / "colours", colours())
    job = "--dataset", dataset, "--name", "private", "--job-id", "private-local"
    with watch_sockets("private-local") as sockets:
        run_command("train", *job, *QUICK, "--epochs", 2, "--processes", 2, "--strategy", "fsdp")
    assert sockets == {"torchrun": {"127.0.0.1"}, "rank": {"127.0.0.1"}}


def test_hosts_get_only_the_jobs_own_images_and_listen_only_where_they_must(site, hosts, tmp_path):
    (ant, bee), target = hosts
    training = colours(prefix="train/", first=7000) | colours(each=5, prefix="val/", first=7100)
    testing = colours(each=10, prefix="test/", first=7200)
    other_dataset = colours(("green", "grey"), each=10, prefix="train/", first=7300)
    added = colours(each=3, prefix="train/", first=7400)
    pixels = pixels_of(training | testing | other_dataset | added)
    # This puts all three kinds of image in one pack of the cache.
    everything = write(tmp_path / "all", training | testing | other_dataset)
    run_command("train", "--dataset", everything, *QUICK, "--dry-run")
    dataset = write(tmp_path / "own", training | testing)

    def train(job_id, *flags):
        job = "--dataset", dataset, "--name", "sent", "--target", "pair", "--job-id", job_id
        with watch_sockets(job_id) as sockets:
            assert command_json("train", *job, *QUICK, "--epochs", 2, *flags)["version"]
        return sockets

    # One node, at a site whose profile names the cluster's interface.
    site.configure(as_toml("pair", target | {"setup": ["export GLOO_SOCKET_IFNAME=cable"]}))
    sockets = train("sent-one", "--nodes", 1, "--processes", 2)
    assert sockets == {"torchrun": {"127.0.0.1"}, "rank": {"127.0.0.1"}}
    first = stored_files(ant)
    assert images_in(first, pixels) == set(training)

    # Two nodes continue from that model. The second is late, so the first waits for it.
    write(dataset, added)
    late = "[[ $node != 1 ]] || sleep 2"
    site.configure(as_toml("pair", target | {"setup": [late]}))
    (model,) = site.home.glob("jobs/sent-one/model")
    sockets = train("sent-two", "--weights", model)
    assert sockets == {
        "watchdog": {ADDRESSES[0]},
        "torchrun": {ADDRESSES[0]},
        "rank": set(ADDRESSES),
    }
    second = {name: content for name, content in stored_files(ant).items() if name not in first}
    assert images_in(second, pixels) == set(added)
    assert images_in(stored_files(bee), pixels) == {*training, *added}
    about_its_images = [model / name for name in ("seen.bin", "reference.npy", "scores.json")]
    private = {path.read_bytes() for path in about_its_images if path.exists()}
    assert private and not private & set(stored_files(bee).values())


@pytest.mark.parametrize("first_address", ["127.0.1.1", "198.51.100.7"], ids=["hosts file", "NAT"])
@pytest.mark.full
def test_the_first_node_listens_on_the_cable_if_its_name_is_not_its_address(hosts, first_address):
    """Its own name means loopback to it, as on Debian, or is a router's address."""
    (ant, _), _ = hosts
    code = (
        "from pixkiln.model_zoo.node.rendezvous import listening_address;"
        f"print(listening_address({first_address!r}, {ADDRESSES[1]!r}))"
    )
    output = subprocess.check_output([*ant.enter.split(), sys.executable, "-c", code], text=True)
    assert output.strip() == ADDRESSES[0]


def test_a_search_leaves_no_folder_of_a_pruned_or_failed_trial(site, hosts, tmp_path, monkeypatch):
    (ant, _), target = hosts
    monkeypatch.setattr("optuna.pruners.MedianPruner.prune", lambda _, __, trial: trial.number > 0)
    pause = before_each_step("time.sleep(1)")
    slow = write(tmp_path / "slow", {"sitecustomize.py": pause.encode()})
    setup = ["[[ $job != *trial-2-* ]]", f"[[ $job != *trial-3-* ]] || export PYTHONPATH={slow}"]
    site.configure(as_toml("pair", target | {"setup": setup}))
    dataset = write(tmp_path / "colours", colours())
    where = "--dataset", dataset, "--name", "tidy", "--target", "pair", "--nodes", 1
    tuned = command_json("tune", *where, *QUICK, "--epochs", 9, "--trials", 3)
    assert [trial["state"] for trial in tuned["trials"]] == ["complete", "failed", "pruned"]
    assert not list(ant.disk.glob("*/jobs/*"))


@pytest.mark.parametrize("command", [("train", "--dataset", "digits"), ("doctor",)], ids=str)
@pytest.mark.parametrize(
    ("table", "word"),
    [
        ({"kind": "slurm", "folder": "$SCRATCH/pixkiln"}, "$SCRATCH"),
        ({"kind": "ssh", "hosts": ["a.invalid"], "folder": "/data/${USER}/jobs"}, "${USER}"),
        ({"kind": "ssh", "hosts": ["a.invalid"], "folder": "~ann/jobs"}, "~ann"),
        ({"kind": "slurm", "python": "$CONDA_PREFIX/bin/python"}, "$CONDA_PREFIX"),
        ({"kind": "kubernetes", "image": "a", "folder": "s3://$BUCKET/jobs"}, "$BUCKET"),
    ],
)
def test_a_variable_in_a_targets_path_is_refused_when_it_is_used(home, command, table, word):
    (home / "pixkiln.toml").write_text(as_toml("far", table))
    refusal = run_command(*command, "--target", "far", status=2)
    assert f"but {word} is not expanded" in refusal.stderr
    assert command_json("jobs")["jobs"] == []  # The file still opens.
