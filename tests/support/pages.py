"""The code that a page of the manual shows."""

import re

from tests.conftest import ROOT

ADDRESS = "tcp://127.0.0.1:5557"


def blocks(page, language, address=ADDRESS):
    """With `address` in place of the manual's, whose port may be taken."""
    text = (ROOT / "docs" / page).read_text()
    return [block.replace(ADDRESS, address) for block in re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)]
