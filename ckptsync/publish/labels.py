"""The labels that a publisher picks when it is given none."""

from collections.abc import Sequence

from ckptsync.errors import InputError
from ckptsync.handoff import Promise
from ckptsync.wire.messages import Version

HIGHEST = (1 << 63) - 1


class Labels:
    """A number is spent once its weights have passed their checks, whether or not a replica takes them."""

    def __init__(self) -> None:
        self._spent = 0
        self._latest: tuple[int, Promise[None]] | None = None

    def use(self, label: Version, encoded: Promise[None]) -> None:
        self._spent = self._highest()
        self._latest = (label, encoded) if isinstance(label, int) else None

    def _highest(self) -> int:
        if self._latest is None:
            return self._spent
        label, encoded = self._latest
        return self._spent if encoded.done() and encoded.exception() else max(self._spent, label)

    def next(self, current: Sequence[Version], heard: int) -> int:
        """`current` are the labels that stand now, and `heard` is the highest that any replica knows of."""
        for label in current:
            if isinstance(label, str):
                raise InputError(f"Cannot count on from version {label!r}. Pass version=.")
        if (highest := max(self._highest(), heard)) >= HIGHEST:
            raise InputError(f"Cannot count on from version {highest}. Pass version=.")
        return highest + 1
