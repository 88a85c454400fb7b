"""A fault at each step of a rental. The `market` fixture checks that none is ever doubled."""

import json
import subprocess
import sys
import time

import pytest

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.backends.clore import api
from pixkiln.tasks._launch.backends.clore.ledger import rentals
from pixkiln.tasks._launch.results import newest_checkpoint
from pixkiln.tasks._launch.usage import job_usage
from tests.support.clore import server
from tests.support.jobs import result
from tests.support.launching import see_through, staged
from tests.support.site import wait_for

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
IMAGE = "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-devel"
NO_TRAINING = {"setup": ["false"], "order_seconds": 3}


@pytest.mark.parametrize(
    ("faults", "servers", "creates"),
    [
        ({"marketplace": ["429", "502"], "my_orders": ["busy", "lost"]}, [2], 1),
        ({"create_order": ["taken"]}, [1], 2),
        ({"create_order": ["429", "busy"]}, [2], 3),
        ({"create_order": [lambda: time.sleep(3)]}, [2], 1),  # It times out, but succeeds.
        ({"create_order": ["late"]}, [2], 1),
        ({"create_order": ["lost"]}, [1], 2),
        ({"cancel_order": ["ignored", "502", "429"]}, [2], 1),
    ],
    ids=["listing", "taken", "rate", "time-out", "late", "lost", "cancel"],
)
def test_one_order_is_made_and_ended_and_no_other_is_touched(
    quick_market, tmp_path, monkeypatch, faults, servers, creates
):
    monkeypatch.setattr(api, "_ANSWER_SECONDS", 2)
    market, quick_market.faults = quick_market, faults
    market.add_order(2, IMAGE, expired=True)
    theirs = market.add_order(7, IMAGE)
    with pytest.raises(PixkilnError, match="This setup line failed"):
        see_through(staged(tmp_path / "job"), market.target | NO_TRAINING)
    assert [order["si"] for order in market.ours()] == servers and not market.open()
    assert len(market.sent("create_order")) == creates and not theirs["expired"]
    assert all(rental.ended for rental in rentals())


@pytest.mark.parametrize("image", ["theirs", IMAGE])
def test_an_order_that_somebody_else_makes_in_the_same_moment_is_left(
    quick_market, tmp_path, image
):
    """With our own image, only the refusal tells it from ours."""
    market, made = quick_market, []
    market.faults = {
        "my_orders": [lambda: made.append(market.add_order(2, image))],
        "create_order": ["lost"] * (image == "theirs"),
    }
    with pytest.raises(PixkilnError, match="This setup line failed"):
        see_through(staged(tmp_path / "job"), market.target | NO_TRAINING)
    assert [order["si"] for order in market.ours()] == [1] and not made[0]["expired"]


def test_a_wrong_key_and_servers_that_never_answer(quick_market, tmp_path, monkeypatch):
    market, job = quick_market, staged(tmp_path / "job")
    market.unbootable = {1, 2, 3}
    with pytest.raises(PixkilnError, match="3 servers in a row did not start"):
        see_through(job, market.target | {"start_seconds": 1})
    assert [order["si"] for order in market.ours()] == [2, 1, 3] and not market.open()
    monkeypatch.setenv("CLORE_API_KEY", "wrong-key")
    with pytest.raises(PixkilnError, match=r"^Clore does not accept the key in CLORE_API_KEY\.$"):
        see_through(staged(tmp_path / "other"), market.target)


def test_an_outbid_job_resumes_on_the_next_offer(quick_market, tmp_path, run_log):
    market, job = quick_market, staged(tmp_path / "job", epochs=80, job={"checkpoint_seconds": 1})

    def outbid(_):
        if newest_checkpoint(job.folder) and len(market.ours()) == 1:
            market.end(market.ours()[0])

    see_through(job, market.target | {"spot": True}, outbid)
    asked = [(o["si"], o["asked"]["type"], o["asked"]["spotprice"]) for o in market.ours()]
    assert asked == [(2, "spot", 4.5), (1, "spot", 6)] and not market.open()
    assert result(job.folder)["resumed_from_step"] > 0
    assert any("Server 2 was outbid" in line for line in run_log)


def test_the_budget_stops_the_job_with_a_checkpoint_and_holds_over_a_retry(quick_market, tmp_path):
    market, job = quick_market, staged(tmp_path / "job", epochs=10_000)
    market.servers = [server(1, 24 * 3600 / 1.05)]  # A dollar a second.
    target = market.target | {"budget": 70, "reserve_seconds": 30}
    for _ in range(2):
        with pytest.raises(PixkilnError, match=r"budget of \$70 buys no more"):
            see_through(job, target)
    (order,) = market.ours()
    assert 39 < order["ended"] - order["ct"] <= job_usage(job).cost_usd < 70
    assert newest_checkpoint(job.folder)


@pytest.mark.parametrize("moment", ["create_order", "cancel_order"])
def test_after_a_sigkill_the_guard_ends_the_rental(quick_market, tmp_path, moment):
    market, target = quick_market, quick_market.target | NO_TRAINING | {"reattach_seconds": 5}
    script = (
        "import json, pathlib, sys; from tests.support.launching import see_through, staged; "
        "see_through(staged(pathlib.Path(sys.argv[1])), json.loads(sys.argv[2]))"
    )
    flow = subprocess.Popen([sys.executable, "-c", script, tmp_path / "job", json.dumps(target)])
    market.faults = {moment: [flow.kill if moment == "create_order" else "ignored"]}
    wait_for(lambda: market.sent(moment) and market.open())
    flow.kill()
    assert flow.wait() == -9
    wait_for(lambda: all(rental.ended for rental in rentals()), 120)
    assert len(market.ours()) == 1 and not market.open()
