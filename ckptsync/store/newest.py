"""Keeping track of a store's newest version, at one request a look however many versions there are."""

import contextlib
import time

from ckptsync.errors import DamageError
from ckptsync.store.chain import Chain, Record

LISTING_S = 60.0  # without a new version, after which it makes sure that no gap in the numbers hides one
MOST_DAMAGED = 16  # manifests that it looks behind


class Newest:
    def __init__(self, chain: Chain) -> None:
        self._chain, self._list_at = chain, 0.0
        self._known: Record | None = None
        self.damage: str | None = None  # of a later manifest than the one that was last found

    def find(self, is_thorough: bool = True) -> Record | None:
        """The newest version with a readable manifest. Only a thorough look notices an emptied or tidied store."""
        known, found, damage = self._known, None, None
        if known and time.monotonic() < self._list_at:
            with contextlib.suppress(DamageError):  # a later version may be whole
                if not is_thorough or self._chain.look_up(known.manifest.number) == known:
                    found = self._last_after(known)
        is_listed = found is None
        if is_listed:
            found, damage = self._last_listed()
        if is_listed or found != known:
            self._list_at = time.monotonic() + LISTING_S
        self._known, self.damage = found, damage
        return found

    def _last_after(self, known: Record) -> Record:
        step = 1
        while step:
            if later := self._chain.look_up(known.manifest.number + step):
                known, step = later, 2 * step
            else:
                step //= 2
        return known

    def _last_listed(self) -> tuple[Record | None, str | None]:
        damage = None
        for number in reversed(self._chain.numbers()[-MOST_DAMAGED:]):
            try:
                if record := self._chain.look_up(number):
                    return record, damage
            except DamageError as error:
                damage = damage or str(error)
                if self._known and self._known.manifest.number == number:  # it was whole when it was read
                    return self._known, damage
        return None, damage
