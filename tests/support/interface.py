"""The public interface, a line for each promise. Run this module to add new lines to the file."""

import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import yaml

from pixkiln import flows, model_zoo, tasks
from pixkiln.deployments._cli.app import COMMANDS
from pixkiln.model_zoo._card import BUILT_IN_NETWORKS
from pixkiln.model_zoo._recipes import RECIPES, Recipe
from pixkiln.tasks._config import settings
from pixkiln.tasks._config.targets import KINDS
from pixkiln.tasks._config.targets.hosts import Cluster
from pixkiln.tasks._datasets.sources.builtin import BUILT_IN
from pixkiln.tasks._inference.rows import COLUMNS
from pixkiln.tasks._models.gate import Comparison
from pixkiln.tasks._prefect.events import EventKind
from tests.support.reference import choices

ROOT = Path(__file__).parents[2]
FILE = ROOT / "tests/stored/interface.txt"


def arguments(title, function):
    """A new argument that has no default changes the first line, and so breaks a promise."""
    every = inspect.signature(function).parameters.values()
    yield f"{title} needs ({', '.join(p.name for p in every if p.default is p.empty)})"
    for position, p in enumerate(every):
        place = "by name" if p.kind is p.KEYWORD_ONLY else f"at {position}"
        default = "" if p.default is p.empty else f", by default {p.default!r}"
        yield f"{title} takes {p.name} {place}{default}"
        yield from (f"{title} takes {p.name} = {option}" for option in choices(p.annotation))


def keys(title, model):
    for name, field in model.model_fields.items():
        yield f"{title} has {name}{', required' * field.is_required()}"
        yield from (f"{title} has {name} = {option}" for option in choices(field.annotation))


def promises():
    for module in (flows, model_zoo, tasks):
        for name in module.__all__:
            thing, title = getattr(module, name), f"{module.__name__}.{name}"
            if is_dataclass(thing):
                yield from (f"{title} has {field.name}" for field in fields(thing))
            elif inspect.isclass(thing):
                yield title
            else:
                yield from arguments(title, getattr(thing, "fn", thing))
    for name, member in vars(model_zoo.Classifier).items():
        if not name.startswith("_"):
            yield f"Classifier.{name}"
            if not isinstance(member, property):
                yield from arguments(f"Classifier.{name}", getattr(model_zoo.Classifier, name))
    yield from (f"TrainResult.comparison has {field.name}" for field in fields(Comparison))
    for name in ("TrainParameters", "EvaluateParameters", "PredictParameters"):
        yield from keys(name, getattr(tasks, name))
    for command in COMMANDS:
        yield from arguments(f"command {command.__name__}", command)
    for spec in yaml.safe_load((ROOT / "deployments/prefect.yaml").read_text())["deployments"]:
        yield f"deployment {spec['name']} runs {spec['entrypoint']} on {spec['work_pool']['name']}"
    tables = settings.Settings, settings.DatasetSettings, settings.Limits, settings.JobSettings
    for model in (*tables, *KINDS.values(), Cluster):
        yield from keys(f"pixkiln.toml, {model.__name__},", model)
    for title, names in {
        "recipe": RECIPES,
        "recipe key": [field.name for field in fields(Recipe)],
        "network": BUILT_IN_NETWORKS,
        "dataset": BUILT_IN,
        "prediction column": [f"{n} {name}" for n, name in enumerate(COLUMNS)],
        "event": [f"pixkiln.model.{kind}" for kind in get_args(EventKind)],
    }.items():
        yield from (f"{title} {name}" for name in names)


def pinned():
    return set(FILE.read_text().splitlines()) if FILE.exists() else set()


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in sorted(pinned() | set(promises()))))
