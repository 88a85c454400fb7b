"""Prediction on a real Ray cluster of two nodes, each in its own network namespace."""

import json

import pytest

from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.storage import store
from tests.support.gated_model import GatedModel, numbered_images
from tests.support.hosts import ADDRESSES
from tests.support.images import picture, write
from tests.support.predictions import counts, predict, rows_in
from tests.support.ray_cluster import RayCluster
from tests.support.site import SCRIPTS, wait_for

pytestmark = pytest.mark.full

IMAGES = 700


@pytest.fixture
def cluster(hosts, tmp_path):
    """Only the head has started."""
    found = RayCluster(tmp_path, hosts[0])
    found.start(0)
    return found


def check_killed_node_loses_and_doubles_no_row(cluster, model, images, tmp_path):
    ant, bee = cluster.hosts
    output = ant.disk / "rows.csv"
    flags = "--model", "/mnt/model", "--output", "/mnt/rows.csv", "--target", "ray", "--json"
    command = cluster.spawn(SCRIPTS / "pixkiln", "predict", images, *flags)

    def are_both_nodes_held_up():
        assert command.poll() is None, command.communicate()
        return {ant.name, bee.name} <= model.waiting_hosts()

    wait_for(are_both_nodes_held_up)
    wait_for(lambda: store.names_in(Output(str(output)).parts))
    cluster.kill(1)
    model.release("green")
    out, err = command.communicate()
    assert command.returncode == 0, err
    assert "2 actor(s) of 1 core(s)" in err and "Traceback" not in err
    assert counts(json.loads(out)) == (IMAGES, 0, 1, 1)

    predict(resolve_model(str(model.folder)), images, tmp_path / "local.csv")
    for row, local in zip(rows_in(output), rows_in(tmp_path / "local.csv"), strict=True):
        for column in ("path", "label", "model_version", "status", "error", "sha256"):
            assert row[column] == local[column]
        assert float(row["confidence"] or 0) == pytest.approx(float(local["confidence"] or 0), 1e-4)


def test_a_cluster_whose_second_node_is_blind_then_dies_and_returns_without_pixkiln(
    cluster, node_python, home, tmp_path
):
    """It is one test, because a cluster takes so long to start."""
    ant, _ = cluster.hosts
    model = GatedModel(tmp_path / "gated")
    model.folder = model.folder.rename(ant.disk / "model")  # The second node cannot see it.
    (home / "pixkiln.toml").write_text(model.settings)
    files = numbered_images(IMAGES, dict.fromkeys(range(IMAGES // 3, IMAGES, 10), "green"))
    images = write(tmp_path, files | {"in/bad.png": b"<html>", "in/notes.txt": b"x"}) / "in"

    # A run takes the GPUs if there are any. So this one, which exists only in name, gets all work.
    cluster.start(1, "--num-gpus=1")
    cluster.configure(model.settings)
    write(ant.disk / "private", {"a.png": picture(0)})
    failure = cluster.predict("/mnt/model", "/mnt/rows.csv", "/mnt/private")
    assert f"Ray node {ADDRESSES[1]} cannot read /mnt/private/a.png" in failure["error"]

    cluster.configure(model.settings, gpus=0)
    check_killed_node_loses_and_doubles_no_row(cluster, model, images, tmp_path)

    cluster.start(1, "--num-gpus=1", python=node_python)
    cluster.configure(model.settings)
    advice = "No module named 'pixkiln'. Install the worker's pixkiln[ray]"
    assert advice in cluster.predict("/mnt/model", "/mnt/other.csv", "/mnt/private")["error"]
    doctor = cluster.spawn(SCRIPTS / "pixkiln", "doctor", "--target", "ray", "--json")
    checks = json.loads(doctor.communicate()[0])["checks"]
    (failed,) = (check for check in checks if not check["ok"])
    assert ADDRESSES[1] in failed["name"] and doctor.returncode == 1
    assert advice in failed["detail"]
    assert any(ADDRESSES[0] in check["name"] for check in checks)
    assert cluster.attempts_to_leave() == 0
