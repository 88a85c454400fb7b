"""The entry point. It lists the commands, and turns errors into an exit status."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Literal

from cyclopts import App, CycloptsError, Parameter

from pixkiln.deployments.cli import (
    backups,
    inspecting,
    jobs,
    labels,
    models,
    monitoring,
    runs,
    serving,
    stack,
    targets,
)
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.runtime.failures import expected_failures, mask_passwords
from pixkiln.tasks.runtime.machine import collect_garbage_rarely

_EXIT_FAILURE = 1
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130

app = App(
    name="pixkiln",
    help="""From labelled images to a registered, regularly retrained classifier.

    Examples:
      pixkiln train --dataset ./tiles
      pixkiln predict new.jpg --model tiles
      pixkiln up --detach
    """,
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
    version=lambda: version("pixkiln"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the script that completes commands and flags in a shell.

    Example:
      pixkiln completion bash > ~/.local/share/bash-completion/completions/pixkiln
    """
    print(app.generate_completion(shell=shell))


# In the order in which `--help` shows them.
COMMANDS: tuple[Callable[..., object], ...] = (
    stack.up,
    stack.down,
    stack.deploy,
    stack.worker,
    runs.train,
    runs.tune,
    runs.evaluate,
    runs.compare,
    runs.predict,
    inspecting.inspect,
    runs.review,
    monitoring.status,
    models.models,
    models.promote,
    models.rollback,
    models.reproduce,
    models.export,
    serving.serve,
    jobs.jobs,
    backups.backup,
    backups.restore,
    targets.doctor,
    targets.cluster,
    targets.offers,
    completion,
)
for _position, _command in enumerate(COMMANDS):
    app.command(_command, sort_key=_position)
labels.labels.sort_key = COMMANDS.index(runs.review)
app.command(labels.labels)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces that stream."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        _print_on_stderr(prefix + record.getMessage())


def _print_on_stderr(text: str) -> None:
    with suppress(OSError):
        print(mask_passwords(text), file=sys.stderr, flush=True)


def show_log() -> None:
    """Print pixkiln's log on stderr, and hide Prefect's messages about each task."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    log = logging.getLogger("pixkiln")
    log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def main() -> int:
    """Run the command in `sys.argv`, and return the exit status."""
    show_log()
    collect_garbage_rarely()
    try:
        with expected_failures():
            status = app(sys.argv[1:], exit_on_error=False, print_error=False)
    except (CycloptsError, InputError) as error:
        _print_on_stderr(f"Error: {error}")
        return _EXIT_BAD_INPUT
    except PixkilnError as error:
        _print_on_stderr(f"Error: {error}")
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        _print_on_stderr("Interrupted.")
        return _EXIT_INTERRUPTED
    return 0 if status is None else int(status)
