"""Prices, the choice among Clore's servers, and the cost of a rental. No test calls an API."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.backends.clore import costs
from pixkiln.tasks.jobs.backends.clore.ledger import Rental
from pixkiln.tasks.jobs.backends.clore.offers import Architecture, architecture_of, matching_offers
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
        ({"spot": True, "spot_premium": 0.5}, 0.3796875, 9),
        ({"spot": True, "spot_premium": 9}, 0.525, 12 * 1.05 / 1.0125),  # The on-demand price.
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


@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        ("KEPLER", "Tesla K80, GeForce GTX 780, GT 710"),
        ("MAXWELL", "GTX 980 Ti, Tesla M40 24GB, Quadro M2000, GTX 750 Ti"),
        ("PASCAL", "GTX 1080 Ti, 1070, P106-100, P104-100, Tesla P40, Quadro P4000, TITAN Xp"),
        ("VOLTA", "Tesla V100-SXM2-16GB, TITAN V, Quadro GV100, CMP 100-210"),
        ("TURING", "GTX 1660 SUPER, RTX 2080 Ti, Tesla T4, Quadro RTX 5000, CMP 50HX, TITAN RTX"),
        ("AMPERE", "RTX 3060 Laptop GPU, 3090, RTX A4000, RTX A5000, A100-SXM4-80GB, CMP 170HX"),
        ("ADA", "RTX 4090 D, RTX4070Ti, L4, L40S, RTX 5000 Ada Generation, RTX 2000 Ada"),
        ("HOPPER", "H100 80GB HBM3, H200 NVL, GH200 480GB"),
        ("BLACKWELL", "RTX 5090, RTX 5060 Ti, B200, RTX PRO 6000 Blackwell Workstation Edition"),
    ],
)
def test_a_gpus_name_gives_its_architecture(architecture, names):
    found = {name: architecture_of(f"NVIDIA {name}") for name in names.split(", ")}
    assert found == dict.fromkeys(found, Architecture[architecture])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [3, 4]),
        ({"image": "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"}, [1, 2, 3, 5, 6]),
        ({"image": "ours/torch:cu130"}, []),
        ({"image": "ours/torch:latest"}, [3, 4]),
        ({"image": "ours/torch:latest", "min_cuda": 12.6}, [1, 2, 3, 6]),
        ({"min_cuda": 12.0}, [3, 4, 5]),
        ({"gpu_type": "1080"}, []),
        ({"gpu_type": "RTX 7090"}, [8]),
    ],
    ids=str,
)
def test_no_server_is_offered_whose_gpu_or_driver_cannot_run_the_image(settings, expected):
    servers = [
        server(1, 1, "1x NVIDIA GeForce GTX 1080 Ti"),
        server(2, 2, "1x Tesla V100-SXM2-16GB"),
        server(3, 3, "1x NVIDIA GeForce RTX 2060"),
        server(4, 4, "1x NVIDIA GeForce RTX 5090"),
        server(5, 5, cuda_version="12.4"),
        server(6, 6, "2x NVIDIA GeForce RTX 3060", gpu_array=["3060", "1070"]),
        server(7, 7, "1x AMD Radeon RX 7900 XTX"),
        server(8, 8, "1x NVIDIA GeForce RTX 7090"),
    ]
    assert matching_ids(servers, **settings) == expected


def server_with(number, daily, *, mbps, ram=64, **changes):
    specs = {"gpu": "1x RTX 4090", "gpuram": 24, "ram": ram, "net": {"down": mbps}}
    return server(number, daily, specs=specs, **changes)


def test_a_server_needs_enough_ram_and_a_network_that_pulls_the_image_in_time():
    servers = [
        server_with(1, 1, mbps=1000, ram=3.7),
        server_with(2, 2, mbps=79),  # 9 GB in 900 s take 80 Mb/s.
        server_with(3, 3, mbps=81, ram=7.7),
    ]
    assert matching_ids(servers) == [3]
    assert matching_ids(servers, min_ram_gb=0, start_seconds=1000) == [1, 2, 3]


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (costs.Workload(time_limit_seconds=600), [2, 1, 3]),
        (costs.Workload(time_limit_seconds=36_000), [1, 2, 3]),
        (costs.Workload(time_limit_seconds=36_000, upload_bytes=200 * 10**9), [2, 1, 3]),
    ],
    ids=["short", "long", "long with much data"],
)
def test_offers_are_ranked_by_the_cost_of_transfers_and_training(workload, expected):
    servers = [
        server_with(1, 8, mbps=100),
        server_with(2, 10, mbps=1000),
        server_with(3, 1, mbps=1000, cuda_version=None),
    ]
    target = CloreTarget()
    offers, _ = matching_offers(servers, target)
    assert [offer.server for offer in costs.ranked(offers, target, workload)] == expected


def test_the_likely_cost_adds_the_image_the_data_and_the_training():
    target = CloreTarget(image_gb=9, expected_minutes=20)
    (offer,), _ = matching_offers([server_with(1, 24 / 1.05, mbps=200)], target)  # $1 an hour.
    seconds = 360 + 40 + 1200
    cost = costs.likely_cost(offer, target, costs.Workload(upload_bytes=10**9))
    assert cost == pytest.approx(seconds / 3600)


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
