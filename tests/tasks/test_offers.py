import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import Settings
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._launch.backends.clore.ledger import Rental
from pixkiln.tasks._launch.backends.clore.offers import matching
from tests.support.clore import server


def chosen(servers, **settings):
    return [offer.server for offer in matching(servers, CloreTarget(**settings))[0]]


@pytest.mark.parametrize(
    ("settings", "hourly", "listed"),
    [
        ({}, 0.525, 12),
        ({"spot": True}, 0.253125, 6),
        ({"currency": "CLORE-Blockchain"}, 0.525, 600),
        ({"currency": "CLORE-Blockchain", "spot": True}, 0.253125, 300),
    ],
)
def test_a_daily_price_becomes_an_hourly_one_with_the_fee(settings, hourly, listed):
    (offer,), _ = matching([server(1, 12)], CloreTarget(**settings))
    assert (offer.price_per_hour, offer.listed_price) == pytest.approx((hourly, listed))


def test_the_cheapest_that_matches_comes_first_and_the_rest_are_explained():
    servers = [
        *(server(1, 11), server(2, 10, "2x NVIDIA GeForce RTX 4090")),
        server(3, 12),  # 0.50 an hour, but 0.525 with the fee.
        *(server(4, 1, rented=True), server(5, 1, reliability=0.5), server(6, 1, "1x RTX 3090")),
        *(server(7, 1, allowed_coins=["bitcoin"]), server(8, 1, cuda_version="11.8")),
        *(server(9, 1, price={}), server(10, 1, gpu_array=[["4090"], "3060"])),
    ]
    assert chosen(servers, gpu_type="rtx4090", max_price=0.5) == [2, 1]
    assert chosen(servers, gpus=2, gpu_type="4090") == [2]
    assert chosen(servers, gpu_memory_gb=40) == []
    assert chosen([server(1, 9, "1x NVIDIA A100")], gpu_type="A10") == []
    said = matching(servers, CloreTarget(gpu_type="4090", max_price=0.1))[1]
    assert "0 match: 1 rented" in said and "3 over max_price, from $0.438" in said


ANY = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@given(st.sampled_from([*server(1, 9), "gpu_array"]), ANY)
def test_an_odd_field_never_makes_a_server_cheaper(key, value):
    offers, _ = matching([server(1, 24) | {key: value}, value], CloreTarget())
    assert [offer.price_per_hour for offer in offers] in ([], [pytest.approx(1.05)])


def test_a_run_keeps_within_the_sites_caps():
    site = Settings(targets={"ours": {"kind": "clore", "max_price": 1, "max_budget": 5}})
    assert site.target("ours").for_run("ours", {"budget": 5, "max_price": 0.4}).max_price == 0.4
    for asked in ({"budget": 6}, {"max_price": 2}):
        with pytest.raises(InputError, match=r"pixkiln\.toml allows"):
            site.target("ours").for_run("ours", asked)
    with pytest.raises(InputError, match='no target "clore"'):
        site.target("clore")


@pytest.mark.parametrize(
    ("seconds", "billed", "cost"), [(540, 0, 0.3), (1800, 0, 1.1), (1800, 1.4, 1.4)]
)
def test_the_creation_fee_counts_after_ten_minutes_and_a_higher_bill_wins(seconds, billed, cost):
    names = {"id": "", "job_id": "", "job_key": "", "settings": {}, "earlier_orders": []}
    money = {"price_per_hour": 2, "dollars_per_coin": 1, "budget": 9, "creation_fee": 0.1}
    rental = Rental(
        server=1, gpus=1, order=1, began=0, ended=seconds, billed=billed, **names, **money
    )
    assert rental.cost == pytest.approx(cost)
