"""Writing a train run's parameters as the command that repeats it, or as lines of models.toml."""

import json
import re
import shlex

from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.runtime.failures import mask_passwords

# With these, the command would skip, return the old job's result or replace its output.
_LEFT_OUT = {"job_id", "fresh", "output", "skip_unchanged", "min_new_images"}
_MAX_LENGTH = 5000  # Older MLflow servers refuse a longer tag.
LR_SCHEDULE_KEY = "lr_schedule"
"""The parameter `schedule` in models.toml, where that key says when a model is retrained."""


def train_command(params: TrainParameters) -> str:
    """It has no password in it. It is empty if it would be too long to store."""
    values = {"dataset": params.dataset}
    values |= params.model_dump(exclude=_LEFT_OUT, exclude_defaults=True)
    words = ["pixkiln", "train"]
    for name, value in values.items():
        words += _flag_words(name.replace("_", "-"), value)
    command = shlex.join(mask_passwords(word) for word in words)
    return command if len(command) <= _MAX_LENGTH else ""


def _flag_words(flag: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list):
        return [word for item in value for word in _flag_words(flag, item)]
    if isinstance(value, tuple):
        return [f"--{flag}", *map(str, value)]
    if str(value).startswith("-"):
        return [f"--{flag}={value}"]
    return [f"--{flag}", str(value)]


def model_table(name: str, params: TrainParameters) -> str:
    """The table of models.toml that trains a model as these parameters do. It has no password."""
    left_out = _LEFT_OUT | {"name", "no_promote", "dry_run"}
    values = {"dataset": params.dataset} | params.model_dump(
        exclude=left_out, exclude_defaults=True
    )
    lines = [f"[models.{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else toml_value(name)}]"]
    for key, value in values.items():
        lines.append(f"{LR_SCHEDULE_KEY if key == 'schedule' else key} = {toml_value(value)}")
    return mask_passwords("\n".join(lines))


def toml_value(value: object) -> str:
    """Strings, numbers, booleans and lists of them are written as in JSON."""
    if isinstance(value, dict):
        pairs = (f"{toml_value(key)} = {toml_value(each)}" for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False)
