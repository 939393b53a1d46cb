"""A worker's slices in checkpoint form, in host memory.

Updates land here while the engine serves, never directly on live bytes, which GPU kernels rewrite.
"""

import numpy as np

from ckptsync.errors import ReplicaError
from ckptsync.quant import quantize_into
from ckptsync.receive.memory import allocate, in_ram
from ckptsync.wire.delta import Changes
from ckptsync.wire.digests import BLANK, combine, digest
from ckptsync.wire.messages import Piece
from ckptsync.wire.slices import Needs


class Mirror:
    """Every change is provisional until `accept`, and `roll_back` takes all such changes back."""

    def __init__(self, needs: Needs, sharers: int = 1) -> None:
        self.needs, self._sharers = needs, sharers
        self.data = allocate(needs.offsets[-1], sharers)
        # Of the bytes that each slice came from: for one quantized here, that is its unquantized form.
        self.digests = [BLANK] * len(needs.slices)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._incoming: dict[int, bytes] = {}  # the new digest of each slice touched; BLANK until known
        self._unquantized: dict[int, tuple[np.ndarray, int]] = {}  # slices on their way, and bytes missing
        self._undo_log: list[int | Changes] = []
        self._backup: np.ndarray | None = None
        self._saved: set[int] = set()

    def bytes_of(self, index: int) -> np.ndarray:
        return self.data[self._span(index)]

    def _span(self, index: int) -> slice:
        return slice(*self.needs.offsets[index : index + 2])

    def trust(self, index: int) -> None:
        """Declares valid a slice that the caller has filled."""
        self.digests[index] = digest(self.bytes_of(index))

    @property
    def complete(self) -> bool:
        return BLANK not in self.digests

    @property
    def touched(self) -> list[int]:
        return list(self._incoming)

    @property
    def staged(self) -> tuple[list[int], list[np.ndarray]]:
        """The slices that were overwritten, and the positions of each patch."""
        patches = [step[0] for step in self._undo_log if not isinstance(step, int)]
        return [index for index in self._incoming if index in self._saved or self.digests[index] == BLANK], patches

    @property
    def pinnable(self) -> np.ndarray | None:
        return self.data if in_ram(self.data) else None

    def write(self, piece: Piece, payload: np.ndarray) -> None:
        """Pieces may come in any order."""
        index, end = piece.slice, piece.offset + len(payload)
        target = self.needs.slices[index]
        form = target.unquantized() if piece.unquantized else target
        if end > form.nbytes:
            raise ReplicaError(f"A chunk reaches past the end of {target.name}.")
        self._save(index)
        if not piece.unquantized:
            self.bytes_of(index)[piece.offset : end] = payload
            return

        data, missing = self._unquantized.pop(index) if index in self._unquantized else (form.allocate(), form.nbytes)
        data[piece.offset : end] = payload
        if missing > len(payload):
            self._unquantized[index] = data, missing - len(payload)
            return
        assert target.scheme
        own = self.bytes_of(index)
        if not quantize_into(form.values(data), target.scheme, target.values(own), target.scales(own)):
            raise ReplicaError(f"{target.name} arrived with NaN or infinity in it.")
        self._incoming[index] = digest(data)

    def _save(self, index: int) -> None:
        self._incoming[index] = BLANK
        if index in self._saved or self.digests[index] == BLANK:
            return
        if self._backup is None:
            self._backup = allocate(len(self.data), self._sharers)  # costs only the pages that get written
        self._backup[self._span(index)] = self.bytes_of(index)
        self._saved.add(index)
        self._undo_log.append(index)

    def patch(self, changes: Changes) -> None:
        positions, differences = changes
        self.data[positions] += differences
        self._undo_log.append(changes)
        hits = np.diff(np.searchsorted(positions, self.needs.offsets))
        self._incoming.update(dict.fromkeys(np.flatnonzero(hits).tolist(), BLANK))

    def verify(self, target: bytes) -> None:
        """Checks that the changes so far give exactly the publisher's version, or else rolls them back."""
        for index, known in self._incoming.items():
            if known == BLANK:
                self._incoming[index] = digest(self.bytes_of(index))
        digests = [self._incoming.get(index, held) for index, held in enumerate(self.digests)]
        if combine(digests) == target and BLANK not in digests:
            return
        patched = self._incoming.keys() - self._saved
        self.roll_back()
        for index in patched:  # if the base was at fault, the next update must send it whole
            if digest(self.bytes_of(index)) != self.digests[index]:
                self.digests[index] = BLANK
        raise ReplicaError("The weights that arrived do not match the publisher's digest. Publish again.")

    def accept(self) -> None:
        for index, new in self._incoming.items():
            self.digests[index] = new
        self._start_afresh()

    def roll_back(self) -> None:
        for step in reversed(self._undo_log):
            if isinstance(step, int):
                assert self._backup is not None
                self.bytes_of(step)[:] = self._backup[self._span(step)]
            else:
                self.data[step[0]] -= step[1]
        self._start_afresh()
