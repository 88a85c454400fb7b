"""Choosing among the marketplace's servers, of which the image must be able to run the GPUs.

Clore quotes prices by the day and without fees. An `Offer` has the hourly price, with the fee.

Clore lists only a GPU's name, so the name decides whether an image can run it.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from pixkiln.model_zoo.events import strip_control_characters
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.backends.clore.api import read_field, read_number

_ASSUMED_CUDA = 12.8
"""For an image whose tag names no CUDA version. It is the default image's."""

_RENTER_FEES = {"on_demand": 0.05, "spot": 0.0125}
_DOLLAR_PRICE_KEYS = {
    "USD-Blockchain": "on_demand_usd",
    "CLORE-Blockchain": "on_demand_clore",
    "bitcoin": "on_demand_btc",
}
"""For each currency, the key under `price.usd` that gives its on-demand price in dollars."""


class Architecture(IntEnum):
    """NVIDIA's generations, oldest first."""

    KEPLER = 1
    MAXWELL = 2
    PASCAL = 3
    VOLTA = 4
    TURING = 5
    AMPERE = 6
    ADA = 7
    HOPPER = 8
    BLACKWELL = 9


# These match the output of `normalise`. The first match counts: "RTX A2000" is not a T2000.
_NAME_PATTERNS = {
    Architecture.BLACKWELL: r"blackwell|50[5-9]0|rtx pro \d+|g?b [1-3]00",
    Architecture.HOPPER: r"g?h (20|[128]00)",
    Architecture.ADA: r"ada|40[5-9]0|l (2|4|20|40)",
    Architecture.AMPERE: r"30[5-9]0|a \d+|(70|90|170) hx",
    Architecture.TURING: r"20[678]0|16[356]0|t \d+|titan rtx|quadro rtx|[345]0 hx",
    Architecture.VOLTA: r"g?v 100|titan v|cmp 100",
    Architecture.PASCAL: r"10[3-8]0|g?p \d+|titan xp",
    Architecture.MAXWELL: r"9[5-8]0|750|m \d+|titan x",
    Architecture.KEPLER: r"[67][1-9]0|k \d+",
}


def normalise(name: str) -> str:
    """Lower-case words and numbers with single spaces: "RTX4090" becomes "rtx 4090"."""
    return " ".join(re.findall(r"[a-z]+|\d+", name.lower()))


def architecture_of(gpu_name: str) -> Architecture | None:
    """None for a GPU that is not NVIDIA's, or is newer than this table."""
    name = normalise(gpu_name)
    if re.search(r"\b(amd|radeon|rx|intel|arc)\b", name):
        return None
    for architecture, pattern in _NAME_PATTERNS.items():
        if re.search(rf"\b({pattern})\b", name):
            return architecture
    return None


def required_driver_cuda(target: CloreTarget) -> float:
    """NVIDIA's container runtime refuses an image whose CUDA is newer than the driver's."""
    return _image_cuda(target) if target.min_cuda is None else target.min_cuda


def can_run(target: CloreTarget, architecture: Architecture) -> bool:
    """Whether PyTorch's build for the image's CUDA version has kernels for this architecture."""
    cuda = _image_cuda(target)
    if cuda >= 12.8:
        return architecture >= Architecture.TURING
    newest = Architecture.HOPPER if cuda >= 11.8 else Architecture.ADA
    return Architecture.MAXWELL <= architecture <= newest


def _image_cuda(target: CloreTarget) -> float:
    """Tags spell the version as cuda12.8, cuda:12.8.1 or cu128."""
    version = re.search(r"\bcu(?:da)?[:-]?(1\d)\.?(\d)", target.image)
    if version:
        return float(f"{version[1]}.{version[2]}")
    return target.min_cuda or _ASSUMED_CUDA


@dataclass(frozen=True, kw_only=True)
class Offer:
    server: int
    gpu_type: str
    gpus: int
    gpu_memory_gb: float
    reliability: float
    max_hours: float | None
    price_per_hour: float
    """In US dollars, for the whole server, with the renter's fee."""
    listed_price: float
    """For a day, in the target's currency. On the spot market it is the bid."""
    dollars_per_coin: float
    on_demand_per_hour: float | None
    """What `price_per_hour` would be on demand. No spot bid goes above it."""
    download_mbps: float | None
    cuda_version: float | None
    """The newest CUDA that the server's driver supports."""

    def at_price(self, listed_price: float) -> "Offer":
        price_per_hour = self.price_per_hour * listed_price / self.listed_price
        return replace(self, listed_price=listed_price, price_per_hour=price_per_hour)


class _Gpus(NamedTuple):
    name: str
    number: int
    types: list[str]
    """The distinct names in the list of cards, which may be short ones such as "4090"."""

    @property
    def is_mixed(self) -> bool:
        return len(self.types) > 1


class _DailyPrice(NamedTuple):
    """Without the renter's fee. A price that is unknown is 0."""

    coins: float
    dollars: float


def matching_offers(servers: list[Any], target: CloreTarget) -> tuple[list[Offer], str]:
    """The offers that match, cheapest first, and a sentence that says why the others do not."""
    offers = []
    prices_over_limit = []
    rejections: Counter[str] = Counter()
    for server in servers:
        offer = _offer_or_rejection(server, target)
        if isinstance(offer, str):
            rejections[offer] += 1
        elif offer.price_per_hour <= (target.max_price or math.inf):
            offers.append(offer)
        else:
            prices_over_limit.append(offer.price_per_hour)
    offers.sort(key=lambda offer: (offer.price_per_hour, -offer.reliability))

    if prices_over_limit:
        lowest = min(prices_over_limit)
        rejections[f"over max_price, from ${lowest:.3f} an hour"] = len(prices_over_limit)
    summary = f"Of {len(servers)} server(s), {len(offers)} match"
    if rejections:
        summary += ": " + "; ".join(f"{count} {reason}" for reason, count in rejections.items())
    return offers, f"{summary}."


