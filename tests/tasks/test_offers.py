"""Prices, the choice among Clore's servers, and the cost of a rental. No test calls an API."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import Settings
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._launch.backends.clore.ledger import Rental
from pixkiln.tasks._launch.backends.clore.offers import matching_offers
from tests.support.clore import server

SERVERS = [
    server(1, 11),
    server(2, 10, "2x NVIDIA GeForce RTX 4090"),
    server(3, 12),  # $0.50 an hour, but $0.525 with the fee.
    server(4, 1, rented=True),
    server(5, 1, reliability=0.5),
    server(6, 1, "1x RTX 3090"),
    server(7, 1, allowed_coins=["bitcoin"]),
    server(8, 1, cuda_version="11.8"),
    server(9, 1, price={}),
    server(10, 1, gpu_array=[["4090"], "3060"]),
]
JSON_VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def matching_ids(servers, **settings):
    offers, _ = matching_offers(servers, CloreTarget(**settings))
    return [offer.server for offer in offers]


@pytest.mark.parametrize(
    ("settings", "hourly_dollars", "daily_coins"),
    [
        ({}, 0.525, 12),
        ({"spot": True}, 0.253125, 6),
        ({"currency": "CLORE-Blockchain"}, 0.525, 600),
        ({"currency": "CLORE-Blockchain", "spot": True}, 0.253125, 300),
    ],
)
def test_a_daily_price_becomes_an_hourly_one_with_the_fee(settings, hourly_dollars, daily_coins):
    (offer,), _ = matching_offers([server(1, 12)], CloreTarget(**settings))
    assert offer.price_per_hour == pytest.approx(hourly_dollars)
    assert offer.listed_price == pytest.approx(daily_coins)


def test_only_servers_that_match_are_offered_cheapest_first():
    assert matching_ids(SERVERS, gpu_type="rtx4090", max_price=0.5) == [2, 1]
    assert matching_ids(SERVERS, gpus=2, gpu_type="4090") == [2]
    assert matching_ids(SERVERS, gpu_memory_gb=40) == []


def test_gpu_type_matches_whole_words():
    servers = [server(1, 9, "1x NVIDIA A100"), server(2, 9, "1x NVIDIA A10")]
    assert matching_ids(servers, gpu_type="A10") == [2]


def test_the_summary_says_why_the_other_servers_do_not_match():
    _, summary = matching_offers(SERVERS, CloreTarget(gpu_type="4090", max_price=0.1))
    assert summary == (
        "Of 10 server(s), 0 match: 1 rented; 1 under min_reliability; 2 of another gpu_type; "
        "2 with no price in USD-Blockchain; 1 under min_cuda; "
        "3 over max_price, from $0.438 an hour."
    )


@given(st.sampled_from([*server(1, 9), "gpu_array"]), JSON_VALUES)
def test_a_malformed_field_never_changes_a_price_or_hides_other_servers(key, value):
    intact = server(2, 24)
    malformed = server(1, 24) | {key: value}
    offers, _ = matching_offers([intact, malformed, value], CloreTarget())
    assert 2 in [offer.server for offer in offers]
    assert len(offers) <= 2
    assert all(offer.price_per_hour == pytest.approx(1.05) for offer in offers)


def test_a_run_keeps_within_the_sites_caps():
    settings = Settings(targets={"ours": {"kind": "clore", "max_price": 1, "max_budget": 5}})
    target = settings.target("ours")
    assert target.for_run("ours", {"budget": 5, "max_price": 0.4}).max_price == 0.4
    for overrides in ({"budget": 6}, {"max_price": 2}):
        with pytest.raises(InputError, match=r"pixkiln\.toml allows"):
            target.for_run("ours", overrides)
    # The built-in target has no caps, so a site that defines its own must not offer it.
    with pytest.raises(InputError, match='no target "clore"'):
        settings.target("clore")


@pytest.mark.parametrize(
    ("seconds", "billed", "cost"), [(540, 0, 0.3), (1800, 0, 1.1), (1800, 1.4, 1.4)]
)
def test_the_creation_fee_counts_after_ten_minutes_and_a_higher_bill_wins(seconds, billed, cost):
    rental = Rental(
        id="",
        job_id="",
        job_key="",
        settings={},
        server=1,
        gpus=1,
        earlier_orders=[],
        order=1,
        price_per_hour=2,
        dollars_per_coin=1,
        budget=9,
        creation_fee=0.1,
        began=0,
        ended=seconds,
        billed=billed,
    )
    assert rental.cost == pytest.approx(cost)
