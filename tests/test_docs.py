import re
import tomllib
from pathlib import Path

import pytest

from tests.support import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
LOCAL_LINK = re.compile(r"\]\((?!http)(?P<path>[^)#]*)#?(?P<anchor>[^)]*)\)")


def test_the_reference_matches_the_code():
    assert reference.PAGE.read_text() == reference.page(), "Run: python -m tests.support.reference"


def test_the_manual_explains_every_recipe_key():
    page = (ROOT / "docs/extending.md").read_text()
    section = page.partition("## Recipe keys")[2].partition("\n## ")[0]
    explained = re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
    assert sorted(explained) == sorted(reference.recipe_keys())


def anchors_in(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_local_link_leads_to_a_file_and_a_heading_that_exist(page):
    for link in LOCAL_LINK.finditer(page.read_text()):
        target = page.parent / link["path"] if link["path"] else page
        assert target.is_file()
        if link["anchor"]:
            assert link["anchor"] in anchors_in(target)


def named_in_shipped_files(pattern):
    sources = ("deployments/**/*", "flows/*.py", "tasks/**/*.py", "model_zoo/**/*.py")
    files = [*PAGES, *(path for each in sources for path in ROOT.glob(each))]
    texts = (path.read_text() for path in files if path.is_file() and path.suffix != ".pyc")
    return {name for text in texts for name in re.findall(pattern, text)}


def test_each_page_that_a_message_or_a_comment_names_exists():
    pages = named_in_shipped_files(r"(?<![\w/])docs/[\w-]+\.md")
    assert pages and [page for page in pages if not (ROOT / page).is_file()] == []


def test_each_extra_that_the_image_installs_or_a_page_names_exists():
    """pip only warns about one that does not."""
    lists = named_in_shipped_files(r"(?:pixkiln|/source|'\.)\[([a-z,]+)\]")
    named = {name for each in lists for name in each.split(",")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "team" in named and named <= project["optional-dependencies"].keys()
