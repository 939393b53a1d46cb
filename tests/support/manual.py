"""The pages of the manual."""

import re

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "deploy/README.md", ROOT / "patches/README.md"]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
HEADING = re.compile(r"^(#+) (.*)", re.M)
ADDRESS = "tcp://127.0.0.1:5557"


def anchor(title):
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def section(link):
    """The text that a link such as `api.md` or `api.md#attach` leads to, with its subsections."""
    page, _, wanted = link.partition("#")
    text = (ROOT / "docs" / page).read_text()
    if not wanted:
        return text
    without_code = FENCE.sub(lambda code: " " * len(code[0]), text)  # a comment there looks like a heading
    headings = list(HEADING.finditer(without_code))
    [first] = [heading for heading in headings if anchor(heading[2]) == wanted]
    ends = [later.start() for later in headings if later.start() > first.start() and len(later[1]) <= len(first[1])]
    return text[first.start() : min(ends, default=len(text))]


def blocks(link, language=None, address=ADDRESS):
    """The code in a page or section of docs/, with `address` in place of the manual's, whose port may be taken."""
    found = FENCE.findall(section(link))
    return [code.replace(ADDRESS, address) for kind, code in found if language in (None, kind)]
