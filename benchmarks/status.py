"""The time of `pixkiln status` for 50 models with weeks of history, beside that for none."""

import statistics
import time

from benchmarks.rig import check_targets, scratch_site
from pixkiln.tasks.registry.version import WEIGHTS_TAG

MODELS = 50
VERSIONS = 4
RUNS = 5
TABLE = """
[models.{0}]
dataset = "digits"
schedule = "0 3 29 2 *"
[models.{0}.predict]
images = "s3://photos/{0}"
output = "{0}.csv"
schedule = "0 1 29 2 *"
"""


def seconds(site, models):
    times = []
    for _ in range(3):
        start = time.monotonic()
        assert len(site.json("status")["models"]) == models
        times.append(time.monotonic() - start)
    return statistics.median(times)


def add_models(site):
    names = [f"model-{number}" for number in range(MODELS)]
    (site.folder / "models.toml").write_text("".join(map(TABLE.format, names)))
    site.pixkiln("deploy", "--models", "models.toml")
    mlflow = site.mlflow()
    for name in names:
        mlflow.create_registered_model(name)
        for _ in range(VERSIONS):
            mlflow.create_model_version(name, "s3://models/a", tags={WEIGHTS_TAG: "a"})
        mlflow.set_registered_model_alias(name, "champion", "1")
        for flow, runs in (("train", 1), ("predict", RUNS)):
            path = f"/deployments/{site.deployment(f'{flow}/{name}')['id']}/create_flow_run"
            for _ in range(runs):
                site.api("POST", path, {"state": {"type": "COMPLETED"}})


def main():
    with scratch_site() as site:
        site.up()
        empty = seconds(site, 0)
        add_models(site)
        full = seconds(site, MODELS)
    text = f"status takes {full:.1f} s for {MODELS} models, and {empty:.1f} s for none"
    check_targets((f"{text}: {full / empty:.2f} times as long", full < 2 * empty))


if __name__ == "__main__":
    main()
