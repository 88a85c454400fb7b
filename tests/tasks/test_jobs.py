"""Which job a run gets, and what pruning keeps."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.jobs import claiming, housekeeping
from pixkiln.tasks.runtime.home import protect_from_pruning
from pixkiln.tasks.runtime.machine import cores
from tests.support.commands import run_command
from tests.support.images import write

pytestmark = pytest.mark.usefixtures("home")


def claim(run_id, job_id=None, fresh=False, run_count=1, lr=1, **data):
    """`lr` stands for the run's parameters, and `data` for the settings that follow the data."""
    return claiming.claim(
        {"name": "m", "lr": lr} | data,
        job_id=job_id,
        flow_run_id=run_id,
        fresh=fresh,
        run_count=run_count,
        parameters_digest=f"lr {lr}",
    )


def job_key(run_id, *, finish=False, **options):
    """The key of the job that this flow run gets."""
    with claim(run_id, **options) as job:
        if finish:
            job.record.state = "done"
            job.save()
        return job.record.key


def test_an_unfinished_job_is_resumed_by_a_run_with_the_same_settings():
    first = job_key("a")
    assert job_key("b") == first
    assert job_key("c", lr=2) != first


def test_a_finished_job_is_taken_only_by_a_retry_of_its_own_run():
    first = job_key("a", finish=True)
    assert job_key("a") == first
    assert job_key("b") != first


@pytest.mark.parametrize("difference", [{"lr": 2}, {"images": 200}])
def test_each_training_of_a_flow_run_gets_its_own_job_and_a_retry_finds_both(difference):
    first = job_key("a", finish=True)
    second = job_key("a", **difference)
    assert second != first
    assert job_key("a", run_count=2) == first
    assert job_key("a", run_count=2, **difference) == second


def test_a_retry_keeps_its_finished_jobs_when_the_data_has_changed():
    keys = [job_key("a", finish=True, lr=lr, images=100) for lr in (1, 2)]
    assert job_key("a", run_count=2, lr=3, images=101) not in keys
    assert job_key("a", run_count=2, lr=2, images=101) == keys[1]
    assert job_key("a", run_count=2, lr=1, images=101) == keys[0]


def test_a_retry_does_not_resume_an_unfinished_job_on_changed_data():
    job_key("a", images=100, dataset_digest="0123")
    advice = "images was 100, is 101; the images or their labels have changed. Start a new run, "
    with pytest.raises(InputError, match=advice):
        job_key("a", run_count=2, images=101, dataset_digest="4567")


def test_a_retry_finds_the_finished_job_that_the_release_stored(home):
    first = job_key("a", job_id="old", finish=True, images=100)
    path = home / "jobs/old/record.json"
    record = json.loads(path.read_text())
    del record["claims"]
    path.write_text(json.dumps(record))
    assert job_key("a", run_count=2, images=101) == first
    assert job_key("a", run_count=2, lr=2) != first


def test_one_job_id_for_two_trainings_of_a_flow_run_is_refused():
    job_key("a", job_id="named", finish=True)
    with pytest.raises(InputError, match="lr was 1, is 2"):
        job_key("a", job_id="named", lr=2)


def test_fresh_starts_a_new_job_but_its_retry_does_not():
    first = job_key("a")
    fresh = job_key("b", fresh=True)
    assert fresh != first
    assert job_key("b", fresh=True) == fresh
    assert job_key("a") == first


def test_a_live_job_is_not_shared_and_a_run_that_names_it_waits():
    keys = []
    waiting_run = threading.Thread(target=lambda: keys.append(job_key("c", job_id="named")))
    with claim("a", "named") as job:
        assert job_key("b") != job.record.key
        waiting_run.start()
        waiting_run.join(1)
        assert not keys
    waiting_run.join()
    assert keys == [job.record.key]


def test_changed_settings_are_refused_by_name_unless_fresh():
    first = job_key("a", job_id="named")
    with pytest.raises(InputError, match="lr was 1, is 2"):
        job_key("b", job_id="named", lr=2)
    assert job_key("b", job_id="named", lr=2, fresh=True) != first


