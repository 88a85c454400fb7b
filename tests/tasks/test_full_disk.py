"""A disk that really fills up: a small tmpfs, in a mount namespace of the test's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.model.weights import read_model, write_model
from pixkiln.tasks.runtime.failures import expected_failures
from pixkiln.tasks.runtime.home import cached_folder
from tests.support.jobs import StopAfter, make_job, train_in_process

IN_SMALL_DISK = 'mount -t tmpfs -o size=96m none "$1" && PYTHONPATH=. exec "$0" "$2" "$1"'


def leave_free(disk, size):
    filler = disk / "filler"
    filler.unlink(missing_ok=True)
    filler.write_bytes(bytes(shutil.disk_usage(disk).free - size))


def fill_up(disk):
    """Runs inside the namespace. Returns the message of each write that found the disk full."""
    os.environ["PIXKILN_HOME"] = str(disk)
    found = {}

    def attempt(name, action):
        try:
            with expected_failures():
                action()
        except PixkilnError as error:
            found[name] = str(error)

    def steps(job):
        return sorted(int(path.stem[5:]) for path in job.glob("checkpoints/step-*.pt"))

    job = make_job(disk / "job", epochs=4, job={"checkpoint_epochs": 1})
    train_in_process(job, StopAfter(1))
    first = steps(job)
    leave_free(disk, 16384)
    attempt("rank", lambda: train_in_process(job))
    found["kept"] = len(first) == 1 and steps(job) == first

    (disk / "filler").unlink()
    found["resumed_from_step"] = train_in_process(job)["resumed_from_step"]

    # With two checkpoints, the older one makes room, and the job gets to its end.
    second = make_job(disk / "second", epochs=4, job={"checkpoint_epochs": 1})
    shutil.copytree(job / "checkpoints", second / "checkpoints")
    leave_free(disk, 16384)
    found["finished"] = train_in_process(second)["weights_sha256"]

    (disk / "filler").unlink()
    probe = make_job(disk / "probe", "probe", images=2000, network="simple_cnn", size=32)
    leave_free(disk, 16384)
    attempt("features", lambda: train_in_process(probe))

    card, weights = read_model(job / "model")
    leave_free(disk, 16384)
    attempt("weights", lambda: write_model(disk / "model", card, weights, b""))
    attempt("array", lambda: cached_folder("a", "b", lambda to: np.save(to / "c", np.ones(2**20))))
    return found


@pytest.mark.full
def test_a_full_disk_is_named_in_one_line_and_the_job_resumes(need, tmp_path):
    can_mount = subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode == 0
    need(can_mount, "a mount namespace")
    command = ["unshare", "-rm", "sh", "-c", IN_SMALL_DISK, sys.executable, tmp_path, __file__]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    for write in ("rank", "features", "weights", "array"):
        assert found[write].startswith(f"The disk at {tmp_path} is full"), write
        assert "Free some space" in found[write] and "\n" not in found[write]
    assert "resumes from its last checkpoint" in found["rank"]
    assert found["kept"] and found["resumed_from_step"] > 0 and found["finished"]


if __name__ == "__main__":
    print(json.dumps(fill_up(Path(sys.argv[1]))))
