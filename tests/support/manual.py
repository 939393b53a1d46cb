"""The pages of the manual."""

import re

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "deploy/README.md", ROOT / "patches/README.md"]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
ADDRESS = "tcp://127.0.0.1:5557"


def blocks(page, language=None, address=ADDRESS):
    """The code on a page of docs/, with `address` in place of the manual's, whose port may be taken."""
    found = FENCE.findall((ROOT / "docs" / page).read_text())
    return [code.replace(ADDRESS, address) for kind, code in found if language in (None, kind)]