def test_a_setting_that_only_the_stored_job_has_is_named():
    job_key("a", job_id="named", dropped=None)
    with pytest.raises(InputError, match="settings: dropped was None, is unset"):
        job_key("b", job_id="named")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\0" * 9,
        b"[]",
        b"null",
        b"{}",
        b'{"format_version": 1, "settings": {}, "created": []}',
    ],
)
def test_a_damaged_record_harms_no_other_job(home, run_log, content):
    job_key("a", job_id="damaged")
    healthy = job_key("b", job_id="healthy")
    write(home, {"jobs/damaged/record.json": content, "jobs/healthy/job.json": content})

    assert job_key("c") == healthy
    assert housekeeping.prune(14) == 0
    assert [job.id for job in housekeeping.list_jobs()] == ["healthy"]
    assert sum("damaged/record.json is damaged" in line for line in run_log) == 1
    with pytest.raises(InputError, match=r"record.json is damaged.*fresh"):
        job_key("d", job_id="damaged")
    assert "record.json is damaged" in run_command("jobs", "describe", "damaged", status=2).stderr
    assert job_key("d", job_id="damaged", fresh=True) != healthy


def test_the_job_of_a_newer_release_harms_no_other_and_is_never_replaced(home):
    write(home, {"jobs/newer/record.json": b'{"format_version": 99}'})
    assert job_key("a")
    with pytest.raises(InputError, match="Upgrade pixkiln"):
        job_key("b", job_id="newer", fresh=True)


def test_pruning_keeps_all_that_is_needed(home):
    job_key("a", job_id="done", finish=True)
    job_key("b", job_id="paused")
    packs = {
        name: f"cache/pixels/16px-v1/{name}/pixels" for name in ("old", "paused", "in_use", "new")
    }
    checkpoints = {job: f"jobs/{job}/checkpoints/step-000000007.pt" for job in ("done", "paused")}
    models = ["mlflow/artifacts/weights.pt", "jobs/done/model/weights.pt"]
    files = [*packs.values(), *checkpoints.values(), *models]
    write(home, dict.fromkeys(files, b"12345"))
    paused_spec = {"packs": [str(home / packs["paused"])]}
    (home / "jobs/paused/job.json").write_text(json.dumps(paused_spec))
    protect_from_pruning((home / packs["in_use"]).parent)
    fifteen_days_ago = time.time() - 15 * 86400
    for name in ("old", "paused", "in_use"):
        os.utime((home / packs[name]).parent, (0, fifteen_days_ago))

    write(home, {"cache/features/.old.partial/x": b"123", "cache/.new.partial/x": b"1"})
    for path in ("cache/features/.old.partial/x", "cache/features/.old.partial"):
        os.utime(home / path, (0, fifteen_days_ago))
    assert housekeeping.prunable_bytes(14) == {"jobs": 5, "pixels": 5, "drafts": 3}
    assert "--prune would free 13 bytes: 5 bytes of jobs" in run_command("jobs").stdout

    # In another process, as `pixkiln jobs --prune` would be.
    code = f"from {housekeeping.__name__} import prune; print(prune(14))"
    freed_bytes = int(subprocess.check_output([sys.executable, "-c", code]))
    assert freed_bytes == 13
    assert [path.name for path in home.rglob("*.partial")] == [".new.partial"]
    removed = [name for name in files if not (home / name).exists()]
    assert removed == [packs["old"], checkpoints["done"]]
    listed = {job.id: (job.state, job.checkpoint_step) for job in housekeeping.list_jobs()}
    assert listed == {"done": ("done", None), "paused": ("interrupted", 7)}


def test_a_containers_quota_limits_the_cores(tmp_path):
    write(tmp_path, {"half": b"50000 100000\n", "unlimited": b"max 100000\n"})
    visible_cores = len(os.sched_getaffinity(0))
    assert cores(tmp_path / "half") == 1
    assert cores(tmp_path / "unlimited") == visible_cores
    assert cores(tmp_path / "absent") == visible_cores
