import re

import pytest

import ckptsync
from tests.conftest import ROOT
from tests.support.manual import FENCE, PAGES


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose(page), re.M)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in prose(PAGES[0])] == []


def test_the_api_page_has_every_public_name():
    assert [name for name in ckptsync.__all__ if name not in prose(ROOT / "docs/api.md")] == []
