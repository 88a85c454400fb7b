"""Lists the public interface, with one line for each promise.

`python -m tests.support.interface` adds new lines to tests/stored/interface.txt. It removes none.

A line spells things as users type them. The only private name allowed is a deployment's entry
point, because Prefect servers have stored it.
"""

import inspect
from dataclasses import fields, is_dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import get_args

import yaml
from prefect.flows import load_flow_from_entrypoint

from pixkiln import flows, model_zoo, tasks
from pixkiln.deployments.cli.app import app
from pixkiln.model_zoo.card import BUILT_IN_NETWORKS
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.config.targets import KINDS
from pixkiln.tasks.config.targets.hosts import Cluster
from pixkiln.tasks.data.formats.builtin import BUILT_IN
from pixkiln.tasks.evaluation.gate import Comparison
from pixkiln.tasks.orchestration.runs import EventKind
from pixkiln.tasks.prediction.rows import COLUMNS
from tests.support.reference import SETTINGS_TABLES, choices, commands, recipe_keys

ROOT = Path(__file__).parents[2]
FILE = ROOT / "tests/stored/interface.txt"

# The fields that docs/extending.md calls public. The classes that hold them are private.
DATASET_FIELDS = ["classes", "counts", "digest"]
SCORE_FIELDS = [f.name for f in fields(flows.EvaluateResult) if f.name != "model_version"]
TASK_RESULT_FIELDS = {
    "prepare_dataset": DATASET_FIELDS,
    "prepare_test_images": DATASET_FIELDS,
    "train_model": ["folder", "validation", "train_seconds", "mlflow_run_id"],
    "score_model": SCORE_FIELDS,
    "register_model": ["name", "number", "uri"],
    "promote_model": ["promoted", "reason"],
    "resolve_model": ["folder", "version"],
}


def promises():
    yield from _python_names()
    yield from _classifier_members()
    yield from _task_results()
    yield from _commands()
    yield from _deployments()
    yield from _settings()
    yield from _built_in_names()


def pinned():
    return set(FILE.read_text().splitlines())


def _python_names():
    for module in (flows, model_zoo, tasks):
        for name in module.__all__:
            value = getattr(module, name)
            title = f"{module.__name__}.{name}"
            if is_dataclass(value):
                yield from _dataclass_fields(title, value)
            elif inspect.isclass(value):
                yield title
            elif module is tasks:
                yield title
                yield from _task_arguments(title, getattr(value, "fn", value))
            else:
                yield from _function_arguments(title, getattr(value, "fn", value))
    yield from _dataclass_fields("TrainResult.comparison", Comparison)
    for name in ("TrainParameters", "EvaluateParameters", "PredictParameters"):
        yield from _model_keys(name, getattr(tasks, name))


def _classifier_members():
    for name, member in vars(model_zoo.Classifier).items():
        if name.startswith("_"):
            continue
        title = f"Classifier.{name}"
        yield title
        if not isinstance(member, property):
            yield from _function_arguments(title, getattr(model_zoo.Classifier, name))


def _task_results():
    """A field that the task's return type has lost gives no line, and so breaks its promise."""
    for task, public_fields in TASK_RESULT_FIELDS.items():
        result_type = inspect.signature(getattr(tasks, task).fn).return_annotation
        attributes = {field.name for field in fields(result_type)} | set(dir(result_type))
        for name in public_fields:
            if name in attributes:
                yield f"pixkiln.tasks.{task} returns a result that has {name}"


def _commands():
    for name in commands():
        title = f"command pixkiln {name}"
        parser = reduce(getitem, name.split(), app)
        arguments = parser.assemble_argument_collection(default_parameter=app.default_parameter)
        required = [argument.name for argument in arguments if argument.required]
        yield f"{title} needs ({', '.join(required)})"
        for argument in arguments:
            yield from _command_argument(title, argument)


def _command_argument(title, argument):
    """An argument is a flag such as --epochs, a positional argument such as NAME, or both."""
    name, *other_names = argument.names
    yield f"{title} takes {name}{_default(argument.field_info.default)}"
    if argument.index is not None:
        yield f"{title} takes {name} as argument {argument.index + 1}"
    for other_name in other_names:
        yield f"{title} takes {other_name}"
    for choice in choices(argument.hint):
        yield f"{title} takes {name} = {choice}"


def _deployments():
    document = yaml.safe_load((ROOT / "deployments/prefect.yaml").read_text())
    for spec in document["deployments"]:
        flow = load_flow_from_entrypoint(spec["entrypoint"], use_placeholder_flow=False)
        pool = spec["work_pool"]["name"]
        yield f"deployment {flow.name}/{spec['name']} runs {spec['entrypoint']} on {pool}"


def _settings():
    yield from _model_keys("pixkiln.toml", Settings)
    for table, model in SETTINGS_TABLES.items():
        yield from _model_keys(f"pixkiln.toml [{table}]", model)
    yield from _model_keys("pixkiln.toml [clusters.NAME]", Cluster)
    for kind, model in KINDS.items():
        title = f"pixkiln.toml [targets.NAME] kind {kind}"
        yield title
        yield from _model_keys(title, model, skip={"kind"})
    yield "pixkiln.toml [recipes.NAME] has base, required"
    for key in recipe_keys():
        yield f"pixkiln.toml [recipes.NAME] has {key}"


def _built_in_names():
    for recipe in RECIPES:
        yield f"recipe {recipe}"
    for network in BUILT_IN_NETWORKS:
        yield f"network {network}"
    for dataset in BUILT_IN:
        yield f"dataset {dataset}"
    for position, column in enumerate(COLUMNS):
        yield f"prediction column {position} {column}"
    for kind in get_args(EventKind):
        yield f"event pixkiln.model.{kind}"


def _function_arguments(title, function):
    """A new argument without a default changes the first line, and so breaks a promise."""
    parameters = inspect.signature(function).parameters.values()
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{title} needs ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        place = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
        yield f"{title} takes {parameter.name} {place}{_default(parameter.default)}"
        for choice in choices(parameter.annotation):
            yield f"{title} takes {parameter.name} = {choice}"


def _task_arguments(title, function):
    """Flows pass these by position. A new one must come last, and have a default."""
    parameters = inspect.signature(function).parameters.values()
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{title} needs ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty:
            place = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
            yield f"{title} takes {parameter.name} {place}"


def _default(value):
    return "" if value is inspect.Parameter.empty else f", by default {value!r}"


def _dataclass_fields(title, dataclass):
    for field in fields(dataclass):
        yield f"{title} has {field.name}"


def _model_keys(title, model, skip=()):
    for name, field in model.model_fields.items():
        if name in skip:
            continue
        required = ", required" if field.is_required() else ""
        yield f"{title} has {name}{required}"
        for choice in choices(field.annotation):
            yield f"{title} has {name} = {choice}"


if __name__ == "__main__":
    lines = sorted(pinned() | set(promises()))
    FILE.write_text("".join(f"{line}\n" for line in lines))
