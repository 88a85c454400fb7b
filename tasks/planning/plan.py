"""The model to make, and the weights that it starts from."""

import logging
from dataclasses import replace
from pathlib import Path

from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, TIMM_PREFIX, ModelCard, read_card, read_seen
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.model_zoo.networks.backbones import BACKBONES
from pixkiln.model_zoo.recipes import RECIPES, Recipe
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.config.specs import ModelSpec
from pixkiln.tasks.data.leakage import near_duplicates_of
from pixkiln.tasks.data.prepared import Dataset, split_digests
from pixkiln.tasks.evaluation.network_check import checked_network, digest_without_head
from pixkiln.tasks.jobs.lineage import has_trained_backbone, with_spared_images
from pixkiln.tasks.planning import pretrained
from pixkiln.tasks.planning.choice import SMALL_SIDE, RecipeChooser
from pixkiln.tasks.planning.detector import with_memory_bank
from pixkiln.tasks.planning.fitting import fit_recipe, unused_parameters
from pixkiln.tasks.planning.recall import check_target_classes, with_enough_held_out
from pixkiln.tasks.registry import state_dicts
from pixkiln.tasks.registry.state_dicts import WeightsFile

log = logging.getLogger(__name__)


def network_name(name: str, settings: Settings) -> str:
    """The name as a model stores it. Raises InputError if there is no such network."""
    is_backbone = name in BACKBONES and not name.startswith(TIMM_PREFIX)  # timm may be missing.
    if name in BUILT_IN_NETWORKS or is_backbone or settings.network_code(name):
        return name
    from pixkiln.model_zoo.networks.build import full_name  # Imports torch.

    return full_name(name)


def make_plan(
    chooser: RecipeChooser,
    data: Dataset,
    start: Path | None,
    *,
    gpu: bool,
    base: Recipe | None = None,
) -> TrainingPlan:
    """`start` is the model folder that the user named, or the champion's for a warm start.

    `base` takes the place of the chooser's recipe.
    """
    spec, settings = chooser.spec, chooser.settings
    check_target_classes(spec.recall_by_class, data)
    named_network = network_name(spec.model, settings) if spec.model else None
    base = base or chooser.base_recipe(data.side, gpu=gpu)

    if start:
        _check_has_test_images(start, data)
        start = with_spared_images(start, data)
    weights = _read_given_weights(spec.weights) if spec.weights and not start else None
    tutorial_card = state_dicts.tutorial_card(weights) if weights else None
    if weights and tutorial_card:  # Its shapes show which model it is, as a card would.
        start = state_dicts.as_model_folder(weights, tutorial_card)
        if spec.recipe == "auto":
            base = RECIPES["tutorial"]

    if start:
        start_card = read_card(start)
        if named_network and named_network != start_card.network:
            raise InputError(
                f"The starting model is a {start_card.network}, but model is {named_network}."
            )
        if base.name == "compact" and not named_network and start_card.network != base.network:
            raise InputError(
                f"The recipe compact needs a {base.network}, but the starting model is a "
                f"{start_card.network}. Leave out warm_start and weights."
            )
        code = settings.network_code(start_card.network) if spec.model else start_card.code
    else:
        network = named_network or network_name(base.network, settings)
        code = settings.network_code(network)
        from_hub = not weights and _wants_pretrained(base, spec, network, is_custom=bool(code))
        if from_hub:
            weights = pretrained.fetch_pretrained(network)
        elif weights and not code and pretrained.is_pinned_file(network, weights.path):
            from_hub = True
            weights = pretrained.with_own_names(network, weights)
        mean, std = pretrained.normalization(network, from_hub=from_hub)
        preprocessing = replace(data.preprocessing, mean=mean, std=std)
        start_card = ModelCard(network=network, classes=(), preprocessing=preprocessing)
        if weights:
            start = state_dicts.as_model_folder(weights, start_card)

    recipe = fit_recipe(
        base,
        spec,
        network=start_card.network,
        classes=data.classes,
        images=data.counts["train"],
        gpu=gpu,
        has_start=start is not None,
        has_time_to_fine_tune=chooser.has_time_to_fine_tune,
    )
    if recipe.head_only and not start:
        raise InputError("head_only needs pretrained weights. Set pretrained or weights.")
    if recipe.probe and not start:
        raise InputError("The probe needs pretrained weights. Set pretrained or weights.")
    unused = unused_parameters(recipe, spec)
    if unused:
        log.warning(
            f"A frozen probe trains no epochs, so these have no effect: {', '.join(unused)}. "
            "To fine-tune with them, set head_only to false."
        )
    card = _new_card(start_card, code, recipe, data, from_scratch=start is None)
    if spec.normal_class:
        card = with_memory_bank(card, data, start)
    backbone_digest = ""
    if start or card.network not in BUILT_IN_NETWORKS:
        network_with_weights = checked_network(card, start)
        if recipe.probe:
            backbone_digest = digest_without_head(network_with_weights, card)
    plan = TrainingPlan(
        recipe=recipe,
        card=card,
        start=start,
        gpu=gpu,
        backbone_digest=backbone_digest,
        backbone_was_trained=start is not None and has_trained_backbone(read_card(start)),
        time_limit_minutes=spec.time_limit_minutes,
    )
    if not spec.target_recall:
        return plan
    may_freeze = spec.recipe == "auto" and "head_only" not in spec.overrides
    return with_enough_held_out(plan, data, spec.recall_by_class, may_freeze=may_freeze)


