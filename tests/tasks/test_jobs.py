import json
import os
import subprocess
import sys
import threading
import time

import pytest

from pixkiln.tasks._launch import claiming, housekeeping
from pixkiln.tasks._system.cores import cores
from pixkiln.tasks._system.home import protect_from_pruning
from tests.support.images import write

pytestmark = pytest.mark.usefixtures("home")


def claim(run, job_id=None, fresh=False, **settings):
    return claiming.claim(
        {"name": "m", "lr": 1} | settings, job_id=job_id, flow_run_id=run, fresh=fresh
    )


def taken(run, state=None, **options):
    with claim(run, **options) as job:
        job.record.state = state or job.record.state
        job.save()
        return job.record.key


def test_which_job_a_run_takes():
    first = taken("a")
    assert taken("b") == first  # The same command after Ctrl-C.
    assert taken("c", lr=2) != first
    assert taken("a", "done") == first == taken("a")  # Retry.
    assert taken("d") != first  # A finished job is no twin.
    assert taken("e", fresh=True) != taken("d")
    assert taken("f", fresh=True) == taken("f", fresh=True)  # Nor does a retry start over.


def test_a_live_job_is_no_twin_and_its_id_waits_for_it():
    keys = []
    with claim("a", "named") as job:
        assert taken("b") != job.record.key
        second = threading.Thread(target=lambda: keys.append(taken("c", job_id="named")))
        second.start()
        second.join(1)
        assert not keys
    second.join()
    assert keys == [job.record.key]


def test_changed_settings_are_refused_by_name_unless_fresh():
    first = taken("a", job_id="named")
    with pytest.raises(ValueError, match="lr was 1, is 2"):
        taken("b", job_id="named", lr=2)
    assert taken("b", job_id="named", lr=2, fresh=True) != first


def test_pruning_spares_all_that_is_needed(home):
    taken("a", "done", job_id="done")
    taken("b", job_id="paused")
    packs = [f"cache/pixels/16px-v1/{name}/pixels" for name in ("old", "paused", "held", "new")]
    others = ["mlflow/artifacts/weights.pt", "jobs/done/model/weights.pt"]
    checkpoints = [f"jobs/{job}/checkpoints/step-000000007.pt" for job in ("done", "paused")]
    write(home, dict.fromkeys(packs + others + checkpoints, b"12345"))
    (home / "jobs/paused/job.json").write_text(json.dumps({"packs": [str(home / packs[1])]}))
    protect_from_pruning((home / packs[2]).parent)
    for pack in packs[:3]:
        os.utime((home / pack).parent, (0, time.time() - 15 * 86400))

    pruning = [sys.executable, "-c", f"import {housekeeping.__name__} as h; print(h.prune(14))"]
    assert subprocess.check_output(pruning) == b"10\n"
    gone = [name for name in packs + others + checkpoints if not (home / name).exists()]
    assert gone == [packs[0], checkpoints[0]]
    listed = {job.id: (job.state, job.checkpoint_step) for job in housekeeping.list_jobs()}
    assert listed == {"done": ("done", None), "paused": ("interrupted", 7)}


def test_a_containers_quota_limits_the_cores(tmp_path):
    write(tmp_path, {"half": b"50000 100000\n", "free": b"max 100000\n"})
    assert cores(tmp_path / "half") == 1
    assert cores(tmp_path / "free") == cores(tmp_path / "absent") == len(os.sched_getaffinity(0))
