"""The model to make, and the weights that it starts from."""

import logging
from dataclasses import replace
from pathlib import Path

from pixkiln.model_zoo._card import BUILT_IN_NETWORKS, ModelCard, read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._job import TrainingPlan
from pixkiln.model_zoo._recipes import RECIPES, Recipe
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.settings import Settings
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._models import pretrained, state_dicts
from pixkiln.tasks._models.choice import SMALL_SIDE, RecipeChooser
from pixkiln.tasks._models.fitting import fit_recipe
from pixkiln.tasks._models.state_dicts import WeightsFile

log = logging.getLogger(__name__)


def network_name(name: str, settings: Settings) -> str:
    """The name as a model stores it. Raises InputError if there is no such network."""
    if name in BUILT_IN_NETWORKS or settings.network_code(name):
        return name
    from pixkiln.model_zoo._networks.build import full_name  # Imports torch.

    return full_name(name)


def make_plan(
    chooser: RecipeChooser, data: Dataset, start: Path | None, *, gpu: bool
) -> TrainingPlan:
    """`start` is the model folder that the user named, or the champion's for a warm start."""
    params, settings = chooser.params, chooser.settings
    named_network = network_name(params.model, settings) if params.model else None
    base = chooser.base_recipe(data.side, gpu=gpu)

    weights = _read_given_weights(params.weights) if params.weights and not start else None
    tutorial_card = state_dicts.tutorial_card(weights) if weights else None
    if weights and tutorial_card:  # Its shapes show which model it is, as a card would.
        start = state_dicts.as_model_folder(weights, tutorial_card)
        if params.recipe == "auto":
            base = RECIPES["tutorial"]

    if start:
        start_card = read_card(start)
        if named_network and named_network != start_card.network:
            raise InputError(
                f"The starting model is a {start_card.network}, but model is {named_network}."
            )
        code = settings.network_code(start_card.network) if params.model else start_card.code
    else:
        network = named_network or network_name(base.network, settings)
        code = settings.network_code(network)
        from_hub = not weights and _wants_pretrained(base, params, network, is_custom=bool(code))
        mean, std = pretrained.normalization(network, from_hub=from_hub)
        preprocessing = replace(data.preprocessing, mean=mean, std=std)
        start_card = ModelCard(network=network, classes=(), preprocessing=preprocessing)
        if from_hub:
            weights = pretrained.fetch_pretrained(network)
        if weights:
            start = state_dicts.as_model_folder(weights, start_card)

    recipe = fit_recipe(
        base,
        params,
        network=start_card.network,
        classes=data.classes,
        images=data.counts["train"],
        gpu=gpu,
        has_start=start is not None,
    )
    if recipe.head_only and not start:
        raise InputError("head_only needs something to start from: pretrained, or weights.")
    card = _new_card(start_card, code, recipe, data, from_scratch=start is None)
    if start or card.network not in BUILT_IN_NETWORKS:
        _check_network(card, start)
    return TrainingPlan(recipe=recipe, card=card, start=start, gpu=gpu)


def describe_plan(plan: TrainingPlan) -> str:
    """One sentence for the run's log."""
    recipe = plan.recipe
    parts = [
        f"{recipe.network} at {plan.card.preprocessing.size} px",
        f"{recipe.epochs:g} epochs",
        f"batch {recipe.batch_size}",
        f"{recipe.optimizer} at {recipe.lr:g}",
    ]
    notes = {
        "only the head, on features computed once": recipe.head_only,
        "from given or pretrained weights": plan.start,
        "no horizontal flips": recipe.mirror == "never",
        "classes balanced": recipe.balance,
        "with mixup and CutMix": recipe.mix,
        "weights averaged": recipe.average_decay,
    }
    parts += [note for note, applies in notes.items() if applies]
    return f"Recipe {recipe.name}: {', '.join(parts)}."


def _read_given_weights(reference: str) -> WeightsFile:
    weights = state_dicts.read_state_dict(state_dicts.check_weights_file(reference))
    log.warning(
        f"{weights.path} does not say what it was trained on. Keep test images out of that."
    )
    return weights


def _wants_pretrained(
    base: Recipe, params: TrainParameters, network: str, *, is_custom: bool
) -> bool:
    if params.pretrained is None:
        return base.name == "finetune" and not is_custom
    if params.pretrained and is_custom:
        raise InputError(f"{network} is your own network, and has no pretrained weights.")
    return params.pretrained


def _new_card(
    start_card: ModelCard, code: str, recipe: Recipe, data: Dataset, *, from_scratch: bool
) -> ModelCard:
    size = data.preprocessing.size
    is_new_small_resnet = from_scratch and "resnet" in start_card.network and size <= SMALL_SIDE
    return ModelCard(
        network=start_card.network,
        code=code,
        small_stem=start_card.small_stem or is_new_small_resnet,
        classes=data.classes,
        preprocessing=replace(
            data.preprocessing,
            mean=start_card.preprocessing.mean,
            std=start_card.preprocessing.std,
            views=recipe.views,
        ),
    )


def _check_network(card: ModelCard, start: Path | None) -> None:
    """Build the network and run one image, so that it fails here and not on a paid node."""
    import torch

    from pixkiln.model_zoo._networks.build import build_network, head_name, image_size_hint
    from pixkiln.model_zoo._weights import load_start_weights

    size = card.preprocessing.size
    try:
        network = build_network(card).eval()
        with torch.no_grad():
            logits = network(torch.zeros(1, 3, size, size))
    except InputError:
        raise
    except Exception as error:  # A custom network may raise anything.
        problem = f"{card.network} cannot take image_size {size}: {str(error).rstrip('.')}."
        raise InputError(problem + image_size_hint(card)) from None
    classes = len(card.classes)
    if getattr(logits, "shape", None) != (1, classes):
        raise InputError(f"{card.network} must give one row of {classes} logits an image.")
    head_name(network)
    if start:
        load_start_weights(network, card, start)
