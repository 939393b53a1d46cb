"""An agent's thread that looks for versions in a store, so that no request holds up the agent."""

import time
from collections.abc import Callable
from typing import NamedTuple

from ckptsync.errors import DamageError, describe
from ckptsync.handoff import Ticker
from ckptsync.store.chain import Chain, Record
from ckptsync.store.documents import MARKER, Marker
from ckptsync.store.newest import Newest
from ckptsync.transport.messages import Label

FOLDER_POLL_S, BUCKET_POLL_S = 0.05, 0.25
THOROUGH_POLLS = 20  # between looks at whether the store and its newest version are still there
RETRY_S = 1.0
REST_S = 60.0
STOP_S = 2.0


class Sighting(NamedTuple):
    """What one look has shown."""

    is_reached: bool = False  # the store exists, and it answers
    wanted: Record | None = None
    problem: str | None = None


class Watcher:
    """Keeps `sighting` up to date with the newest or the pinned version, and calls `wake` whenever it changes."""

    def __init__(self, chain: Chain, pin: Label | None, wake: Callable[[], None]) -> None:
        self._chain, self._pin, self._wake, self._newest = chain, pin, wake, Newest(chain)
        self._poll_s = FOLDER_POLL_S if chain.bucket.folder else BUCKET_POLL_S
        self.sighting: Sighting | None = None  # until the first look, and after a rest
        self.has_settled = False  # the pinned version is served, so no other is looked for
        self._is_resting = self._has_existed = False
        self._thorough_at = 0.0
        self._searched: Record | None = None  # up to which no version has the pin's label
        self._older: Record | None = None  # than the one that is wanted, and yet the newest in the store
        self._ticker = Ticker(self._tick, "ckptsync-watcher")

    def rest(self) -> None:
        self._is_resting = True

    def go_on(self) -> None:
        if self._is_resting:
            self.sighting, self._is_resting = None, False
            self._ticker.wake()

    def stop(self) -> None:
        self._ticker.stop(STOP_S)

    def _tick(self) -> float:
        if self._is_resting:
            return REST_S
        last = self.sighting or Sighting()
        is_thorough = not last.is_reached or time.monotonic() >= self._thorough_at
        if is_thorough:
            self._thorough_at = time.monotonic() + THOROUGH_POLLS * self._poll_s
        try:
            sighting = self._look(last.wanted, is_thorough)
        except Exception as error:
            sighting = Sighting(False, last.wanted, describe(error))
        if sighting != self.sighting:
            self.sighting = sighting
            self._wake()
        return RETRY_S if sighting.problem or self.has_settled else self._poll_s

    def _look(self, wanted: Record | None, is_thorough: bool) -> Sighting:
        if is_thorough and not self._exists():
            return Sighting()
        if self.has_settled:
            return Sighting(True)
        if self._pin is not None:
            return self._look_for(self._pin, wanted, is_thorough)
        found = self._newest.find(is_thorough)
        if found and wanted and found.manifest.stamp < wanted.manifest.stamp:
            # The store may be half way through being emptied. So it must show the same once more.
            is_steady, self._older = is_thorough and found == self._older, found
            found = found if is_steady else wanted
        return Sighting(True, found, self._newest.damage)

    def _exists(self) -> bool:
        try:
            self._has_existed = self._chain.read(MARKER, Marker) is not None
        except DamageError:  # at first sight, the token is the likelier cause
            if not self._has_existed:
                raise
        return self._has_existed

    def _look_for(self, pin: Label, found: Record | None, is_thorough: bool) -> Sighting:
        chain, searched = self._chain, self._searched
        if found and (not is_thorough or chain.readable(found.manifest.number) == found):
            return Sighting(True, found)
        newest = self._newest.find(is_thorough)
        if newest and newest != searched:
            if searched and chain.readable(searched.manifest.number) == searched:
                numbers = list(range(searched.manifest.number + 1, newest.manifest.number + 1))
            else:
                numbers = chain.numbers()
            if found := chain.labelled(pin, numbers):
                self._searched = None
                return Sighting(True, found)
            self._searched = newest
        absent = f"{chain.address} has no version {pin!r} so far. `ckptsync versions` lists what it has."
        return Sighting(True, None, self._newest.damage or absent)
