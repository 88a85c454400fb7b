"""The model to make, and the weights that it starts from."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from pixkiln.model_zoo._card import OWN_NETWORKS, ModelCard, Preprocessing, read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._recipes import Recipe
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._models import choice, pretrained, references
from pixkiln.tasks._parameters import TrainParameters
from pixkiln.tasks._settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a job will learn."""

    recipe: Recipe
    card: ModelCard
    start: Path | None
    """The model folder to start from."""
    gpu: bool


def network_name(name: str, settings: Settings) -> str:
    if name in OWN_NETWORKS or settings.network_code(name):  # Spares the import of torch.
        return name
    from pixkiln.model_zoo._networks import full_name

    return full_name(name)


def make_plan(
    given: TrainParameters, data: Dataset, start: Path | None, settings: Settings, *, gpu: bool
) -> Plan:
    """`start` is the model folder that the user named, or the champion's for a warm start."""
    named, bare, size = given.model and network_name(given.model, settings), None, data.image_size
    if given.weights and not start:
        path = references.check_weights_file(given.weights)
        bare = path, references.read_state_dict(path)
        if tutorial := references.tutorial_card(bare[1]):
            start, bare = references.as_model_folder(path, tutorial, bare[1]), None
        log.warning(f"{path} does not say what it was trained on. Keep test images out of that.")
    source = read_card(start) if start else None
    if source and named and named != source.network:
        raise InputError(f"The starting model is a {source.network}, but model is {named}.")
    named = source.network if source else named
    base = choice.base_recipe(given, settings, side=data.side, gpu=gpu, network=named)
    network = named or network_name(base.network, settings)
    code = source.code if source and not given.model else settings.network_code(network)

    wants_hub = base.name == "finetune" if given.pretrained is None else given.pretrained
    from_hub = wants_hub and not source and not bare
    if code and from_hub and given.pretrained:
        raise InputError(f"{network} is your own network, and has no pretrained weights.")
    from_hub = from_hub and not code
    mean, std = pretrained.normalisation(network, from_hub=from_hub)
    card = source or ModelCard(
        network=network, classes=(), preprocessing=Preprocessing(size=size, mean=mean, std=std)
    )
    if from_hub:
        bare = pretrained.fetch_pretrained(network)
    if bare:
        start = references.as_model_folder(bare[0], card, bare[1])
    recipe = choice.fit_recipe(
        base,
        given,
        network=network,
        classes=data.classes,
        images=data.counts["train"],
        gpu=gpu,
        has_start=start is not None,
    )
    if recipe.head_only and not start:
        raise InputError("head_only needs something to start from: pretrained, or weights.")
    card = ModelCard(
        network=network,
        code=code,
        small_stem=card.small_stem or (not start and "resnet" in network and size <= 64),
        classes=data.classes,
        preprocessing=replace(card.preprocessing, size=size, views=recipe.views),
    )
    if start or network not in OWN_NETWORKS:
        _try_out(card, start)
    return Plan(recipe=recipe, card=card, start=start, gpu=gpu)


def _try_out(card: ModelCard, start: Path | None) -> None:
    """Fail here, and not on a node that is being paid for."""
    import torch

    from pixkiln.model_zoo._networks import build_network, head_name
    from pixkiln.model_zoo._weights import start_from

    size = card.preprocessing.size
    try:
        network = build_network(card).eval()
        with torch.no_grad():
            logits = network(torch.zeros(1, 3, size, size))
    except InputError:
        raise
    except Exception as error:  # A site's own network may raise anything.
        raise InputError(f"{card.network} cannot take image_size {size}: {error}") from None
    if getattr(logits, "shape", None) != (1, len(card.classes)):
        raise InputError(
            f"{card.network} must give one row of {len(card.classes)} logits an image."
        )
    head_name(network)
    if start:
        start_from(network, card, start)
