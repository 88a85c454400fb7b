"""The command that lists Clore's servers."""

from dataclasses import asdict
from typing import Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, columns, show
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.parameters import OffersParameters

_MOST_SHOWN = 20


@flags_from(OffersParameters)
def offers(*, json: Json = False, **values: Any) -> None:
    """List the free Clore servers that match, cheapest first. It needs no key, and rents nothing.

    Example:
      pixkiln offers --gpu-type "RTX 4090" --max-price 0.50
    """
    params = validate_model(OffersParameters, values)

    from pixkiln.tasks._config.settings import load_settings
    from pixkiln.tasks._config.targets.clore import CloreTarget
    from pixkiln.tasks._launch.backends.clore.api import Clore
    from pixkiln.tasks._launch.backends.clore.offers import matching

    if not isinstance(target := load_settings().target(params.target), CloreTarget):
        raise InputError(f'"{params.target}" is not a Clore target.')
    target = target.for_run(params.target, params.model_dump(exclude={"target"}, exclude_none=True))
    found, others = matching(Clore(target.api_url).servers(), target)
    rows = [
        (
            *(offer.server, f"{offer.gpus} x {offer.gpu_type}", f"{offer.gpu_memory_gb:g} GB"),
            *(f"{offer.reliability:.1%}", f"${offer.price_per_hour:.3f}"),
        )
        for offer in found[:_MOST_SHOWN]
    ]
    header = ("server", "GPUs", "memory", "reliability", "an hour, with fees")
    table = columns([header, *rows]) if rows else []
    show(json, {"offers": list(map(asdict, found))}, *table, others)
