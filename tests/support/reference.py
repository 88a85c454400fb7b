"""docs/reference.md, made from the definitions in the code. Run this module to write it."""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

from pixkiln import flows, model_zoo, tasks
from pixkiln.deployments._cli.app import COMMANDS
from pixkiln.model_zoo._recipes import Recipe
from pixkiln.tasks._config import parameters, settings
from pixkiln.tasks._config.targets import base, clore, hosts, kubernetes

PAGE = Path(__file__).parents[2] / "docs/reference.md"
OPENING = """# Reference

<!-- Written by `python -m tests.support.reference`. -->

A flag is its flow parameter with dashes. `--json` prints one object on stdout, and all else goes to
stderr. Metrics are fractions. The exit status is 0 when done (also for a rejected model and a skipped
run), 1 on failure and 2 for bad input. `train --config FILE` takes the same parameters from JSON,
TOML or YAML."""  # noqa: E501
SETTINGS = """## pixkiln.toml

The worker reads the file that `PIXKILN_CONFIG` names, or else `pixkiln.toml` in `PIXKILN_HOME`.

```toml
[datasets.cifar10]
mirrors = ["s3://mirror/cifar"]

[recipes.long]
base = "resnet"
epochs = 200
```"""
PIXELS = """The variable `PIXKILN_MAX_PIXELS` limits one image, to 300 million pixels by default. It is no
setting, because a served model reads no `pixkiln.toml`."""  # noqa: E501

TARGETS = {
    "Any target": base.AnyTarget,
    "Any remote target": base.RemoteTarget,
    "SSH, Slurm and Clore targets": base.ShellTarget,
    "SSH targets": hosts.SshTarget,
    "Slurm targets": hosts.SlurmTarget,
    "Kubernetes targets": kubernetes.KubernetesTarget,
    "Clore targets": clore.CloreTarget,
    "Clusters": hosts.Cluster,
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return () if get_origin(annotation) is dict else sum(map(choices, get_args(annotation)), ())


def split_rows(model, prefix=""):
    for name, field in model.model_fields.items():
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            text = " ".join(field.description.split())
            if options := choices(field.annotation):
                text += f" One of {', '.join(f'`{option}`' for option in options)}."
            yield f"`{prefix}{name}`", "" if field.default in (None, {}, []) else default, text


def summary(thing):
    function = getattr(thing, "fn", thing)
    text = " ".join(inspect.getdoc(function).partition("\n\n")[0].split())
    if is_dataclass(thing):
        text += f" Fields: {', '.join(f'`{field.name}`' for field in fields(thing))}."
    return text


def page():
    commands = ((f"`{command.__name__}`", summary(command)) for command in COMMANDS)
    blocks = [OPENING, "## Commands", table(("Command", "Does"), commands)]
    for name, model in vars(parameters).items():
        if name.endswith("Parameters") and name != "Parameters":
            blocks.append(f"## {name.removesuffix('Parameters').lower()}")
            blocks.append(table(("Parameter", "Default", "Meaning"), split_rows(model)))
    tables = {
        "": settings.Settings,
        "datasets.NAME.": settings.DatasetSettings,
        "limits.": settings.Limits,
        "jobs.": settings.JobSettings,
    }
    keys = (row for prefix, model in tables.items() for row in split_rows(model, prefix))
    recipe = ", ".join(f"`{field.name}`" for field in fields(Recipe) if field.name != "name")
    blocks += [SETTINGS, table(("Key", "Default", "Meaning"), keys)]
    blocks += [f"A recipe's keys are {recipe}.", PIXELS]
    for title, model in TARGETS.items():
        own = (row for row in split_rows(model) if row[0][1:-1] in model.__annotations__)
        blocks += [f"### {title}", table(("Key", "Default", "Meaning"), own)]
    blocks.append("## Python")
    blocks.append("These names are public, and nothing else is.")
    for module in (flows, model_zoo, tasks):
        names = ((f"`{name}`", summary(getattr(module, name))) for name in module.__all__)
        blocks.append(table((f"`{module.__name__}`", ""), names))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
