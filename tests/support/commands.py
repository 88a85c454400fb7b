"""The `pixkiln` command in this process, which saves seconds of imports for each call."""

import io
import json
import os
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from contextvars import copy_context
from unittest import mock

import pixkiln.tasks.registry  # noqa: F401  Sets variables on import, which must outlast a call.
from pixkiln.deployments.cli import app, runs
from pixkiln.model_zoo.errors import PixkilnError


def run_command(*arguments, status=0, **environment):
    """Check the exit status, and return the output. It uses this process's PIXKILN_HOME."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch("sys.argv", ["pixkiln", *map(str, arguments)]),
        mock.patch.object(app, "show_log"),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        returncode = copy_context().run(app.main)
    assert returncode == status, f"status {returncode}\n{stdout.getvalue()}\n{stderr.getvalue()}"
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def parameters_from(*arguments):
    """The parameters that this command would give its flow. The flow is not started."""
    with mock.patch.object(runs, "run_flow", side_effect=PixkilnError) as run_flow:
        run_command(*arguments, status=1)
    return run_flow.call_args.args[1]


def command_json(*arguments, **options):
    return json.loads(run_command(*arguments, "--json", **options).stdout)
