"""Backing up a home, and restoring it."""

import json
import os
import random
import shutil
import sqlite3
import stat
import tarfile
import threading
from contextlib import closing

import pytest

from pixkiln import tasks
from pixkiln.deployments.backup import archive
from pixkiln.tasks.orchestration.servers.temporary import temporary_server
from pixkiln.tasks.registry.registry import Registry
from tests.support.commands import command_json, run_command
from tests.support.images import write
from tests.support.models import make_model
from tests.support.site import Site, wait_for

FILES = {
    "pixkiln.toml": b"format_version = 1\n",
    "roboflow-splits-v1": b"x" * 24,
    "mlflow/artifacts/1/run/weights.pt": bytes(range(256)) * 40,
    "jobs/a/checkpoints/step-1.pt": b"1",
    "jobs/a/cache/kept": b"",
    "rentals/a/key": b"secret",
    os.fsdecode(b"mine/caf\xe9 " + b"x" * 120): b"?",
}
REBUILT = {"cache/models/a": b"1", "logs/a.log": b"1", "jobs/a/.1234.partial": b"1"}


def files_in(home):
    found = {str(path.relative_to(home)): path for path in home.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not name.startswith("locks")}


@pytest.fixture
def saved(home, tmp_path):
    write(home, FILES | REBUILT)
    (home / "rentals/a/key").chmod(0o600)
    (home / "inbox").mkdir()
    run_command("backup", tmp_path / "backups/home.tar")
    return tmp_path / "backups/home.tar"


def restore(file, home, status=0):
    return run_command("restore", file, status=status, PIXKILN_HOME=str(home))


def test_all_but_the_caches_comes_back_and_the_file_is_private(saved, tmp_path):
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    new = tmp_path / "new/é 100%"
    result = command_json("restore", saved, PIXKILN_HOME=str(new))
    assert (result["files"], result["not_held"], result["home"]) == (len(FILES), [], str(new))
    assert files_in(new) == FILES and (new / "inbox").is_dir()
    assert stat.S_IMODE((new / "rentals/a/key").stat().st_mode) == 0o600
    assert list(new.parent.iterdir()) == [new] and list(saved.parent.iterdir()) == [saved]
    with tarfile.open(saved) as plain:
        assert "home/roboflow-splits-v1" in plain.getnames()


def test_a_linked_folder_and_outside_settings_are_held(saved, home, tmp_path):
    (home / "mlflow").rename(tmp_path / "disk")
    (home / "mlflow").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/loop").symlink_to(home)
    settings = write(tmp_path, {"site.toml": b"# Ours"}) / "site.toml"
    run_command("backup", saved, PIXKILN_CONFIG=str(settings))
    restore(saved, tmp_path / "new")
    assert files_in(tmp_path / "new") == FILES | {"pixkiln.saved.toml": b"# Ours"}

    shutil.rmtree(tmp_path / "disk")
    assert "Is its disk mounted?" in run_command("backup", saved, status=1).stderr


def test_any_damage_is_refused_before_anything_is_written(saved, tmp_path):
    content = saved.read_bytes()
    chance = random.Random(0)
    places = [0, 520, 600, len(content) - 1, *(chance.randrange(len(content)) for _ in range(8))]
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
    for damaged in [*flipped, *(content[:at] for at in places), content + b"\n"]:
        saved.write_bytes(damaged)
        assert "damaged" in restore(saved, tmp_path / "new/home", status=2).stderr
        assert not (tmp_path / "new").exists()
    assert "No such file" in restore(tmp_path / "none", tmp_path / "new", status=2).stderr


def test_a_newer_format_is_refused(saved, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 2)
        run_command("backup", saved)
    assert "Upgrade pixkiln" in restore(saved, tmp_path / "new", status=2).stderr


