"""Bidding against the other renters of a server on the spot market."""

import math
from typing import Any

from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._launch.backends.clore.api import read_field, read_number
from pixkiln.tasks._launch.backends.clore.offers import Offer

_RAISE_FACTOR = 1.02
"""Clore wants 1% over the highest bid. The rest allows for a move of the exchange rate."""


def winning_offer(offer: Offer, spot_market: Any, target: CloreTarget) -> Offer | None:
    """The offer at a bid that beats all others. None if that is over a limit on its price."""
    rival_coins = _highest_bid_dollars(spot_market, offer, target) / offer.dollars_per_coin
    coins = rival_coins * max(_RAISE_FACTOR, 1 + target.spot_premium)
    if coins <= offer.listed_price:
        return offer
    raised = offer.at_price(coins)
    limit = min(target.max_price or math.inf, offer.on_demand_per_hour or math.inf)
    return raised if raised.price_per_hour <= limit else None


def _highest_bid_dollars(spot_market: Any, offer: Offer, target: CloreTarget) -> float:
    bids = read_field(spot_market, "offers")
    highest = 0.0
    for bid in bids if isinstance(bids, list) else []:
        currency = str(read_field(bid, "currency") or target.currency)
        if currency == target.currency:
            dollars_per_coin = offer.dollars_per_coin
        else:
            dollars_per_coin = read_number(spot_market, "currency_rates_in_usd", currency)
        highest = max(highest, read_number(bid, "bid") * dollars_per_coin)
    return highest
