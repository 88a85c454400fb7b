"""The sections of a report, from scores that are made by hand."""

import base64
import io
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright

from pixkiln.tasks.evaluation.scores import ScoredImage, compute_scores
from pixkiln.tasks.reports import scores as sections
from pixkiln.tasks.reports.confidence import calibration_section
from pixkiln.tasks.reports.mistakes import Mistake, confusion_section
from pixkiln.tasks.reports.pages import as_html, shorten, table
from pixkiln.tasks.reports.training import class_sections
from pixkiln.tasks.reports.training_log import TrainingLog
from tests.support.pages import Page

PREFECT_PAGE_WIDTH = 846  # Of an artifact, in a window that is 1,400 pixels wide.
# The browser may look for no host at all.
BROWSER_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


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
    assert "35.0 points apart" in calibration_section(scores, scored)[1]


@pytest.fixture
def saved_figures(monkeypatch):
    figures = []
    savefig = Figure.savefig

    def save_and_keep(figure, *arguments, **options):
        figures.append(figure)
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", save_and_keep)
    return figures


def many_classes(count):
    """Long names. The last is mostly taken for the fourth, and 30 more are each confused once."""
    names = [f"a surface defect with a rather long description, number {n}" for n in range(count)]
    scored = [ScoredImage(name, name, True, 0.9) for name in names]
    scored += [ScoredImage(names[n], names[n + 30], True, 0.9) for n in range(10, 40)]
    scored += [ScoredImage(names[-1], names[3], True, 0.9)] * 4
    scored.append(ScoredImage(names[-1], names[90], True, 0.9))
    return names, compute_scores(scored, names, len(scored)), scored


@pytest.mark.parametrize("classes", [100, 1000])
def test_many_classes_give_a_legible_matrix_of_the_confused_ones(saved_figures, classes):
    _, scores, scored = many_classes(classes)
    _, caption, image, _, pairs_caption, pairs = confusion_section(scores, scored)
    assert caption.startswith(f"The 20 of {classes:,} classes that are confused most often.")
    assert pairs_caption == "The 10 most common of 32 pairs, with 13 of the 35 mistakes."
    assert re.search(rf"\({classes}\) \| .* \(4\) \| 4 \| 66.7% \|", pairs)
    png = base64.b64decode(image.rpartition(",")[2].removesuffix(")"))
    assert Image.open(io.BytesIO(png)).width <= PREFECT_PAGE_WIDTH

    # The worst pair comes first, and a last column has the mistakes for classes that are not drawn.
    (figure,) = saved_figures
    axes = figure.axes[0]
    first_row = np.asarray(axes.images[0].get_array())[0]
    assert first_row * 6 == pytest.approx([1, 4, *[0] * 18, 1])
    assert axes.get_yticklabels()[0].get_text().endswith(f"({classes})")
    assert axes.get_xticklabels()[1].get_text().endswith("(4)")
    assert min(label.get_fontsize() for label in axes.get_yticklabels()) >= 9


@pytest.mark.parametrize(("name", "is_numbered"), [("ひび", True), ("crack", False)])
def test_the_matrix_says_where_to_find_the_names_that_it_cannot_draw(name, is_numbered):
    scored = [ScoredImage(name, name, True, 0.9), ScoredImage("ok", name, True, 0.6)]
    caption = confusion_section(compute_scores(scored, (name, "ok"), 2), scored)[1]
    assert ("Full class names" in caption) == is_numbered


def test_many_classes_without_a_mistake_give_no_empty_matrix():
    scored = [ScoredImage(str(n), str(n), True, 0.9) for n in range(100)]
    scores = compute_scores(scored, [image.label for image in scored], 100)
    assert confusion_section(scores, scored)[1:] == ["Every test image was classified correctly."]


@pytest.fixture(scope="module")
def page_of_100_classes():
    names, scores, scored = many_classes(100)
    mistake = Mistake(scored[-1], f"{names[-1]}/photo.png", np.zeros((8, 8, 3), np.uint8))
    return names, class_sections(scores, scored, [mistake])


def test_long_names_are_short_in_tables_and_whole_below_them(page_of_100_classes):
    names, blocks = page_of_100_classes
    table_rows = [line for block in blocks for line in block.splitlines() if line.startswith("|")]
    cells = [cell for row in table_rows for cell in row.split(" | ") if "![Thumbnail]" not in cell]
    assert max(len(cell.strip("| ")) for cell in cells) <= 30
    assert {*names, f"{names[-1]}/photo.png"} <= set(Page(as_html("", blocks)).texts)
    assert shorten("猫" * 20) == f"{'猫' * 9}…{'猫' * 5}"  # Each is as wide as two letters.


def test_a_heading_follows_each_picture_so_that_no_caption_is_ambiguous(page_of_100_classes):
    _, blocks = page_of_100_classes
    after_pictures = [after for block, after in pairwise(blocks) if block.startswith("![")]
    assert after_pictures == ["## Confused pairs", "## Decisions", "## Most confident mistakes"]


@pytest.mark.full
def test_in_a_narrow_browser_no_number_wraps_and_the_page_fits(page_of_100_classes, need):
    _, blocks = page_of_100_classes
    count_lines = """cells => cells.map(cell => {
        const text = document.createRange();
        text.selectNodeContents(cell);
        return text.getClientRects().length;
    })"""
    chromium = need(shutil.which("chromium"), "chromium")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        page = browser.new_page(viewport={"width": 600, "height": 800})
        page.set_content(as_html("", blocks))
        assert set(page.eval_on_selector_all("td", count_lines)) == {1}
        assert page.evaluate("document.documentElement.scrollWidth") <= 600
        browser.close()


def test_the_log_names_a_time_limits_plan_again_only_when_it_has_moved(caplog):
    caplog.set_level("INFO")
    training_log = TrainingLog("job")
    for steps in (200, 206, 212, 260, 250):
        event = {"kind": "plan", "step": 10, "steps": steps}
        training_log.track_step(event)
        training_log.write(event)
    assert [line.split()[7] for line in caplog.messages] == ["200", "260"]
