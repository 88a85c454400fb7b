import re
from pathlib import Path

import pytest

from tests.support import reference

ROOT = Path(__file__).parents[1]


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page)).read_text(errors="ignore")  # It may be a picture.
        headings = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        assert anchor in ("", *anchors)
