"""The marketplace's servers, as prices by the hour. Clore quotes them by the day, without fees."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from pixkiln.model_zoo._events import strip_control_characters
from pixkiln.tasks._config.targets.clore import CloreTarget

_FEES = {"on_demand": 0.05, "spot": 0.0125}
_IN_DOLLARS = {
    "USD-Blockchain": "on_demand_usd",
    "CLORE-Blockchain": "on_demand_clore",
    "bitcoin": "on_demand_btc",
}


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
    """For a day, in the target's currency."""
    dollars_per_coin: float


def matching(servers: list[Any], target: CloreTarget) -> tuple[list[Offer], str]:
    """Cheapest first, and a sentence that says why the other servers do not match."""
    found = [_offer(server, target) for server in servers]
    offers = [offer for offer in found if isinstance(offer, Offer)]
    reasons = Counter(reason for reason in found if isinstance(reason, str))
    cheap = [o for o in offers if o.price_per_hour <= (target.max_price or math.inf)]
    if dear := [offer.price_per_hour for offer in offers if offer not in cheap]:
        reasons[f"over max_price, from ${min(dear):.3f} an hour"] = len(dear)
    others = "; ".join(f"{count} {reason}" for reason, count in reasons.items())
    cheap.sort(key=lambda offer: (offer.price_per_hour, -offer.reliability))
    return cheap, f"Of {len(servers)} server(s), {len(cheap)} match{others and ': '}{others}."


def field(record: Any, *keys: str) -> Any:
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def number(record: Any, *keys: str) -> float:
    """0 if it is absent or makes no sense. Every field of a reply is optional."""
    try:
        value = float(field(record, *keys))
    except (TypeError, ValueError, OverflowError):
        return 0
    return value if 0 < value < math.inf else 0


def _offer(server: Any, target: CloreTarget) -> Offer | str:
    if not isinstance(field(server, "id"), int):
        return "unreadable"
    cards = _flat(server.get("gpu_array"))
    text = re.fullmatch(r"(?:(\d{1,3})x )?(.*)", str(field(server, "specs", "gpu") or ""), re.S)
    name = strip_control_characters((text and text[2]) or " ".join(dict.fromkeys(cards)))
    count = int(text[1]) if text and text[1] else len(cards)
    market, coins = "spot" if target.spot else "on_demand", server.get("allowed_coins")
    listed, dollars = _price(server.get("price"), market, target.currency)
    is_mixed = len(set(cards)) > 1
    for reason, applies in {
        "rented": server.get("rented"),
        "of another gpu_type": target.gpu_type
        and (is_mixed or f" {_words(target.gpu_type)} " not in f" {_words(name)} "),
        "with too few GPUs": count < target.gpus,
        "with too little GPU memory": number(server, "specs", "gpuram") < target.gpu_memory_gb,
        "under min_reliability": number(server, "reliability") < target.min_reliability,
        "under min_cuda": 0 < number(server, "cuda_version") < target.min_cuda,
        f"with no price in {target.currency}": not (listed and dollars)
        or (isinstance(coins, list) and target.currency not in coins),
    }.items():
        if applies:
            return reason
    return Offer(
        server=server["id"],
        gpu_type=name,
        gpus=count,
        gpu_memory_gb=number(server, "specs", "gpuram"),
        reliability=number(server, "reliability"),
        max_hours=number(server, "mrl") or None,
        price_per_hour=dollars * (1 + _FEES[market]) / 24,
        listed_price=listed,
        dollars_per_coin=dollars / listed,
    )


def _price(price: Any, market: str, currency: str) -> tuple[float, float]:
    """For a day: in the currency, and in dollars. Where figures disagree, the highest counts."""
    listed, on_demand = (number(price, kind, currency) for kind in (market, "on_demand"))
    rate = number(price, "usd", _IN_DOLLARS[currency]) / on_demand if on_demand else 0
    dollars = max(
        number(price, "original_usd", currency, market),
        listed * rate,
        listed if currency == "USD-Blockchain" else 0,
    )
    return listed, dollars or (number(price, "usd", "spot") if market == "spot" else 0)


def _words(text: str) -> str:
    return " ".join(re.findall(r"[a-z]+|\d+", text.lower()))


def _flat(cards: Any) -> list[str]:
    if isinstance(cards, list):
        return [card for item in cards for card in _flat(item)]
    return [cards.strip()] if isinstance(cards, str) else []
