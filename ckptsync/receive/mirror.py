"""A worker's slices in checkpoint form, in host memory.

Updates land here while the engine serves, never directly on live bytes, which GPU kernels rewrite.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ckptsync.errors import ReplicaError
from ckptsync.quant.dispatch import quantize_into
from ckptsync.receive.backup import Backup, Run
from ckptsync.receive.memory import allocate, in_ram
from ckptsync.wire.delta import Changes
from ckptsync.wire.digests import BLANK, combine, digest
from ckptsync.wire.messages import Piece
from ckptsync.wire.parts import Parts
from ckptsync.wire.slices import Box, Needs, Slice, index

Digests = dict[Box, bytes]  # of parts of one slice. For a part quantized here, it is that of its unquantized form.


class Mirror:
    """Every change is provisional until `accept`, and `roll_back` takes all such changes back."""

    def __init__(self, needs: Needs, sharers: int = 1) -> None:
        self.needs = needs
        self.data = allocate(needs.offsets[-1], sharers)
        self._valid: dict[int, Digests] = {}  # the slices that hold real weights
        self._quantized: dict[tuple[int, bytes], bytes] = {}  # the digest of what each part quantized here became
        self._backup = Backup(len(self.data), sharers)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._incoming: dict[int, Digests] = defaultdict(dict)  # of each part touched; BLANK until known
        self._verified: dict[int, Digests] = defaultdict(dict)
        self._arriving: dict[tuple[int, Box], tuple[np.ndarray, int]] = {}  # parts on their way, and bytes missing
        self._undigested: dict[tuple[int, Slice], bool] = {}  # whether the chunk in hand has touched it
        self._undo_log: list[int | Changes] = []
        self._saved: dict[int, list[Run]] = {}  # the old bytes of overwritten slices
        self._backup.rewind()
        self._patched: set[int] = set()

    def bytes_of(self, number: int) -> np.ndarray:
        return self.data[self.needs.offsets[number] : self.needs.offsets[number + 1]]

    def trust(self, number: int, known: bytes | None = None) -> None:
        """Declares valid a slice that the caller has filled. `known` is its digest."""
        self._valid[number] = {self.needs.slices[number].box: known or digest(self.bytes_of(number))}

    def scales(self) -> dict[int, bytes]:
        """The valid slices that a source may leave out."""
        return {number: self.bytes_of(number).tobytes() for number in self._valid if self.needs.slices[number].optional}

    def distrust(self) -> None:
        self._valid.clear()

    @property
    def complete(self) -> bool:
        return len(self._valid) == len(self.needs.slices)

    @property
    def will_be_complete(self) -> bool:
        """Once the provisional changes are accepted."""
        if self.complete:
            return True
        absent = set(range(len(self.needs.slices))) - self._valid.keys()
        return absent <= self._incoming.keys() - self._patched

    @property
    def touched(self) -> list[int]:
        return list(self._incoming)

    @property
    def staged(self) -> tuple[list[int], list[np.ndarray]]:
        """The slices that were overwritten, and the positions of each patch."""
        patches = [step[0] for step in self._undo_log if not isinstance(step, int)]
        return [number for number in self._incoming if number in self._saved or number not in self._valid], patches

    @property
    def pinnable(self) -> np.ndarray | None:
        return self.data if in_ram(self.data) else None

    def held(self, number: int, part: Slice) -> bytes:
        """The digest that a part of a slice has before this update."""
        if (digests := self._valid.get(number)) is None:
            return BLANK
        if part.box not in digests:  # the trainer is sharded in a new way
            digests[part.box] = self._digest(number, part)
        return digests[part.box]

    def _digest(self, number: int, part: Slice) -> bytes:
        if part.box == self.needs.slices[number].box:
            return digest(self.bytes_of(number))
        data = part.allocate()
        for loose, own in self._pairs(number, part, data):
            loose.copy_(own)
        return digest(data)

    def _pairs(self, number: int, part: Slice, data: np.ndarray) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """A part's values and its scales: in its bytes `data`, and in the mirror."""
        piece, own = self.needs.slices[number], self.bytes_of(number)
        pairs = [(part.values(data), part.part_of(piece.values(own), piece.box))]
        if part.scheme:
            pairs.append((part.scales(data), piece.scales(own)[index(part.scale_box, piece.scale_box)]))
        return pairs

    def write(self, parts: Parts, piece: Piece, payload: np.ndarray) -> None:
        """Pieces may come in any order."""
        number, part, end = parts.numbers[piece.part], parts.slices[piece.part], piece.offset + len(payload)
        form = part.unquantized() if piece.unquantized else part
        if end > form.nbytes:
            raise ReplicaError(f"A chunk reaches past the end of {part.name}.")
        self._save(number)
        self._touch(number, part, last=not piece.unquantized and piece.offset == 0 and end == form.nbytes)
        is_slice = part.box == self.needs.slices[number].box
        if is_slice and not piece.unquantized:
            self.bytes_of(number)[piece.offset : end] = payload
            return

        key = number, part.box
        data, missing = self._arriving.pop(key) if key in self._arriving else (form.allocate(), form.nbytes)
        data[piece.offset : end] = payload
        if missing > len(payload):
            self._arriving[key] = data, missing - len(payload)
            return
        if piece.unquantized:
            assert part.scheme
            self._incoming[number][part.box] = digest(data)
            values, data = form.values(data), self.bytes_of(number) if is_slice else part.allocate()
            if not quantize_into(values, part.scheme, part.values(data), part.scales(data)):
                raise ReplicaError(f"{part.name} arrived with NaN or infinity in it.")
            self._quantized[number, self._incoming[number][part.box]] = digest(data)
        for loose, own in () if is_slice else self._pairs(number, part, data):
            own.copy_(loose)

    def _save(self, number: int) -> None:
        if number in self._saved or number not in self._valid:
            return
        self._saved[number] = self._backup.save(self.bytes_of(number))
        self._undo_log.append(number)

    def patch(self, parts: Parts, changes: Changes) -> None:
        positions, hit = parts.locate(changes[0])
        self.data[positions] += changes[1]
        self._undo_log.append((positions, changes[1]))
        for at in hit:
            self._patched.add(parts.numbers[at])
            self._touch(parts.numbers[at], parts.slices[at], last=False)

    def _touch(self, number: int, part: Slice, last: bool) -> None:
        self._incoming[number][part.box] = BLANK
        self._undigested[number, part] = not last

    def digest_finished(self) -> None:
        """After each chunk. A part that it has passed by is most likely complete, and may still be in cache."""
        for (number, part), fresh in list(self._undigested.items()):
            self._undigested[number, part] = False
            if not fresh and (number, part.box) not in self._arriving:
                del self._undigested[number, part]
                if self._incoming[number][part.box] == BLANK:
                    self._incoming[number][part.box] = self._digest(number, part)

    def verify(self, parts: Parts, target: bytes) -> None:
        """Checks that these parts now are exactly the publisher's version, or else rolls everything back."""
        digests, changed = [], []
        for number, part in zip(parts.numbers, parts.slices, strict=True):
            if (now := self._incoming.get(number, {}).get(part.box)) is None:
                now = self.held(number, part)
            else:
                now = self._digest(number, part) if now == BLANK else now
                self._undigested.pop((number, part), None)
                changed.append((number, part))
            digests.append(now)
            self._verified[number][part.box] = now
        if combine(digests) == target and BLANK not in digests:
            return
        patched = [(number, part) for number, part in changed if number not in self._saved]
        self.roll_back()
        for number, part in patched:  # if the base was at fault, the next update must send it whole
            if self._digest(number, part) != self.held(number, part):
                self._valid.pop(number, None)
        raise ReplicaError("The weights that arrived do not match the publisher's digest. Publish again.")

    def accept(self) -> None:
        # Fresh pages cost more than the rest of a dense update, and the next update is usually like this one.
        if sum(self.needs.slices[number].nbytes for number in self._saved) < len(self.data) / 4:
            self._backup.free()
        for number in self._incoming:
            self._valid[number] = self._verified[number]
        self._quantized = {
            (number, key): own for (number, key), own in self._quantized.items() if key in self._digests_of(number)
        }
        self._start_afresh()

    def _digests_of(self, number: int) -> Iterable[bytes]:
        return self._valid.get(number, {}).values()

    def audit(self) -> list[str]:
        """Names the slices that no longer have the publisher's digests. The next update sends those whole."""
        slices = self.needs.slices
        damaged = {
            number
            for number, digests in self._valid.items()
            for box, known in digests.items()
            if self._digest(number, slices[number].narrowed(box)) != self._quantized.get((number, known), known)
        }
        for number in damaged:
            del self._valid[number]
        return [piece.name for number, piece in enumerate(slices) if number not in self._valid]

    @contextlib.contextmanager
    def as_accepted(self) -> Iterator[None]:
        """Sets the provisional changes aside for a while."""
        self._replay(reversed(self._undo_log), np.subtract)
        try:
            yield
        finally:
            self._replay(self._undo_log, np.add)

    def _replay(self, steps: Iterable[int | Changes], apply: np.ufunc) -> None:
        for step in steps:
            if isinstance(step, int):
                for own, other in self._saved[step]:
                    own[:], other[:] = other, own.copy()
            else:
                self.data[step[0]] = apply(self.data[step[0]], step[1])

    def roll_back(self) -> None:
        for step in reversed(self._undo_log):
            if isinstance(step, int):
                for own, old in self._saved[step]:
                    own[:] = old
            else:
                self.data[step[0]] -= step[1]
        self._start_afresh()
