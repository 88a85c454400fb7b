"""The entry point: the commands, and how errors become an exit status."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Literal

from cyclopts import App, CycloptsError, Parameter

from pixkiln.deployments._cli import (
    cluster,
    doctor,
    exporting,
    inspecting,
    jobs,
    models,
    offers,
    runs,
    stack,
)
from pixkiln.model_zoo._errors import InputError, PixkilnError

app = App(
    name="pixkiln",
    help="""From labelled images to a registered, regularly retrained classifier.

    Examples:
      pixkiln train --dataset ./tiles
      pixkiln predict new.jpg --model tiles
      pixkiln up --detach
    """,
    help_format="plaintext",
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


COMMANDS: tuple[Callable[..., object], ...] = (
    *(stack.up, stack.down, stack.deploy),
    *(runs.train, runs.evaluate, runs.predict, inspecting.inspect),
    *(models.promote, models.rollback, exporting.export, jobs.jobs),
    *(doctor.doctor, cluster.cluster, offers.offers, completion),
)
for _position, _command in enumerate(COMMANDS):
    app.command(_command, sort_key=_position)


class _Plain(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        lead = "Warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # To the stderr of the moment, which a progress bar replaces.
            print(lead + record.getMessage(), file=sys.stderr, flush=True)


def show_log() -> None:
    """pixkiln's own lines on stderr, in place of Prefect's account of each task."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    log = logging.getLogger("pixkiln")
    log.addHandler(_Plain())
    log.setLevel(logging.INFO)
    log.propagate = False


def main() -> int:
    show_log()
    atexit.register(gc.freeze)  # A last collection over torch's objects would take up to a second.
    try:
        return int(app(sys.argv[1:], exit_on_error=False, print_error=False) or 0)
    except (CycloptsError, PixkilnError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, CycloptsError | InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
