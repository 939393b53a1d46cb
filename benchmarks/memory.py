"""How much memory a process takes."""

import re
from pathlib import Path


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


class Peak:
    """The most that resident memory has grown since this was made, as the kernel counts it."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self._before = _status("VmRSS")

    @property
    def bytes(self):
        return _status("VmHWM") - self._before
