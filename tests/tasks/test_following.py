"""A served model follows the registry, and keeps its version when that goes wrong."""

import os
import threading
import weakref

import psutil
import pytest

from pixkiln.model_zoo.card import WEIGHTS_FILE
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.orchestration.servers.temporary import is_healthy
from pixkiln.tasks.registry import connection
from pixkiln.tasks.serving import following
from pixkiln.tasks.serving.following import served_models
from tests.support.serving import add_version
from tests.support.site import SCRIPTS, free_port, suspended, wait_for
from tests.support.team import kill_with_children

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def impatient(home, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.1)


def state(model):
    return model.current and model.current.version, model.problem


def test_from_no_champion_through_a_damaged_version_to_many_promotions(home):
    add_version("tiles")
    for reference, problem in [("tile", 'Did you mean "tiles"'), ("tiles/2", "no version 2")]:
        with pytest.raises(InputError, match=problem), served_models([reference]):
            pass

    with served_models(["tiles", "tiles/1"]) as models:
        champion, pinned = models["tiles"], models["tiles/1"]
        assert champion.current is None and 'no alias "champion"' in champion.problem
        add_version("tiles", champion=True)
        wait_for(lambda: state(champion) == ("2", None))
        replaced = weakref.ref(champion.current)

        weights = add_version("tiles") / WEIGHTS_FILE
        intact = weights.read_bytes()
        weights.write_bytes(intact[:100])
        connection.client().set_registered_model_alias("tiles", "champion", "3")
        wait_for(lambda: "Version 3 cannot be loaded" in (champion.problem or ""))
        assert champion.current.version == "2"
        with served_models(["tiles"]) as restarted:
            assert restarted["tiles"].current.version == "2" and restarted["tiles"].problem
        weights.write_bytes(intact)
        wait_for(lambda: state(champion) == ("3", None))

        for number in ("4", "5"):
            add_version("tiles", champion=True)
            wait_for(lambda: state(champion) == (number, None))  # noqa: B023
        assert state(pinned) == ("1", None) and replaced() is None
        assert len(list(home.glob("cache/models/[!.]*"))) == 3  # Versions 1, 4 and 5.


def test_a_version_that_is_slow_to_load_is_a_problem_meanwhile(home, monkeypatch):
    add_version("tiles", champion=True)
    has_arrived = threading.Event()
    load = following.LoadedVersion
    with served_models(["tiles"]) as models:
        monkeypatch.setattr(following, "SWITCH_SECONDS", 0)
        monkeypatch.setattr(following, "LoadedVersion", lambda *a: has_arrived.wait() and load(*a))
        add_version("tiles", champion=True)
        wait_for(lambda: state(models["tiles"]) == ("1", "Version 2 is still loading."))
        has_arrived.set()
        wait_for(lambda: state(models["tiles"]) == ("2", None))


def test_a_registry_that_hangs_or_is_down_leaves_the_last_version_in_use(home, monkeypatch):
    add_version("tiles", champion=True)
    add_version("tiles")
    monkeypatch.setattr(following, "SILENCE_SECONDS", 1)
    port = free_port()
    command = [SCRIPTS / "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", connection.local_uri(), "--no-serve-artifacts"]
    server = psutil.Popen(command, env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
    try:
        wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}/health"), what="MLflow")
        local_mlflow = connection.client()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        with served_models(["tiles"]) as models:
            model = models["tiles"]
            with suspended(server.children(recursive=True)):
                wait_for(lambda: state(model) == ("1", "The registry does not answer."))
                local_mlflow.set_registered_model_alias("tiles", "champion", "2")
            wait_for(lambda: state(model) == ("2", None))
            kill_with_children(server)
            wait_for(lambda: "cannot be reached" in (model.problem or ""))
            assert model.current.version == "2"
    finally:
        kill_with_children(server)

    with served_models(["tiles", "leaves"]) as models:
        assert [model.current and model.current.version for model in models.values()] == ["2", None]
        assert all(model.problem for model in models.values())
        monkeypatch.delenv("MLFLOW_TRACKING_URI")
        wait_for(lambda: state(models["tiles"]) == ("2", None))
