"""The sections of a report, from scores that are made by hand."""

import base64
import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from pixkiln.tasks._inference.evaluation import ScoredImage, compute_scores
from pixkiln.tasks._reports import scores as sections
from pixkiln.tasks._reports.pages import as_html, table
from tests.support.pages import Page


def test_a_name_stays_text_in_a_table():
    name = "a|<b>[x](y) \\* &amp; `c` ![](d)"
    assert name + " #" in Page(as_html("", [table(["Class"], [[name + "\n#"]])])).texts


def test_intervals_and_calibration_against_figures_worked_out_by_hand():
    assert sections.format_with_interval(0.8, 10) == "80.0% (49.0 to 94.3)"
    assert sections.format_with_interval(1, 5) == "100.0% (56.6 to 100.0)"
    scored = [ScoredImage("a", "a", True, 1.0)] * 2 + [ScoredImage("a", "b", True, 0.9)]
    scored.append(ScoredImage("b", "b", True, 0.5))
    scores = compute_scores(scored, ("a", "b"), 4)
    assert "| 75.0% |" in sections.headline_table(scores)  # Always "a".
    assert "35.0 points apart" in sections.calibration_section(scores, scored)[1]


@pytest.fixture
def saved_figures(monkeypatch):
    figures = []
    savefig = Figure.savefig

    def save_and_keep(figure, *arguments, **options):
        figures.append(figure)
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", save_and_keep)
    return figures


@pytest.mark.parametrize(
    ("classes", "heading"),
    [(100, "## Confusion"), (1000, "## Confusion of the 100 weakest classes")],
)
def test_many_classes_give_a_bounded_matrix_with_the_worst_pair(saved_figures, classes, heading):
    names = [f"class with a long name {n}" for n in range(classes)]
    scored = [ScoredImage(name, name, True, 0.9) for name in names]
    scored += [ScoredImage(names[-1], names[3], True, 0.9)] * 4
    title, image, pairs = sections.confusion_section(compute_scores(scored, names, 0), scored)
    assert title == heading
    assert f"| {names[-1]} | {names[3]} | 4 | 80.0% |" in pairs
    png = base64.b64decode(image.rpartition(",")[2].removesuffix(")"))
    assert max(Image.open(io.BytesIO(png)).size) <= 1280

    # The last class is the weakest, so it is drawn even when most classes are left out.
    (figure,) = saved_figures
    axes = figure.axes[0]
    expected = np.eye(100)
    expected[-1, -1] = 0.2
    expected[-1, 3] = 0.8
    assert np.asarray(axes.images[0].get_array()) == pytest.approx(expected)
    assert axes.get_yticklabels()[-1].get_text().endswith(f"({classes})")
    assert axes.get_xticklabels()[3].get_text().endswith("(4)")
