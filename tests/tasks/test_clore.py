"""A fault at each step of a rental.

After each test, the `market` fixture checks that two orders were never open at once.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time

import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.jobs.backends.clore import reaper
from pixkiln.tasks.jobs.backends.clore.ledger import read_rental, rentals
from pixkiln.tasks.jobs.results import newest_checkpoint
from pixkiln.tasks.jobs.usage import job_usage
from tests.support.clore import rent, server
from tests.support.constants import set_constants
from tests.support.jobs import result
from tests.support.launching import run_job, staged_job
from tests.support.site import wait_for

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
DEFAULT_IMAGE = "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-devel"
NO_TRAINING = {"setup": ["false"], "order_seconds": 1}
"""The job fails as soon as it is on its server, so a test pays only for the rental."""
FLOW_SCRIPT = """
import json, pathlib, sys
from tests.support.launching import run_job, staged_job

run_job(staged_job(pathlib.Path(sys.argv[1])), json.loads(sys.argv[2]))
"""


def rent_without_training(market, folder, **settings):
    with pytest.raises(PixkilnError, match="This setup line failed"):
        run_job(staged_job(folder / "job"), market.target | NO_TRAINING | settings)


def rented_servers(market):
    return [order["si"] for order in market.ours()]


@pytest.mark.parametrize(
    ("faults", "expected_server", "expected_requests"),
    [
        pytest.param(
            {"marketplace": ["429", "502"], "my_orders": ["busy", "lost"]}, 2, 1, id="listing-fails"
        ),
        pytest.param({"my_orders": [None, "taken"]}, 2, 1, id="listing-is-refused-after-the-order"),
        pytest.param({"create_order": ["taken"]}, 1, 2, id="server-is-taken"),
        pytest.param({"create_order": ["429", "busy"]}, 2, 3, id="rate-limit"),
        pytest.param({"create_order": [lambda: time.sleep(3)]}, 2, 1, id="reply-times-out"),
        pytest.param({"create_order": ["late"]}, 2, 1, id="order-appears-late"),
        pytest.param({"create_order": ["lost"]}, 1, 2, id="request-is-lost"),
        pytest.param({"cancel_order": ["ignored", "502", "429"]}, 2, 1, id="cancel-fails"),
    ],
)
def test_one_order_is_made_and_ended_and_no_other_is_touched(
    quick_market, tmp_path, monkeypatch, faults, expected_server, expected_requests
):
    set_constants(monkeypatch, clore_timeout_seconds=2)
    market = quick_market
    market.faults = faults
    market.add_order(2, DEFAULT_IMAGE, expired=True)
    their_order = market.add_order(7, DEFAULT_IMAGE)

    is_late = faults.get("create_order") == ["late"]
    rent_without_training(market, tmp_path, order_seconds=30 if is_late else 1)

    assert rented_servers(market) == [expected_server]
    assert market.count_requests("create_order") == expected_requests
    assert not market.open()
    assert not their_order["expired"]
    assert rentals()
    assert all(rental.ended for rental in rentals())


@pytest.mark.parametrize(
    ("image", "create_faults"),
    [
        pytest.param("theirs", ["lost"], id="the-image-differs"),
        pytest.param(DEFAULT_IMAGE, [], id="our-request-is-refused"),
    ],
)
def test_an_order_that_somebody_else_makes_at_the_same_moment_is_left_open(
    quick_market, tmp_path, image, create_faults
):
    """If that order has our image, only Clore's refusal shows that it is not ours."""
    market = quick_market
    their_orders = []

    def take_the_cheapest_server():
        their_orders.append(market.add_order(2, image))

    market.faults = {"my_orders": [take_the_cheapest_server], "create_order": create_faults}
    rent_without_training(market, tmp_path)

    assert rented_servers(market) == [1]
    (their_order,) = their_orders
    assert not their_order["expired"]


def test_an_order_whose_listing_stays_refused_is_cancelled_and_not_repeated(
    quick_market, tmp_path, monkeypatch
):
    set_constants(monkeypatch, clore_tries=1)
    market = quick_market
    market.faults = {"my_orders": [None, "taken"]}
    with pytest.raises(PixkilnError, match="Clore refused my_orders"):
        run_job(staged_job(tmp_path / "job"), market.target | NO_TRAINING)
    assert rented_servers(market) == [2]
    assert not market.open()


def test_an_accepted_order_that_is_not_listed_is_not_followed_by_another(quick_market):
    quick_market.faults = {"create_order": ["ignored"]}
    with pytest.raises(PixkilnError, match=r"accepted an order for server 2.*Clore's console"):
        rent(quick_market, "job", order_seconds=1)
    assert quick_market.count_requests("create_order") == 1


def test_three_servers_that_never_start_are_cancelled_and_fail_the_job(quick_market, tmp_path):
    market = quick_market
    market.unbootable = {1, 2, 3}
    with pytest.raises(PixkilnError, match="3 servers in a row did not start"):
        run_job(staged_job(tmp_path / "job"), market.target | {"start_seconds": 1})
    assert rented_servers(market) == [2, 1, 3]
    assert not market.open()


