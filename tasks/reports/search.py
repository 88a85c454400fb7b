"""A tune run's page of trials."""

import textwrap
from collections.abc import Sequence

from pixkiln.tasks.reports.pages import Markup, bullet_list, escape_markdown, table
from pixkiln.tasks.tuning.search import Search
from pixkiln.tasks.tuning.space import (
    Values,
    default_values,
    describe_space,
    format_value,
    is_frozen_probe,
)
from pixkiln.tasks.tuning.trials import TrialResult, best_of


def describe_values(values: Values) -> str:
    return (
        ", ".join(f"{key} {format_value(value)}" for key, value in values.items()) or "the default"
    )


def describe_trial(result: TrialResult, metric: str) -> str:
    if result.state == "complete":
        return f"Trial {result.number} has validation {metric} {_score(result)}."
    verb = "was pruned" if result.state == "pruned" else "failed"
    return f"Trial {result.number} {verb}. {result.note}"


def trial_table(results: Sequence[TrialResult]) -> list[list[str]]:
    """For a terminal: a row of headings, and then a row for each trial."""
    rows = [["trial", "state", "validation", "values"]]
    for result in results:
        rows.append(
            [str(result.number), result.state, _score(result), describe_values(result.values)]
        )
    return rows


def search_page(search: Search, models_toml: str) -> list[str]:
    request, plan, data = search.default
    results = search.study.results()
    winner = best_of(results)
    defaults = default_values(request.params, plan, search.space)
    rows = []
    for result in results:
        number = Markup(f"**{result.number}, won**") if result == winner else result.number
        values = map(format_value, (defaults | result.values).values())
        rows.append([number, _score(result), result.state, *values, f"{result.seconds:,.0f}"])
    header = ["Trial", "Score", "State", *map(escape_markdown, defaults), "Seconds"]

    held_out = f"on {data.counts['val']:,} validation images"
    if is_frozen_probe(plan.recipe):
        held_out = "by cross-validation on the training and validation images"
    notes = [describe_trial(result, plan.recipe.metric) for result in results if result.note]
    return [
        f"# Trial {winner.number} of {len(results)} won",
        escape_markdown(
            f"Its {plan.recipe.metric} is {_score(winner)} {held_out}, and that of the default, "
            f"trial 1, is {_score(results[0])}. The best of several validation scores is "
            f"optimistic, so judge the model by the test score in the report. {search.end_reason}"
        ),
        table(header, rows),
        bullet_list(notes),
        escape_markdown(f"The search space: {describe_space(search.space)}."),
        "To retrain with the winner's values, put these lines in models.toml:",
        textwrap.indent(models_toml, "    "),
    ]


def _score(result: TrialResult) -> str:
    return "-" if result.score is None else f"{result.score:.2%}"
