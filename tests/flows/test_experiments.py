"""Trying an idea without touching the live model, and then promoting it from Prefect."""

import shlex

import httpx
import pytest

from pixkiln import flows
from tests.support.commands import command_json, run_command
from tests.support.images import colours, write
from tests.support.site import wait_for

QUICK = {"epochs": 3, "batch_size": 16}


def aliases(name):
    return {row["version"]: row["aliases"] for row in command_json("models", name)["versions"]}


def test_an_experiment_moves_no_alias_until_it_is_promoted_by_hand(site, tmp_path):
    data = str(write(tmp_path / "ideas", colours()))
    flows.train(data, **QUICK)
    write(tmp_path / "more", colours(["red", "blue", "green"]))
    more = {"dataset": str(tmp_path / "more"), "name": "ideas", **QUICK}

    # Its form does not show batch_size, but the deployment takes it.
    run = site.submit("train/custom", no_promote=True, **more)
    state = site.finish(run)
    assert "It would have been promoted. Better than the champion" in state["message"]
    assert "not promoted" in site.run(run)["tags"]
    assert aliases("ideas") == {2: [], 1: ["champion"]}
    command = command_json("models", "ideas")["versions"][0]["command"]
    assert {"--no-promote", more["dataset"], "--batch-size"} < set(shlex.split(command))

    # For a scheduled run, it is as if the experiment had not happened.
    scheduled = {"skip_unchanged": True, "dry_run": True}
    assert "unchanged since version 1" in flows.train(data, **QUICK, **scheduled).reason
    assert flows.train(**more, **scheduled).reason == "A dry run."
    assert "since version 2" in flows.train(**more, **scheduled, no_promote=True).reason

    for version, expected in ((2, "champion"), ("previous", "previous")):
        promotion = site.submit("promote/version", name="ideas", version=version)
        assert site.finish(promotion)["type"] == "COMPLETED"
        assert aliases("ideas")[2] == [expected]
    (page,) = site.of_run("artifacts", promotion)
    assert page["data"] == "Version 1 is the champion of ideas, in place of version 2."
    promotions = [("promoted", "1"), ("promoted", "2"), ("promoted", "1")]
    wait_for(lambda: site.announced("ideas") == promotions, 30)
    assert "ideas" in run_command("models").stdout


@pytest.mark.parametrize(
    ("deployment", "parameters", "culprit"),
    [
        ("train/custom", {}, "dataset"),
        ("train/custom", {"dataset": "photos/cats"}, "dataset"),
        ("train/custom", {"dataset": "/photos", "epoch": 3}, "epoch"),
        ("train/custom", {"dataset": "/photos", "lr": -1}, "lr"),
        ("promote/version", {"name": "tiles"}, "version"),
        ("promote/version", {"name": "tiles", "version": "newest"}, "version"),
    ],
)
def test_the_short_forms_refuse_a_mistake_before_a_run_exists(
    site, deployment, parameters, culprit
):
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        site.submit(deployment, **parameters)
    assert refusal.value.response.status_code in (409, 422)
    assert culprit in refusal.value.response.text
