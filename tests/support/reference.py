"""Generates docs/reference.md from the definitions in the code. Run this module to write it."""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

from pixkiln import flows, model_zoo, tasks
from pixkiln.deployments.cli import labels
from pixkiln.deployments.cli.app import COMMANDS
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks.config import analysis_parameters, label_parameters, parameters, settings
from pixkiln.tasks.config.targets import base, clore, hosts, kubernetes, ray

PAGE = Path(__file__).parents[2] / "docs/reference.md"
INTRODUCTION = """# Reference

<!-- Written by `python -m tests.support.reference`. -->

A flag is its flow parameter with dashes. `--json` prints one object on stdout, and all else goes to
stderr. Metrics are fractions. The exit status is 0 when done (also for a rejected model and a skipped
run), 1 on failure and 2 for bad input. `train --config FILE` takes the same parameters from JSON,
TOML or YAML."""  # noqa: E501
SETTINGS_INTRODUCTION = """## pixkiln.toml

The worker reads the file that `PIXKILN_CONFIG` names, or else `pixkiln.toml` in `PIXKILN_HOME`.
[Extending](extending.md#recipe-keys) lists a recipe's keys."""
MAX_PIXELS_NOTE = """The variable `PIXKILN_MAX_PIXELS` limits one image, to 300 million pixels by default, or 100
million in `serve`. It is no setting, because MLflow's server reads no `pixkiln.toml`."""  # noqa: E501

PARAMETER_HEADER = ("Parameter", "Default", "Meaning")
SETTINGS_TABLES = {
    "datasets.NAME": settings.DatasetSettings,
    "limits": settings.Limits,
    "jobs": settings.JobSettings,
    "label_studio": settings.LabelStudioSettings,
    "serve": settings.ServeSettings,
}
TARGET_SECTIONS = {
    "Any target": base.AnyTarget,
    "Any remote target": base.RemoteTarget,
    "SSH, Slurm and Clore targets": base.ShellTarget,
    "SSH targets": hosts.SshTarget,
    "Slurm targets": hosts.SlurmTarget,
    "Kubernetes targets": kubernetes.KubernetesTarget,
    "Clore targets": clore.CloreTarget,
    "Ray targets": ray.RayTarget,
    "Clusters": hosts.Cluster,
}


def page():
    blocks = [
        INTRODUCTION,
        *_command_section(),
        *_parameter_sections(),
        *_settings_section(),
        *_target_sections(),
        *_python_section(),
    ]
    return "\n\n".join(blocks) + "\n"


def choices(annotation):
    """The values of each Literal in an annotation, apart from those inside a dict."""
    origin = get_origin(annotation)
    if origin is Literal:
        return list(get_args(annotation))
    if origin is dict:
        return []
    return [choice for member in get_args(annotation) for choice in choices(member)]


def recipe_keys():
    """What a [recipes.NAME] table can change. A recipe's name comes from the table's `base`."""
    return [field.name for field in fields(Recipe) if field.name != "name"]


def commands():
    """Each command's function, by the words that users type."""
    named = {command.__name__: command for command in COMMANDS}
    return named | {f"labels {command.__name__}": command for command in labels.COMMANDS}


def _command_section():
    rows = [(f"`{name}`", _summary(command)) for name, command in commands().items()]
    return ["## Commands", _table(("Command", "Does"), rows)]


def _parameter_models():
    """Each command's parameters, by the words that users type."""
    found = {}
    for name, model in (vars(parameters) | vars(analysis_parameters)).items():
        if name.endswith("Parameters") and name != "Parameters":
            found[name.removesuffix("Parameters").lower()] = model
    for name, model in vars(label_parameters).items():
        if name.endswith("LabelsParameters"):
            found[f"labels {name.removesuffix('LabelsParameters').lower()}"] = model
    return found


def _parameter_sections():
    """A row that several commands share stands once."""
    rows = {name: _field_rows(model.model_fields) for name, model in _parameter_models().items()}
    shared = [row for row in rows["inspect"] if row in rows["evaluate"]]
    readers = [name for name in rows if set(shared[1:]) <= set(rows[name])]
    yield "## Datasets"
    yield f"These are parameters of {_code_list(readers)}."
    yield _table(PARAMETER_HEADER, shared)

    rows["tune"] = [row for row in rows["tune"] if row not in rows["train"]]
    for name in readers:
        rows[name] = [row for row in rows[name] if row not in shared]
    for name in ("train", "tune", "predict"):
        yield f"## {name}"
        if name == "tune":
            yield "It takes the parameters of [train](#train), and these."
        yield _table(PARAMETER_HEADER, rows.pop(name))

    yield "## Other commands"
    yield _table(("Command", *PARAMETER_HEADER), _rows_by_command(rows, shared))


def _rows_by_command(rows, shared):
    for command, own in rows.items():
        cells = [row for row in own if row not in shared]
        if repeated := [row[0] for row in own if row in shared]:
            cells.append((", ".join(repeated), "", "As for [datasets](#datasets)."))
        for position, row in enumerate(cells):
            yield ("" if position else f"`{command}`", *row)


def _settings_section():
    rows = _field_rows(settings.Settings.model_fields)
    for table, model in SETTINGS_TABLES.items():
        rows += _field_rows(model.model_fields, prefix=f"{table}.")
    return [
        SETTINGS_INTRODUCTION,
        _table(("Key", "Default", "Meaning"), rows),
        MAX_PIXELS_NOTE,
    ]


def _target_sections():
    """Each section lists only the keys that its class adds to those that it inherits."""
    for title, model in TARGET_SECTIONS.items():
        declared = inspect.get_annotations(model)
        own_fields = {name: field for name, field in model.model_fields.items() if name in declared}
        yield f"### {title}"
        yield _table(("Key", "Default", "Meaning"), _field_rows(own_fields))


def _python_section():
    yield "## Python"
    yield "These names are public, and nothing else is."
    for module in (flows, model_zoo, tasks):
        rows = [(f"`{name}`", _summary(getattr(module, name))) for name in module.__all__]
        yield _table((f"`{module.__name__}`", ""), rows)


def _field_rows(model_fields, prefix=""):
    """One table row for each pydantic field that has a docstring."""
    rows = []
    for name, field in model_fields.items():
        if not field.description:
            continue
        meaning = _one_line(field.description)
        allowed = choices(field.annotation)
        if allowed:
            meaning += f" One of {_code_list(allowed)}."
        rows.append((f"`{prefix}{name}`", _default_cell(field), meaning))
    return rows


def _default_cell(field):
    if field.is_required():
        return "required"
    if not isinstance(field.default, bool | int | float) and not field.default:
        return ""
    return f"`{json.dumps(field.default)}`"


def _summary(value):
    """The first paragraph of the docstring of a function, Prefect task, flow or class."""
    docstring = inspect.getdoc(getattr(value, "fn", value))
    summary = _one_line(docstring.partition("\n\n")[0])
    if is_dataclass(value):
        names = [field.name for field in fields(value)]
        base = value.__base__
        if base.__name__ in flows.__all__:
            own = _code_list(names[len(fields(base)) :])
            return f"{summary} Fields: those of `{base.__name__}`, and {own}."
        summary += f" Fields: {_code_list(names)}."
    return summary


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    escaped = [[cell.replace("|", "\\|") for cell in cells] for cells in lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in escaped)


def _code_list(names):
    return ", ".join(f"`{name}`" for name in names)


def _one_line(text):
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page())