def test_a_wrong_key_is_reported_without_showing_it(quick_market, tmp_path, monkeypatch):
    monkeypatch.setenv("CLORE_API_KEY", "wrong-key")
    with pytest.raises(PixkilnError, match=r"^Clore does not accept the key in CLORE_API_KEY\.$"):
        run_job(staged_job(tmp_path / "job"), quick_market.target)


def test_an_outbid_job_resumes_on_the_next_offer(quick_market, tmp_path, run_log):
    market = quick_market
    job = staged_job(tmp_path / "job", epochs=80, job={"checkpoint_seconds": 1})

    def outbid_after_the_first_checkpoint(_):
        if newest_checkpoint(job.folder) and len(market.ours()) == 1:
            market.end(market.ours()[0])

    run_job(job, market.target | {"spot": True}, outbid_after_the_first_checkpoint)

    assert rented_servers(market) == [2, 1]
    requests = [order["asked"] for order in market.ours()]
    assert [request["type"] for request in requests] == ["spot", "spot"]
    assert [request["spotprice"] for request in requests] == [4.5, 6]
    assert not market.open()
    assert result(job.folder)["resumed_from_step"] > 0
    assert any("Server 2 was outbid" in line for line in run_log)


def test_the_budget_stops_the_job_with_a_checkpoint_and_holds_over_a_retry(quick_market, tmp_path):
    market = quick_market
    market.servers = [server(1, 24 * 3600 / 1.05)]  # One dollar a second, with the fee.
    target = market.target | {"budget": 500, "reserve_seconds": 30}  # Training ends after 470 s.
    job = staged_job(tmp_path / "job", epochs=10_000)

    def skip_to_the_last_seconds_of_training(event):
        """Backdate the order, in the ledger and at Clore, as if it were 466 s old."""
        if event["kind"] != "pulse":
            return
        (rental,) = rentals()
        skipped_seconds = 466 - 3600 * rental.hours
        if skipped_seconds > 0:
            rental.update(began=rental.began - skipped_seconds)
            market.ours()[0]["ct"] -= skipped_seconds

    for _ in range(2):
        with pytest.raises(PixkilnError, match=r"budget of \$500 is too low for more"):
            run_job(job, target, skip_to_the_last_seconds_of_training)

    (order,) = market.ours()
    billable_seconds = order["ended"] - order["ct"]
    assert 469 < billable_seconds <= job_usage(job).cost_usd < 500
    assert newest_checkpoint(job.folder)


@pytest.mark.parametrize("endpoint", ["create_order", "cancel_order"])
def test_the_guard_ends_the_rental_of_a_flow_that_is_killed(quick_market, tmp_path, endpoint):
    """The flow dies before it has seen its order, or after a cancellation that had no effect."""
    market = quick_market
    target = market.target | NO_TRAINING | {"reattach_seconds": 5}
    command = [sys.executable, "-c", FLOW_SCRIPT, tmp_path / "job", json.dumps(target)]
    flow = subprocess.Popen(command)
    market.faults = {endpoint: [flow.kill if endpoint == "create_order" else "ignored"]}
    wait_for(lambda: market.count_requests(endpoint) and market.open())
    flow.kill()
    assert flow.wait() == -signal.SIGKILL

    (rental,) = rentals()
    wait_for(lambda: read_rental(rental.id).ended, 120)
    assert len(market.ours()) == 1
    assert not market.open()


@pytest.mark.parametrize("damage", [lambda _: "", lambda text: text.replace('"kind"', '"kin"')])
def test_a_damaged_rental_is_reported_and_stops_only_its_own_job(quick_market, run_log, damage):
    market = quick_market
    record = rent(market, "damaged").folder / "rental.json"
    record.write_text(damage(record.read_text()))

    with pytest.raises(PixkilnError, match=r"rental.json is damaged.*Clore's console"):
        rent(market, "damaged")
    market.end(market.ours()[0])  # The fixture allows only one open order.

    other = rent(market, "other", reattach_seconds=5)
    assert any("may still be rented" in line for line in run_log)
    os.utime(other.folder, (0, 0))
    ended, errors = reaper.reap()
    assert [rental.id for rental in ended] == [other.id]
    assert len(errors) == 1 and str(record) in errors[0]
    assert not market.open()


def test_the_guard_restores_a_damaged_record_and_ends_its_rental(quick_market, monkeypatch):
    rental = rent(quick_market, "job", reattach_seconds=5)
    faults = [
        lambda: (rental.folder / "rental.json").write_text(""),
        lambda: os.utime(rental.folder, (0, 0)),  # The flow's heartbeats have stopped.
    ]

    sleep = time.sleep

    def next_fault(seconds):
        """The guard pauses for a second between its checks."""
        if faults and seconds == 1 and threading.current_thread() is threading.main_thread():
            faults.pop(0)()
        else:
            sleep(seconds)

    monkeypatch.setattr(time, "sleep", next_fault)
    monkeypatch.setattr(sys, "argv", ["guard", rental.id])
    runpy.run_path(reaper.__file__, run_name="__main__")
    assert not faults
    assert read_rental(rental.id).ended
    assert not quick_market.open()
