"""The command that lists Clore's servers."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, format_columns, show
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.parameters import OffersParameters

if TYPE_CHECKING:
    from pixkiln.tasks._launch.backends.clore.offers import Offer

_MAX_OFFERS_SHOWN = 20
_HEADER = (
    "server",
    "GPUs",
    "memory",
    "reliability",
    "an hour, with fees",
    "download",
    "likely cost",
)


@flags_from(OffersParameters)
def offers(*, json: Json = False, **values: Any) -> None:
    """List the free Clore servers that match, best first. It needs no key, and rents nothing.

    Example:
      pixkiln offers --gpu-type "RTX 4090" --max-price 0.50
    """
    params = validate_model(OffersParameters, values)

    # These import httpx and every settings model, which `--help` does not need.
    from pixkiln.tasks._config.settings import load_settings
    from pixkiln.tasks._config.targets.clore import CloreTarget
    from pixkiln.tasks._launch.backends.clore import costs
    from pixkiln.tasks._launch.backends.clore.api import CloreClient
    from pixkiln.tasks._launch.backends.clore.offers import matching_offers

    target = load_settings().target(params.target)
    if not isinstance(target, CloreTarget):
        raise InputError(f'"{params.target}" is not a Clore target.')
    overrides = params.model_dump(exclude={"target"}, exclude_none=True)
    target = target.for_run(params.target, overrides)

    matches, summary = matching_offers(CloreClient(target.api_url).servers(), target)
    workload = costs.Workload()
    priced = [
        (offer, costs.likely_cost(offer, target, workload))
        for offer in costs.ranked(matches, target, workload)
    ]
    rows = [_table_row(offer, cost) for offer, cost in priced[:_MAX_OFFERS_SHOWN]]
    table = format_columns([_HEADER, *rows]) if rows else []
    records = [asdict(offer) | {"likely_cost": cost} for offer, cost in priced]
    show(json, {"offers": records}, *table, summary)


def _table_row(offer: "Offer", likely_cost: float) -> tuple[str, ...]:
    return (
        str(offer.server),
        f"{offer.gpus} x {offer.gpu_type}",
        f"{offer.gpu_memory_gb:g} GB",
        f"{offer.reliability:.1%}",
        f"${offer.price_per_hour:.3f}",
        f"{offer.download_mbps:,.0f} Mb/s" if offer.download_mbps else "unknown",
        f"${likely_cost:.2f}",
    )