def describe_plan(plan: TrainingPlan) -> str:
    """One sentence for the run's log."""
    recipe = plan.recipe
    network = f"{recipe.network} at {plan.card.preprocessing.size} px"
    if plan.card.bank_size:
        return f"A detector: a memory bank of {plan.card.bank_size:,} patches from {network}."
    if recipe.probe and recipe.head_only:
        return f"Recipe {recipe.name}: a head that is fitted to the features of {network}."
    length = "1 epoch" if recipe.epochs == 1 else f"{recipe.epochs:g} epochs"
    parts = [
        network,
        f"up to {length}" if plan.time_limit_minutes else length,
        f"batch {recipe.batch_size}",
        f"{recipe.optimizer} at {recipe.lr:g}",
    ]
    notes = {
        "after a head is fitted to its frozen features": recipe.probe,
        f"the first {recipe.frozen_blocks} blocks frozen": recipe.frozen_blocks,
        "only the head, on features computed once": recipe.head_only,
        "from given or pretrained weights": plan.start,
        "no horizontal flips": recipe.mirror == "never",
        "turned by any angle": recipe.rotation == 180,
        "classes balanced": recipe.balance,
        "with mixup and CutMix": recipe.mix,
        "weights averaged": recipe.average_decay,
    }
    parts += [note for note, applies in notes.items() if applies]
    return f"Recipe {recipe.name}: {', '.join(parts)}."


def _read_given_weights(reference: str) -> WeightsFile:
    weights = state_dicts.read_state_dict(state_dicts.check_weights_file(reference))
    log.warning(
        f"{weights.path} does not say what it was trained on. "
        "Make sure that it was not trained on your test images."
    )
    return weights


def _check_has_test_images(start: Path, data: Dataset) -> None:
    seen = read_seen(start)
    if not seen:
        return
    test_images = set(split_digests(data, "test"))
    if test_images <= seen | near_duplicates_of(seen, data):
        raise InputError(
            f"The starting model was trained on all {len(test_images):,} test images, or on their "
            "near-duplicates, so nothing could test the new one. Add new test images, or train "
            "without warm_start and weights."
        )


def _wants_pretrained(base: Recipe, spec: ModelSpec, network: str, *, is_custom: bool) -> bool:
    if spec.pretrained is None:
        return (base.name in ("finetune", "convnet") or base.probe) and not is_custom
    if spec.pretrained and is_custom:
        raise InputError(f"{network} is your own network, and has no pretrained weights.")
    return spec.pretrained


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
        multi_label=data.multi_label,
        preprocessing=replace(
            data.preprocessing,
            mean=start_card.preprocessing.mean,
            std=start_card.preprocessing.std,
            views=recipe.views,
        ),
    )
