"""Keeping the default name of the deployment `train/cifar` for models of CIFAR-10's classes."""

import logging
from contextlib import suppress
from typing import Any

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._datasets.manifest import used
from pixkiln.tasks._datasets.reading import read_dataset
from pixkiln.tasks._datasets.sources.fetch import default_name, fetch_source
from pixkiln.tasks._models.state_dicts import CIFAR10_CLASSES
from pixkiln.tasks._preflight.request import Request, check_request

log = logging.getLogger(__name__)

_CIFAR10 = "cifar10"
"""The name of both the built-in dataset and its model."""
_CIFAR_DEPLOYMENT = "cifar"


def dataset_subject(dataset: str) -> str:
    """What a run's name says of its dataset."""
    with suppress(InputError):  # The run's first step reports a bad dataset.
        return default_name(dataset)
    return ""


def may_be_misnamed(params: TrainParameters) -> bool:
    """Whether the run registers another dataset than the built-in CIFAR-10 under that name."""
    return params.name == _CIFAR10 and params.dataset != _CIFAR10


def without_inherited_name(request: Request, deployment: str, defaults: dict[str, Any]) -> Request:
    """Name the model after its dataset if "cifar10" is only the default of `train/cifar`.

    This comes before the data is prepared, because the name decides the model of a warm start.
    """
    # A copy of train/cifar under another name is recognised by its dataset.
    is_cifar_deployment = deployment == _CIFAR_DEPLOYMENT or defaults.get("dataset") == _CIFAR10
    is_inherited = is_cifar_deployment and defaults.get("name") == _CIFAR10
    name = default_name(request.params.dataset)
    if not is_inherited or name == _CIFAR10 or _has_cifar10_classes(request):
        return request
    log.warning(
        f'This dataset does not have the classes of CIFAR-10, so the model is named "{name}" and '
        f'not "{_CIFAR10}", the deployment\'s default. Set name to choose another.'
    )
    return check_request(request.params.model_copy(update={"name": name}))


def _has_cifar10_classes(request: Request) -> bool:
    source = fetch_source(request.dataset, request.settings)
    listings = read_dataset(source, request.params, request.settings.limits)
    labels = {entry.label for listing in listings for entry in used(listing.entries)}
    return labels == set(CIFAR10_CLASSES)
