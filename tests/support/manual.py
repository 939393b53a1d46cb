"""The pages of the manual."""

import re

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "deploy/README.md", ROOT / "patches/README.md"]
FENCE = re.compile(r"^```\w*\n(.*?)^```", re.M | re.S)


def blocks(page):
    return FENCE.findall(page.read_text())
