"""The step that shows each model's health in Prefect's UI."""

from pixkiln.tasks.config.analysis_parameters import StatusParameters
from pixkiln.tasks.orchestration.runs import publish_page, show_headline
from pixkiln.tasks.orchestration.status import read_registered, read_status
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.reports.pages import escape_markdown
from pixkiln.tasks.reports.status import StatusResult, problem_lines, status_headline, status_page


@step
def report_status(params: StatusParameters) -> StatusResult:
    """Publish the page `status`, and log each problem."""
    result = read_status(params.name, read_registered())
    for line in problem_lines(result):
        log.warning(line)
    log.info(result.summary)
    publish_page("status", *status_page(result), description=escape_markdown(result.summary))
    show_headline(status_headline(result))
    return result