@pytest.mark.parametrize("name", ["home/../escaped", "/escaped"])
def test_no_file_is_restored_outside_the_home(tmp_path, name):
    header = archive.Header(home="/a", time="", pixkiln_version="", not_held=[])
    with archive.writing_archive(tmp_path / "made", header) as made:
        made.addfile(tarfile.TarInfo(name.replace("/escaped", f"{tmp_path}/escaped")))
    assert "damaged" in restore(tmp_path / "made", tmp_path / "new", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["made"]


def test_a_home_with_data_is_never_overwritten_and_its_settings_are_kept(saved, home, tmp_path):
    before = files_in(home)
    assert "is in use" in restore(saved, home, status=2).stderr
    assert files_in(home) == before

    new = write(tmp_path / "new", {"pixkiln.toml": b"# This machine's", "cache/a": b"1"})
    restore(saved, new)
    own = {"pixkiln.toml": b"# This machine's", "cache/a": b"1"}
    assert files_in(new) == FILES | own | {"pixkiln.saved.toml": FILES["pixkiln.toml"]}


def test_a_backup_replaces_only_a_backup_of_the_same_home(saved, home, tmp_path):
    content = saved.read_bytes()
    other = write(tmp_path / "other", {"pixkiln.toml": b""})
    for path, its_home, reason in [
        (saved, other, "another home"),
        (saved, tmp_path / "empty", "another home"),
        (tmp_path / "new.tar", tmp_path / "empty", "nothing to back up"),
        (write(tmp_path, {"notes": b"Mine"}) / "notes", home, "not a backup"),
        (tmp_path, home, "not a file"),
        (home / "inner.tar", home, "inside the home"),
    ]:
        assert reason in run_command("backup", path, status=2, PIXKILN_HOME=str(its_home)).stderr
    assert saved.read_bytes() == content


def killed_at(call, monkeypatch, command):
    """Run the command in a child, which dies without cleaning up at its nth flush or rename."""
    child = os.fork()
    if not child:
        calls = iter(range(call))

        def dying(original):
            return lambda *given: os._exit(9) if next(calls, None) is None else original(*given)

        try:
            for name in ("fsync", "rename", "replace"):
                monkeypatch.setattr(os, name, dying(getattr(os, name)))
            command()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_backup_or_restore_leaves_nothing_half_done(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    content = saved.read_bytes()
    for call in (0, 1):
        assert killed_at(call, monkeypatch, lambda: run_command("backup", saved))
        assert saved.read_bytes() == content
    run_command("backup", saved)
    assert list(saved.parent.iterdir()) == [saved]

    new = tmp_path / "new/home"
    for call in (0, 9, 17):
        assert killed_at(call, monkeypatch, lambda: restore(saved, new))
        assert not new.exists()
    restore(saved, new)
    assert files_in(new) == FILES and list(new.parent.iterdir()) == [new]

    for call in (9, 23):  # Beside a settings file, the second kill is between two renames.
        new = write(tmp_path / str(call), {"pixkiln.toml": b""})
        assert killed_at(call, monkeypatch, lambda new=new: restore(saved, new))
        assert (new / "jobs").exists() == (call == 23) and not (new / "rentals").exists()
        restore(saved, new)
        assert files_in(new) == FILES


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_each_version_in_a_backup_of_a_busy_registry_has_its_files(home, tmp_path, journal):
    (home / "mlflow/artifacts").mkdir(parents=True)
    has_begun, is_done = threading.Event(), threading.Event()

    def register():
        with closing(sqlite3.connect(home / "mlflow/mlflow.db", 60, isolation_level=None)) as store:
            store.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE versions (name)")
            while not is_done.wait(0.002):
                name = os.urandom(4).hex()
                write(home, {f"mlflow/artifacts/{name}/weights": b"1", f"jobs/a/{name}": b""})
                store.execute("INSERT INTO versions VALUES (?)", (name,))
                (home / "jobs/a" / name).unlink()
                has_begun.set()

    writer = threading.Thread(target=register)
    writer.start()
    try:
        has_begun.wait(60)
        run_command("backup", tmp_path / "home.tar")
    finally:
        is_done.set()
        writer.join()
    restore(tmp_path / "home.tar", tmp_path / "new")
    with closing(sqlite3.connect(tmp_path / "new/mlflow/mlflow.db")) as store:
        names = [name for (name,) in store.execute("SELECT name FROM versions")]
    weights = {(tmp_path / f"new/mlflow/artifacts/{name}/weights").read_bytes() for name in names}
    assert weights == {b"1"}


def test_files_that_change_while_they_are_read_are_saved_as_they_are_then(
    saved, home, tmp_path, monkeypatch
):
    add_file = tarfile.TarFile.addfile
    weights, checkpoint = "mlflow/artifacts/1/run/weights.pt", "jobs/a/checkpoints/step-1.pt"
    newer = {weights: b"shorter", "jobs/a/checkpoints/step-2.pt": b"2"}
    write(home, {"jobs/a/checkpoints/step-0.pt": b"0"})

    def after_a_change(tar, member, *file):
        if member.name.endswith("step-0.pt"):
            (home / checkpoint).unlink()
            write(home, {"jobs/a/checkpoints/step-2.pt": b"2"})
        if member.name.endswith(weights) and member.size > 100:
            write(home, {weights: b"shorter"})
        add_file(tar, member, *file)

    monkeypatch.setattr(tarfile.TarFile, "addfile", after_a_change)
    run_command("backup", saved)
    restore(saved, tmp_path / "new")
    restored = files_in(tmp_path / "new")
    assert restored.items() >= newer.items() and checkpoint not in restored


def test_a_damaged_database_does_not_replace_a_good_backup(saved, home):
    content = saved.read_bytes()
    write(home, {"searches/a/study.db": b"SQLite format 3\0" + b"\xff" * 5000})
    assert "study.db is damaged" in run_command("backup", saved, status=1).stderr
    assert saved.read_bytes() == content


def test_both_commands_say_what_is_stored_elsewhere(saved, home, tmp_path):
    addresses = {"PREFECT_API_URL": "http://127.0.0.1:1/api"}
    (home / "stack.json").write_text(
        json.dumps({"ports": {}, "addresses": addresses, "processes": {}})
    )
    database = "postgresql://me:secret@127.0.0.1:1/mlflow"
    prefect, mlflow = command_json("backup", saved, MLFLOW_TRACKING_URI=database)["not_held"]
    assert "schedules" in prefect and "127.0.0.1:1/api" in prefect
    assert "models" in mlflow and b"secret@" not in saved.read_bytes()
    restored = command_json("restore", saved, PIXKILN_HOME=str(tmp_path / "new"))
    assert restored["not_held"] == [prefect, mlflow]


def test_a_running_stack_is_restored_with_its_models_and_without_stale_runs(
    site, tmp_path, monkeypatch
):
    run = site.mlflow().create_run(site.mlflow().create_experiment("saved")).info.run_id
    Registry().register("saved", run, model=make_model(tmp_path / "model"), files=[], tags={})
    (site.home / "saved-labels").mkdir()
    flow = {"flow_id": site.deployment("predict/folder")["flow_id"]}
    nightly = flow | {"name": "saved", "parameters": {"output": f"{site.home}/saved-labels/"}}
    nightly["schedules"] = [{"schedule": {"cron": "0 1 * * *"}}]
    deployment = site.api("POST", "/deployments/", nightly)["id"]
    its_runs = {"deployments": {"id": {"any_": [deployment]}}}
    wait_for(lambda: site.api("POST", "/flow_runs/count", its_runs))

    def due(year):
        return {"type": "SCHEDULED", "state_details": {"scheduled_time": f"{year}-01-01T00:00:00Z"}}

    states = {"CRASHED": {"type": "RUNNING"}, "CANCELLED": due(2020), "SCHEDULED": due(2999)}
    runs = {
        expected: site.api("POST", "/flow_runs/", flow | {"state": state})["id"]
        for expected, state in states.items()
    }
    run_command("backup", tmp_path / "home.tar")
    assert "is up" in restore(tmp_path / "home.tar", site.home, status=2).stderr
    site.api("DELETE", f"/deployments/{deployment}")
    for run in runs.values():
        site.api("DELETE", f"/flow_runs/{run}")

    restored = Site(tmp_path / "restored")
    restore(tmp_path / "home.tar", restored.home)
    monkeypatch.setenv("PIXKILN_HOME", str(restored.home))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with temporary_server() as address:
        restored.addresses = {"PREFECT_API_URL": address}
        assert [restored.state(run)["type"] for run in runs.values()] == list(runs)
        assert not restored.api("POST", "/flow_runs/count", its_runs)
        nightly = restored.deployment("predict/saved")
        assert nightly["parameters"] == {"output": f"{restored.home}/saved-labels/"}
        restored.api("POST", f"/deployments/{deployment}/schedule", {})
        assert restored.api("POST", "/flow_runs/count", its_runs)
    shutil.rmtree(site.mlflow().get_experiment_by_name("saved").artifact_location[len("file://") :])
    assert tasks.load_model("saved/1").classes == ["a", "b", "c"]
    site.mlflow().delete_registered_model("saved")
