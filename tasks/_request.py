"""Everything about a train run that can be checked before any data is read."""

from dataclasses import dataclass
from pathlib import Path

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.sources import check_dataset, default_name
from pixkiln.tasks._home import fingerprint
from pixkiln.tasks._launch.clore.launcher import check_can_rent
from pixkiln.tasks._launch.launcher import launcher_for
from pixkiln.tasks._models import references
from pixkiln.tasks._models.plan import network_name
from pixkiln.tasks._parameters import TrainParameters
from pixkiln.tasks._settings import Settings, load_settings
from pixkiln.tasks._storage.files import describe_file, local_path
from pixkiln.tasks._targets import Target
from pixkiln.tasks._targets.clore import RUN_KEYS, CloreTarget
from pixkiln.tasks._tracking.address import tracking_uri

# These decide neither the model nor its promotion. The data's digest covers those that select it.
_NOT_SETTINGS = {
    *("dataset", "include", "exclude", "group_by", "max_skipped", "name", "output"),
    *("skip_unchanged", "min_new_images", "target", "processes", "accumulation"),
    *("job_id", "fresh", "checkpoint_seconds", "checkpoint_epochs", "log_every"),
    *("nodes", "strategy", "zero_stage", "dry_run", "wandb_project", *RUN_KEYS),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """A train run's parameters, checked."""

    given: TrainParameters
    name: str
    settings: Settings
    target: Target
    start: Path | None
    """The model folder to start from, if the user named one or asked for a warm start."""
    settings_digest: str


def check_request(given: TrainParameters) -> Request:
    settings = load_settings()
    settings.trust_networks()
    target = _target(given, settings)
    launcher_for(target).count_nodes(given.nodes)
    if given.recipe != "auto":
        settings.recipe(given.recipe)
    check_dataset(given.dataset)
    if given.output:
        references.check_model_target(local_path(given.output) / "model")
    weights_stamp, start = None, None
    if given.weights and references.is_weights_file(given.weights):
        weights_stamp = describe_file(str(references.check_weights_file(given.weights)), "").stamp
    tracking_uri()
    if given.model and not given.skip_unchanged:  # A skipped run must not pay for importing torch.
        network_name(given.model, settings)

    from pixkiln.tasks._tracking import connection, registry

    connection.check_reachable()
    name = given.name or default_name(given.dataset)
    if given.weights and weights_stamp is None:
        start = references.resolve_model(given.weights).folder
    elif given.warm_start and (champion := registry.find(name, "champion")):
        start = registry.model_folder(champion)
    chosen = given.model_dump(exclude=_NOT_SETTINGS, exclude_defaults=True)
    recipe = settings.recipes.get(given.recipe)
    code = settings.network_code(given.model or (recipe or {}).get("network"))
    digest = fingerprint(chosen, recipe, weights_stamp, code)
    return Request(
        given=given,
        name=name,
        settings=settings,
        target=target,
        start=start,
        settings_digest=digest,
    )


def _target(given: TrainParameters, settings: Settings) -> Target:
    target = settings.target(given.target)
    asked = given.model_dump(include=RUN_KEYS, exclude_none=True)
    if isinstance(target, CloreTarget):
        target = target.for_run(asked)
        if not given.dry_run:
            check_can_rent(target)
    elif keys := [key for key in asked if asked[key]]:
        raise InputError(f'{keys[0]} is for renting, but "{given.target}" is not a Clore target.')
    return target
