"""Writing a train run's parameters as the command that repeats it."""

import shlex

from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.runtime.failures import mask_passwords

# With these, the command would skip, return the old job's result or replace its output.
_LEFT_OUT = {"job_id", "fresh", "output", "skip_unchanged", "min_new_images"}
_MAX_LENGTH = 5000  # Older MLflow servers refuse a longer tag.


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