def _offer_or_rejection(server: Any, target: CloreTarget) -> Offer | str:
    """The server's offer, or the reason why it does not suit the target at any price."""
    if not isinstance(read_field(server, "id"), int):
        return "unreadable"
    market = "spot" if target.spot else "on_demand"
    gpus = _read_gpus(server)
    price = _read_price(server.get("price"), market, target.currency)
    rejection = _rejection(server, gpus, price, target)
    if rejection:
        return rejection
    on_demand = _read_price(server.get("price"), "on_demand", target.currency)
    offer = Offer(
        server=server["id"],
        gpu_type=gpus.name,
        gpus=gpus.number,
        gpu_memory_gb=read_number(server, "specs", "gpuram"),
        reliability=read_number(server, "reliability"),
        max_hours=read_number(server, "mrl") or None,  # The maximum rental length.
        price_per_hour=_hourly_dollars(price, market),
        listed_price=price.coins,
        dollars_per_coin=price.dollars / price.coins,
        on_demand_per_hour=_hourly_dollars(on_demand, "on_demand") or None,
        download_mbps=read_number(server, "specs", "net", "down") or None,
        cuda_version=read_number(server, "cuda_version") or None,
    )
    return _with_premium(offer, target) if target.spot else offer


def _hourly_dollars(price: _DailyPrice, market: str) -> float:
    return price.dollars * (1 + _RENTER_FEES[market]) / 24


def _with_premium(offer: Offer, target: CloreTarget) -> Offer:
    on_demand_factor = (offer.on_demand_per_hour or math.inf) / offer.price_per_hour
    factor = max(1, min(1 + target.spot_premium, on_demand_factor))
    return offer.at_price(offer.listed_price * factor)


def _rejection(
    server: dict[str, Any], gpus: _Gpus, price: _DailyPrice, target: CloreTarget
) -> str | None:
    """The first requirement that the server fails, worded to follow a number of servers."""
    if server.get("rented"):
        return "rented"
    if target.gpu_type and (gpus.is_mixed or not _contains_words(gpus.name, target.gpu_type)):
        return "of another gpu_type"
    if gpus.number < target.gpus:
        return "with too few GPUs"
    if read_number(server, "specs", "gpuram") < target.gpu_memory_gb:
        return "with too little GPU memory"
    if read_number(server, "reliability") < target.min_reliability:
        return "under min_reliability"
    gpu_rejection = _gpu_rejection(gpus, target)
    if gpu_rejection:
        return gpu_rejection
    # For the next three, a value that the server does not state passes.
    if 0 < read_number(server, "cuda_version") < required_driver_cuda(target):
        return "under min_cuda"
    if 0 < read_number(server, "specs", "ram") < target.min_ram_gb:
        return "under min_ram_gb"
    min_mbps = 8000 * target.image_gb / target.start_seconds
    if 0 < read_number(server, "specs", "net", "down") < min_mbps:
        return "too slow to pull the image in start_seconds"
    currencies = server.get("allowed_coins")
    refuses_currency = isinstance(currencies, list) and target.currency not in currencies
    if refuses_currency or not price.coins or not price.dollars:
        return f"with no price in {target.currency}"
    return None


def _gpu_rejection(gpus: _Gpus, target: CloreTarget) -> str | None:
    """A GPU of unknown architecture is rented only if `gpu_type` asks for it."""
    for name in [gpus.name, *gpus.types] if gpus.is_mixed else [gpus.name]:
        architecture = architecture_of(name)
        if architecture is None and not target.gpu_type:
            return "with an unknown GPU"
        if architecture and not can_run(target, architecture):
            return "with a GPU that the image cannot run"
    return None


def _read_gpus(server: dict[str, Any]) -> _Gpus:
    """Read a description such as "2x RTX 4090". What it lacks comes from the list of cards."""
    cards = _flatten(server.get("gpu_array"))
    name = str(read_field(server, "specs", "gpu") or "")
    number = len(cards)
    prefix = re.match(r"(\d{1,3})x ", name)
    if prefix:
        number = int(prefix[1])
        name = name[prefix.end() :]
    card_types = list(dict.fromkeys(cards))
    if not name:
        name = " ".join(card_types)
    return _Gpus(strip_control_characters(name), number, card_types)


def _read_price(prices: Any, market: str, currency: str) -> _DailyPrice:
    """Clore states the price in dollars in several ways. If they disagree, the highest counts."""
    coins = read_number(prices, market, currency)
    dollar_prices = [read_number(prices, "original_usd", currency, market)]

    on_demand_coins = read_number(prices, "on_demand", currency)
    if on_demand_coins:
        on_demand_dollars = read_number(prices, "usd", _DOLLAR_PRICE_KEYS[currency])
        exchange_rate = on_demand_dollars / on_demand_coins
        dollar_prices.append(coins * exchange_rate)
    if currency == "USD-Blockchain":
        dollar_prices.append(coins)

    dollars = max(dollar_prices)
    if not dollars and market == "spot":
        dollars = read_number(prices, "usd", "spot")
    return _DailyPrice(coins, dollars)


def _contains_words(name: str, query: str) -> bool:
    """Match whole words and numbers, so "rtx4090" finds "RTX 4090" but "A10" is not in "A100"."""
    return f" {normalise(query)} " in f" {normalise(name)} "


def _flatten(cards: Any) -> list[str]:
    """The strings in a list that may contain further lists."""
    if isinstance(cards, list):
        return [card for item in cards for card in _flatten(item)]
    if isinstance(cards, str):
        return [cards.strip()]
    return []
