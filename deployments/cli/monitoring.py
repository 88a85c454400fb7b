"""The command that says whether the models are healthy."""

import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from typing import Any

from pixkiln.deployments.cli.options import Json, flags_from, format_columns, show
from pixkiln.tasks.config.analysis_parameters import StatusParameters
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.runtime.home import prefect_database


@flags_from(StatusParameters)
def status(*, json: Json = False, **values: Any) -> int:
    """Show each model's champion, its last and next runs, and its problems.

    The exit status is 1 if a model has a problem.

    Examples:
      pixkiln status
      pixkiln status tiles --json
    """
    params = validate_model(StatusParameters, values)

    from pixkiln.deployments.stack import connect  # Imports psutil.

    is_up = connect.use_servers()
    has_prefect = is_up or prefect_database().exists()
    registered = []

    def read_registry() -> None:
        # This imports Prefect, so the server's address must be set first.
        from pixkiln.tasks.orchestration.status import read_registered

        registered.append(read_registered())

    with redirect_stdout(sys.stderr), ExitStack() as server:
        if has_prefect and not is_up:  # The stack is down, and its database has the schedules.
            server.enter_context(connect.ensure_prefect_server(while_starting=read_registry))
        else:
            read_registry()

        from pixkiln.tasks.orchestration.status import read_status
        from pixkiln.tasks.reports import status as report

        result = read_status(params.name, registered[0], has_prefect=has_prefect, is_up=is_up)

    table = [*format_columns(report.status_table(result)), ""] if result.models else []
    lines = [*report.audit_lines(result), *report.problem_lines(result)]
    lines += [*report.approval_lines(result), result.summary]
    show(json, asdict(result), *table, *lines)
    return 0 if result.is_healthy else 1
