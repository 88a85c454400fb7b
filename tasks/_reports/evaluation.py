"""An evaluate run's page."""

from collections.abc import Sequence

from pixkiln.model_zoo._card import ModelCard
from pixkiln.tasks._inference.scores import ScoredImage, Scores
from pixkiln.tasks._reports.confidence import (
    confidence_sections,
    decisions_table,
    refutation_caveat,
)
from pixkiln.tasks._reports.pages import escape_markdown
from pixkiln.tasks._reports.scores import (
    class_section,
    full_names_section,
    headline_table,
    score_caveats,
    weakest_classes,
)


def evaluation_page(
    title: str, scores: Scores, card: ModelCard, skipped_files: int, images: Sequence[ScoredImage]
) -> list[str]:
    """Without `images`, the page has no figures."""
    caveats = [*refutation_caveat(card), *score_caveats(scores, card.classes)]
    if skipped_files:
        caveats.append(
            f"**Skipped.** {skipped_files:,} file(s) of the dataset could not be used. "
            "`pixkiln inspect` gives the reasons."
        )
    confidence = confidence_sections(scores, images, card) if images else decisions_table(scores)
    return [
        f"# {escape_markdown(title)}",
        headline_table(scores),
        *caveats,
        *class_section(scores),
        *confidence,
        *full_names_section(scores, weakest_classes(scores)),
    ]
