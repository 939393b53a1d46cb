"""How much memory a process takes."""

from pathlib import Path


class Peak:
    """Watches a process's resident memory from now on, as the kernel counts it."""

    def __init__(self, pid: int | str = "self") -> None:
        self._folder = Path(f"/proc/{pid}")
        (self._folder / "clear_refs").write_text("5")  # resets the high-water mark
        self._before = self._status("VmRSS")

    def _status(self, field: str) -> int:
        return int((self._folder / "status").read_text().partition(f"\n{field}:")[2].split()[0]) << 10

    @property
    def highest(self) -> int:
        return self._status("VmHWM")

    @property
    def bytes(self) -> int:
        """The most that it has grown."""
        return self.highest - self._before

    @property
    def kept(self) -> int:
        """What is left of that growth now."""
        return self._status("VmRSS") - self._before
