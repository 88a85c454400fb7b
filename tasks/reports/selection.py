"""What `auto` tried, for the log and for a train run's report."""

from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks.planning.selection import Candidate, HeldOutScore, selection_in
from pixkiln.tasks.reports.pages import escape_markdown, table

_RESULTS = {"leads": "Won", "lost": "Lost", "unsuitable": "Left out", "failed": "Failed"}
_STAND_IN = "It stands in for the first candidate, on the sample that the others learn from."


def describe_recipe(recipe: Recipe) -> str:
    text = f"{recipe.name} with {recipe.network} at {recipe.image_size} px"
    return text if recipe.head_only else f"{text}, for up to {recipe.epochs:g} epochs"


def describe_candidate(candidate: Candidate) -> str:
    name = f"{candidate.recipe.name} with {candidate.recipe.network}"
    if candidate.score is None:
        return f"{name} was left out. {candidate.note}"
    text = f"On {candidate.images:,} held-out images, {name} has {_figures(candidate.score)}."
    if candidate.rival_score is None:
        return text
    if candidate.is_stand_in:
        return f"{text} {_STAND_IN}"
    verdict = "It is dropped."
    if candidate.state == "leads":
        is_ahead = candidate.score.brier < candidate.rival_score.brier
        verdict = "It takes the lead." if is_ahead else "It is expected to end up ahead."
    return f"{text} The leader has {_figures(candidate.rival_score)}. {verdict}"


def _figures(score: HeldOutScore | None) -> str:
    return f"{score.accuracy:.1%} (Brier {score.brier:.3f})" if score else ""


def selection_section(card: ModelCard, job_id: str) -> list[str]:
    selection = selection_in(card)
    if selection is None or selection.winner is None:
        return []
    method = (
        "Each candidate was compared with the leader so far, on training and validation images "
        "that both held out. The lower Brier score wins, allowing for chance, for a trial that was "
        "short, and for an epoch that these images chose. They are no test of the winner."
    )
    if len(selection.candidates) == 1:
        reason = "it left little to gain" if selection.is_good_enough else "nothing else fitted"
        method = f"Only one candidate was tried, because {reason}."
    elif selection.winner_job_id != job_id:
        method = f"This is the choice of job {selection.winner_job_id}. {method}"
    rows = [
        (
            describe_recipe(each.recipe),
            f"{each.images:,}",
            _figures(each.score),
            _figures(each.rival_score),
            f"{each.seconds:,.0f} s",
            _STAND_IN if each.is_stand_in else f"{_RESULTS[each.state]}. {each.note}".strip(),
        )
        for each in selection.candidates
    ]
    header = ("Candidate", "Images", "Accuracy", "The leader's", "Time", "Result")
    blocks = ["## What was tried", escape_markdown(method), table(header, rows)]
    if others := selection.trials_beside(job_id):
        seconds, cost = sum(t.seconds for t in others), sum(t.cost_usd or 0 for t in others)
        price = f", and cost {cost:.2f} US dollars" if cost else ""
        blocks.append(f"Besides the training above, the other jobs took {seconds:,.0f} s{price}.")
    return blocks
