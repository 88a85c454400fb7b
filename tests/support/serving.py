"""Models whose answers are known, and a `pixkiln serve` to ask."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import torch

from pixkiln.model_zoo.card import ModelCard, Preprocessing, pack_seen, read_card
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.custom import code_digest, trust
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.version import WEIGHTS_TAG
from pixkiln.tasks.runtime.home import home
from tests.support.calibrated import NETWORK

COLOURS = ("red", "green", "blue")


def colour_model(folder, classes=COLOURS, code=NETWORK, **fields):
    """It gives the first class to a red image, the second to a green one, and so on."""
    trust([code_digest(code)])
    preprocessing = Preprocessing(size=16)
    card = ModelCard(
        network="colours", code=code, classes=classes, preprocessing=preprocessing, **fields
    )
    weights = {"2.weight": torch.eye(3).repeat_interleave(4, 1), "2.bias": torch.zeros(3)}
    write_model(folder, card, weights, pack_seen([]))
    return folder


def add_version(name, *, champion=False):
    """Register a colour model, without the MLflow wrapping that takes seconds to make.

    Version 2 calls a red image "red 2". Returns the model folder in the registry's artifacts.
    """
    mlflow = connection.client()
    connection.create_if_missing(lambda: mlflow.create_registered_model(name))
    number = len(mlflow.search_model_versions(f"name = '{name}'")) + 1
    experiment = mlflow.get_experiment_by_name("served")
    experiment_id = (
        experiment.experiment_id
        if experiment
        else mlflow.create_experiment("served", tempfile.mkdtemp(dir=home()))
    )
    run = mlflow.create_run(experiment_id).info
    folder = Path(run.artifact_uri.removeprefix("file://"), "model/artifacts/model")
    colour_model(folder, tuple(f"{colour} {number}" for colour in COLOURS))
    tags = {WEIGHTS_TAG: read_card(folder).weights_sha256}
    mlflow.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, tags)
    if champion:
        mlflow.set_registered_model_alias(name, "champion", str(number))
    return folder


@contextmanager
def serving(site, *arguments, **environment):
    """Yields the process and the URL."""
    process = site.spawn("pixkiln", "serve", *arguments, "--port", 0, "--json", **environment)
    try:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield process, json.loads(line)["url"]
    finally:
        process.kill()
        process.wait()


def served_predictions(site, model, images):
    """What a new `pixkiln serve` answers for these files' contents."""
    with serving(site, model) as (_, url):
        files = [("image", image) for image in images]
        reply = httpx.post(
            f"{url}/models/{model}/predict", files=files, timeout=120, trust_env=False
        )
    return reply.raise_for_status().json()["predictions"]
