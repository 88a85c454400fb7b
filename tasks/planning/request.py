"""Everything about a train run that can be checked before any data is read."""

import math
import time
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.images.decoder import max_pixels
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks.config.deepspeed import read_deepspeed_config
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Settings, load_settings
from pixkiln.tasks.config.targets import Target
from pixkiln.tasks.config.targets.clore import RUN_KEYS
from pixkiln.tasks.data.formats.fetch import CheckedDataset, check_dataset, default_name
from pixkiln.tasks.jobs.backends.launchers import launcher_for
from pixkiln.tasks.jobs.launcher import Launcher
from pixkiln.tasks.labels.store import History
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.naming import NameFinder
from pixkiln.tasks.planning.plan import network_name
from pixkiln.tasks.planning.selection import Selection
from pixkiln.tasks.registry import connection, references, state_dicts
from pixkiln.tasks.registry.address import registry_uri, tracking_uri
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.outputs import check_train_output
from pixkiln.tasks.storage.store import describe_file


@dataclass(frozen=True, kw_only=True)
class Request:
    """A train run's checked parameters, and all that follows from them."""

    params: TrainParameters
    name: str
    dataset: CheckedDataset
    settings: Settings
    target: Target
    launcher: Launcher
    recipes: RecipeChooser
    start: Path | None
    """The model folder to start from, if the user named one or asked for a warm start."""
    settings_digest: str
    start_time: float
    """When the run began, by `time.monotonic`."""
    search_run_id: str | None = None
    """For a job of a search: the MLflow run under which its own is nested."""
    name_finder: NameFinder | None = None
    """None if the user gave the name."""
    labels: History = field(default_factory=History)
    """The model's label store when the run began. Labels that come later wait for the next run."""
    selection: Selection | None = None
    """If `auto` may try candidates: what it has found so far."""

    @property
    def budget(self) -> float:
        """In US dollars. Only a rented target has a limit."""
        return getattr(self.target, "budget", None) or math.inf

    def with_recipe(self, recipe: Recipe) -> "Request":
        """For a recipe that `auto` has chosen, or tries."""
        spec = replace(self.recipes.spec, recipe=recipe.name)
        return replace(self, recipes=RecipeChooser(spec, self.settings, recipe=recipe))

    def with_budget(self, budget: float) -> "Request":
        """For one of several jobs that share the run's budget."""
        if budget == math.inf:
            return self
        target = self.target.model_copy(update={"budget": max(budget, 1e-9)})
        return replace(self, target=target, launcher=launcher_for(target))

    @property
    def parameters_digest(self) -> str:
        """A job stores this, so that a run with the same parameters finds it again.

        A run with `fresh` that was stopped goes on under the same command without it.
        """
        return fingerprint(self.params.model_dump(exclude={"fresh"}, exclude_defaults=True))

    @property
    def registry(self) -> Registry:
        return Registry(self.settings.jobs.outage_seconds)

    @property
    def runs(self) -> Runs:
        return Runs(self.settings.jobs.outage_seconds)


prechecked: ContextVar[Request | None] = ContextVar("prechecked", default=None)
"""The command line checks a request before it starts the flow, and hands it on here."""


def check_request(params: TrainParameters, typed_dataset: str | None = None) -> Request:
    """`typed_dataset` is the dataset before its path was made absolute, for error messages."""
    start_time = time.monotonic()
    settings = load_settings()
    settings.trust_networks()
    max_pixels()

    rental_overrides = params.model_dump(include=RUN_KEYS, exclude_none=True)
    target = settings.target(params.target).for_run(params.target, rental_overrides)
    launcher = launcher_for(target)
    if not params.dry_run:
        launcher.check_ready()
    launcher.count_nodes(params.nodes)
    resolved = read_deepspeed_config(params).params

    if params.recipe != "auto":
        settings.recipe(params.recipe)
    dataset = check_dataset(typed_dataset or params.dataset)
    if params.output:
        check_train_output(local_path(params.output))
    weights_stamp = _weights_file_stamp(params)
    tracking_uri()
    registry_uri()
    # This imports torch, which a run that ends as Skipped should not wait for.
    if params.model and not params.skip_unchanged:
        network_name(params.model, settings)

    connection.check_reachable()
    name = params.name or default_name(params.dataset)
    start = None if weights_stamp else _start_model(params, name)
    start_card = read_card(start) if start else None
    return Request(
        params=params,
        name=name,
        dataset=dataset,
        settings=settings,
        target=target,
        launcher=launcher,
        recipes=RecipeChooser(
            resolved.model_spec(),
            settings,
            start_card,
            has_gpu=lambda: launcher.gpus > 0,
            dataset=params.dataset,
        ),
        start_time=start_time,
        start=start,
        settings_digest=_settings_digest(resolved, settings, weights_stamp),
    )


def _weights_file_stamp(params: TrainParameters) -> str | None:
    """None unless `weights` names a state dict. It can also name a model."""
    if not params.weights or not state_dicts.is_weights_file(params.weights):
        return None
    path = state_dicts.check_weights_file(params.weights)
    return describe_file(str(path), "").stamp


def _start_model(params: TrainParameters, name: str) -> Path | None:
    if params.weights:
        return references.resolve_model(params.weights).folder
    registry = Registry()
    champion = registry.find(name, "champion") if params.warm_start else None
    return registry.model_folder(champion) if champion else None


def _settings_digest(params: TrainParameters, settings: Settings, weights_stamp: str | None) -> str:
    """Registered versions store this, so the same settings must always give the same digest."""
    site_recipe = settings.recipes.get(params.recipe)
    network = params.model or (site_recipe or {}).get("network")
    return fingerprint(
        params.deciding_values(), site_recipe, weights_stamp, settings.network_code(network)
    )
