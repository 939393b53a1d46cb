"""One version of the trainer's mirror: the digest of each tile, and the way back to the version before."""

import numpy as np

from ckptsync.errors import ReplicaError, describe
from ckptsync.handoff import Promise
from ckptsync.weights.boxes import grown
from ckptsync.weights.memory import Room

# What a version has done with a tile. The version has the tile in the last three states.
UNTOUCHED, WRITING, SAME, PATCHED, REPLACED = range(5)


class Version:
    """What one publish did to each tile of the mirror.

    It may be sent while it is being written, but no worker is told that it has everything until `done` has succeeded.
    """

    def __init__(self, serial: int, tiles: int, saved: Room) -> None:
        self.serial, self.done = serial, Promise[None]()
        self.listed = np.empty(0, np.int64)  # the tiles that this rank sends if it has them. Fixed before any fetch.
        self.is_fetchable = True
        self.news = 0  # rises whenever enough has been written to be worth sending
        self.saved = saved  # the old bytes of what it replaced
        self.frames: list[np.ndarray] = []  # of what it patched

        # For each tile. The state is set last, so that another thread can go by it.
        self.state = np.zeros(tiles, np.uint8)
        self.before, self.after = np.zeros((tiles, 2), np.uint64), np.zeros((tiles, 2), np.uint64)
        self.replaced = np.zeros((tiles, 2), np.uint64)  # the digest of just the bytes that its frame changes
        self.address = np.zeros(tiles, np.int64)  # of its frame or its old bytes, or 0 where those are not kept
        self.size = np.zeros(tiles, np.int64)  # of its frame

    def grow(self, tiles: int) -> None:
        self.before, self.after, self.replaced, self.address, self.size, self.state = (
            grown(column, tiles)
            for column in (self.before, self.after, self.replaced, self.address, self.size, self.state)
        )

    @property
    def held(self) -> np.ndarray:
        """The tiles that this rank sends."""
        return np.asarray(self.listed[self.state[self.listed] >= SAME])

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.frames)) + self.saved.taken

    def give_up_saved(self) -> Room:
        self.address[self.state != PATCHED] = 0
        saved, self.saved = self.saved, Room()
        return saved

    def give_up_frames(self) -> None:
        self.address[self.state == PATCHED] = 0
        self.frames = []

    def fail(self, error: BaseException) -> None:
        """Ends the version with an error, whose traceback is dropped since it would keep the source's tensors alive."""
        # Without its traceback, which would keep the source's tensors alive.
        if not self.done.done():
            self.done.set_exception(ReplicaError(f"encoding it failed: {describe(error)}"))
