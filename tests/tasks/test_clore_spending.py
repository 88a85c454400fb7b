"""The wallet, spot bids, and the most that an order can cost. No server of these tests boots."""

import pytest

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.jobs.launcher import ResourceRequest
from tests.support.clore import rent, server
from tests.support.constants import set_constants
from tests.support.launching import launcher, staged_job

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
FORTY_CENTS_AN_HOUR = 0.4 * 24 / 1.05


@pytest.mark.parametrize(
    ("currency", "dollars"), [("USD-Blockchain", "0.40"), ("CLORE-Blockchain", "1.00")]
)
def test_a_low_balance_is_named_in_dollars_and_nothing_is_ordered(quick_market, currency, dollars):
    quick_market.balances = {"bitcoin": 5, "USD-Blockchain": 0.4, "CLORE-Blockchain": 50}
    with pytest.raises(PixkilnError, match=rf"balance of \${dollars}, but .* spend \$2\.00\. Add"):
        rent(quick_market, budget=2, currency=currency)
    assert quick_market.count_requests("create_order") == 0


def test_the_balance_must_also_cover_the_other_open_rentals(quick_market):
    quick_market.balances = {"USD-Blockchain": 3}
    rent(quick_market, "first", budget=2)
    with pytest.raises(PixkilnError, match=r"other open rentals \$2\.00"):
        rent(quick_market, "second", budget=2)
    assert quick_market.count_requests("create_order") == 1


def test_a_balance_that_cannot_be_read_gives_a_warning(quick_market, run_log, monkeypatch):
    set_constants(monkeypatch, clore_tries=1)
    quick_market.faults = {"wallets": ["502"]}
    assert rent(quick_market).order
    assert "balance could not be checked" in run_log[0]


@pytest.mark.parametrize(
    ("budget", "max_hours", "hours", "dollars"),
    [(1, 72, 3, "1.30"), (0.1, 72, 1, "0.50"), (100, 6, 6, "2.50")],
)
def test_an_order_gets_a_time_limit_just_over_its_budget(
    quick_market, run_log, budget, max_hours, hours, dollars
):
    quick_market.servers = [server(1, FORTY_CENTS_AN_HOUR, mrl=max_hours)]
    rent(quick_market, budget=budget)
    (order,) = quick_market.ours()
    assert order["asked"]["rental_hours"] == hours
    assert order["asked"]["auto_renew"] is False
    assert run_log[-1].endswith(f"ends the order after {hours} h, and bills ${dollars}.")


@pytest.mark.parametrize(("spot", "dollars"), [(False, "28.90"), (True, "13.99")])
def test_an_order_with_no_time_limit_gets_a_warning_in_dollars(
    quick_market, run_log, spot, dollars
):
    quick_market.servers = [server(1, FORTY_CENTS_AN_HOUR)]
    quick_market.honours_rental_hours = False
    rent(quick_market, spot=spot)
    assert run_log[-1].startswith("Only the server's maximum rental length limits")
    assert run_log[-1].endswith(f"after 72 h, and bills ${dollars}.")


def test_a_dry_run_names_the_best_offer_and_the_worst_case(quick_market, tmp_path, monkeypatch):
    monkeypatch.delenv("CLORE_API_KEY")
    set_constants(monkeypatch, clore_tries=1)
    quick_market.servers = [server(1, FORTY_CENTS_AN_HOUR)]
    job = staged_job(tmp_path / "job")

    def dry_run(**settings):
        return launcher(quick_market.target | settings).describe(job, ResourceRequest())

    on_demand = dry_run(max_price=0.5)
    assert "server 1, with 1 x NVIDIA GeForce RTX 4090 at $0.400 an hour" in on_demand
    assert "likely cost is $0.21" in on_demand
    assert "after 3 h, and bills $1.30" in on_demand
    assert "after 72 h, and bills $13.99" in dry_run(spot=True)

    quick_market.faults = {"marketplace": ["502"]}
    assert "bills $1.60 at most" in dry_run(max_price=0.5)
    assert {endpoint for _, endpoint in quick_market.requests} == {"marketplace"}


@pytest.mark.parametrize(
    ("rival", "settings", "expected_server", "expected_bid"),
    [
        ({"bid": 5, "currency": "USD-Blockchain"}, {}, 2, 5.1),
        ({"bid": 250, "currency": "CLORE-Blockchain"}, {}, 2, 5.1),
        ({"bid": 5, "currency": "USD-Blockchain"}, {"spot_premium": 0.1}, 2, 5.5),
        ({"bid": 7, "currency": "USD-Blockchain"}, {}, 1, 6),
    ],
)
def test_a_spot_bid_beats_other_renters_unless_another_server_is_then_cheaper(
    quick_market, rival, settings, expected_server, expected_bid
):
    quick_market.bids = {2: [rival]}
    rental = rent(quick_market, spot=True, **settings)
    (order,) = quick_market.ours()
    assert order["si"] == expected_server
    assert order["asked"]["spotprice"] == pytest.approx(expected_bid)
    assert rental.price_per_hour == pytest.approx(expected_bid * 1.0125 / 24)


@pytest.mark.parametrize(("bid", "settings"), [(20, {}), (7.5, {"max_price": 0.3})])
def test_no_spot_bid_exceeds_the_on_demand_price_or_max_price(quick_market, bid, settings):
    quick_market.servers = [server(1, 12)]
    quick_market.bids = {1: [{"bid": bid, "currency": "USD-Blockchain"}]}
    with pytest.raises(PixkilnError, match="other renters bid more"):
        rent(quick_market, spot=True, **settings)
    assert not quick_market.ours()
