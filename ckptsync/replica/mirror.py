"""A worker's slices in checkpoint form, in host memory.

Updates land here while the engine serves, never directly on live bytes, which GPU kernels rewrite.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ckptsync.device.threads import run_each, thread_count
from ckptsync.errors import ReplicaError, listed
from ckptsync.weights import delta, digest
from ckptsync.weights.boxes import batches, cut, end_to_end, laid_at, sizes, table
from ckptsync.weights.layout import Layout
from ckptsync.weights.memory import Room, allocate, in_ram
from ckptsync.weights.parts import BLANK, Parts, combined
from ckptsync.weights.slice import Slice, corner

BOX_BYTES = 16 << 20  # that a thread digests at a time
FRAME_BYTES = 1 << 16  # the least that is worth a thread


class _Patched(NamedTuple):
    boxes: np.ndarray
    frames: np.ndarray
    ends: np.ndarray
    positions: np.ndarray


class _Replaced(NamedTuple):
    boxes: np.ndarray
    saved: np.ndarray  # the same boxes, with their other bytes


class _Held:
    """Where one rank's parts lie in the mirror, and their accepted digests."""

    def __init__(self, boxes: np.ndarray) -> None:
        self.boxes = boxes
        self.digests = np.zeros((len(boxes), 2), np.uint64)  # for a part quantized here, of its unquantized form
        self.known = np.zeros(len(boxes), bool)


class _Arriving:
    """One rank's parts, with the changes of the update in progress."""

    def __init__(self, held: _Held, digests: np.ndarray, is_measured: bool) -> None:
        self.held, self.before, self.digests = held, digests, digests.copy()
        self.is_measured = is_measured  # some were taken from the bytes as they are, damaged or not
        self.whole, self.present = np.zeros(len(digests), bool), np.ones(len(digests), bool)
        self.patches = np.zeros(len(digests), np.int32)
        self.non_finite: str | None = None  # a weight that could not be quantized


def _add(totals: np.ndarray, numbers: np.ndarray, digests: np.ndarray) -> None:
    for lane in range(2):  # numpy has a quick way for one dimension only
        np.add.at(totals[:, lane], numbers, digests[:, lane])


def _digests(boxes: np.ndarray) -> np.ndarray:
    found = np.empty((len(boxes), 2), np.uint64)

    def read(run: slice) -> None:
        found[run] = digest.digests(boxes[run])

    run_each(read, batches(sizes(boxes), BOX_BYTES))
    return found


class Mirror:
    """A worker's slices. Every change is provisional until `accept`, and `roll_back` takes all such changes back.

    A delta checks only the bytes that it replaces. Whoever reads any others must `check` them first.
    """

    def __init__(self, layout: Layout, sharers: int = 1) -> None:
        self.layout, self.data = layout, allocate(layout.offsets[-1], sharers)
        slices, self._origin = layout.slices, self.data.ctypes.data
        rows = [(part, n) for n, own in enumerate(slices) for part in cut(own, own.units, BOX_BYTES, BOX_BYTES)]
        self._boxes, self._owners = self._table(rows), np.array([number for _, number in rows], np.int64)
        self._sizes = np.array([piece.nbytes for piece in slices], np.int64)
        self._optional = np.array([piece.optional for piece in slices], bool)
        self._valid = np.zeros(len(slices), bool)  # it holds real weights
        self._digests = np.zeros((len(slices), 2), np.uint64)
        self._held = weakref.WeakKeyDictionary[Parts, _Held]()
        self._saved = Room(sharers, len(self.data))
        self._start_afresh()

    def _table(self, parts: Iterable[tuple[Slice, int]]) -> np.ndarray:
        slices, offsets = self.layout.slices, self.layout.offsets
        return table((part, slices[number].box, self._origin + offsets[number]) for part, number in parts)

    def _start_afresh(self) -> None:
        self._log: list[_Patched | _Replaced] = []
        self._arriving: dict[Parts, _Arriving] = {}
        self._touched, self._rewritten = np.zeros(len(self._valid), bool), np.zeros(len(self._valid), bool)
        self._fresh = np.zeros(len(self._valid), bool)  # all of it has just come, and been checked
        self._staged: np.ndarray | None = None  # the slices' digests, once all has come
        self._saved.rewind()

    def bytes_of(self, number: int) -> np.ndarray:
        return self.data[self.layout.offsets[number] : self.layout.offsets[number + 1]]

    def values(self, piece: Slice) -> torch.Tensor:
        return piece.values(self.bytes_of(self.layout.numbers[piece]))

    def _digests_now(self, chosen: np.ndarray) -> np.ndarray:
        rows, totals = chosen[self._owners], np.zeros_like(self._digests)
        _add(totals, self._owners[rows], _digests(self._boxes[rows]))
        return np.asarray(totals[chosen])

    def _chosen(self, numbers: Sequence[int] | np.ndarray | None) -> np.ndarray:
        chosen = np.zeros(len(self._valid), bool)
        chosen[slice(None) if numbers is None else np.asarray(numbers, np.int64)] = True
        return chosen

    def trust(self, numbers: Sequence[int] | None = None) -> None:
        """Declares valid the slices that the caller has filled, or all."""
        chosen = self._chosen(numbers)
        self._digests[chosen], self._valid[chosen] = self._digests_now(chosen), True
        self._held.clear()

    def distrust(self) -> None:
        self._valid[:] = False

    def scales(self) -> dict[int, bytes]:
        """The valid slices that a source may leave out."""
        self._find_damage(self._optional)
        numbers = np.flatnonzero(self._valid & self._optional).tolist()
        return {number: self.bytes_of(number)[: self._sizes[number]].tobytes() for number in numbers}

    @property
    def complete(self) -> bool:
        return bool(self._valid.all())

    @property
    def will_be_complete(self) -> bool:
        """Whether every slice will be valid once the provisional changes are accepted."""
        return bool((self._valid | self._fresh).all())

    @property
    def touched(self) -> np.ndarray:
        return np.flatnonzero(self._touched)

    @property
    def staged(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The slices of which some came whole, and the positions, each once, that deltas have changed in others."""
        patches = [step for step in self._log if isinstance(step, _Patched)]
        patches.sort(key=lambda step: step.positions[0])
        positions = [step.positions for step in patches]
        if any(arriving.patches.max(initial=0) > 1 for arriving in self._arriving.values()):  # of several versions
            positions = [np.unique(np.concatenate(positions))]
        if any(self._rewritten[parts.numbers[own.patches > 0]].any() for parts, own in self._arriving.items()):
            offsets = np.asarray(self.layout.offsets)
            positions = [own[~self._rewritten[offsets.searchsorted(own, "right") - 1]] for own in positions]
        return np.flatnonzero(self._rewritten), positions

    @property
    def pinnable(self) -> np.ndarray | None:
        return self.data if in_ram(self.data) else None

    # Staging

    def held(self, parts: Parts) -> bytes:
        """Starts an update of a rank's parts, and returns the digests that they have before it."""
        if (held := self._held.get(parts)) is None:
            held = self._held[parts] = _Held(self._table(zip(parts.slices, parts.numbers.tolist(), strict=True)))
        digests, is_valid = held.digests.copy(), self._valid[parts.numbers]
        if (unknown := is_valid & ~held.known & ~parts.unquantized).any():  # the trainer is cut in a new way
            digests[unknown] = _digests(held.boxes[unknown])
        digests[~is_valid | (~held.known & parts.unquantized)] = BLANK
        self._arriving[parts] = _Arriving(held, digests, bool(unknown.any()))
        return digests.tobytes()

    def boxes(self, parts: Parts) -> np.ndarray:
        """Where a rank's parts lie. `held` must have been called."""
        return self._arriving[parts].held.boxes

    def write(self, parts: Parts, which: np.ndarray, data: np.ndarray) -> None:
        """Replaces the parts numbered `which` by `data`, which has them end to end."""
        arriving, unquantized = self._arriving[parts], parts.unquantized[which]
        boxes = arriving.held.boxes.take(which)
        lengths = sizes(boxes) * np.where(unquantized, 2, 1)  # an unquantized value takes two bytes
        if lengths.sum() != len(data):
            raise ReplicaError(f"A chunk has {len(data)} bytes for parts that take {lengths.sum()}.")
        starts, plain = np.cumsum(lengths) - lengths, ~unquantized
        sources = laid_at(boxes[plain], data.ctypes.data + starts[plain])
        arriving.digests[which[plain]] = self._replace(sources, boxes[plain], parts.numbers[which[plain]])
        for at in np.flatnonzero(unquantized):
            own = data[starts[at] : starts[at] + lengths[at]].copy()
            arriving.digests[which[at]] = self._quantize(
                arriving, parts.slices[which[at]], parts.numbers[which[at]], own
            )
        arriving.whole[which] = True

    def _quantize(self, arriving: _Arriving, part: Slice, number: int, data: np.ndarray) -> np.ndarray:
        """Quantizes a part into the mirror, and returns the digest of `data`.

        NaN is refused only once the digests match, since a sender that has given up may have reused its shared memory.
        """
        assert part.format
        form = part.unquantized()
        if (tensors := part.format.encode(form.values(data), corner(part.box), None)) is None:
            arriving.non_finite = part.name
        else:
            numbers = [self.layout.numbers[piece] for piece in self.layout.slices[number].stored]
            targets = self._table(zip(part.stored, numbers, strict=True))
            sources = laid_at(targets, np.array([tensor.data_ptr() for tensor in tensors]))
            self._replace(sources, targets, np.array(numbers))
        return np.asarray(digest.digests(table([(form, form.box, data.ctypes.data)]))[0])

    def _replace(self, sources: np.ndarray, targets: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        kept, saves = self._valid[numbers], np.zeros(len(numbers), np.int64)
        saves[kept] = self._saved.take(sizes(targets[kept]))
        digests = digest.replace(sources, targets, saves)
        self._log.append(_Replaced(targets[kept], laid_at(targets[kept], saves[kept])))
        self._touched[numbers] = self._rewritten[numbers] = True
        return digests

    def patch(self, parts: Parts, which: np.ndarray, frames: np.ndarray, ends: np.ndarray, replaced: bytes) -> None:
        """Applies a frame to each part in `which`. `replaced` is the digest of the bytes that they must find."""
        arriving, numbers = self._arriving[parts], parts.numbers[which]
        if parts.unquantized[which].any():
            raise ReplicaError("A chunk has changes for a part that comes unquantized.")
        boxes, frames, found = arriving.held.boxes.take(which), frames.copy(), []
        self._touched[numbers] = True
        arriving.patches[which] += 1

        def apply(run: slice) -> None:
            start = ends[run.start - 1] if run.start else 0
            own = boxes[run], frames[start : ends[run.stop - 1]], ends[run] - start
            applied = delta.apply(*own, self._origin)
            self._log.append(_Patched(*own, applied.positions))
            arriving.digests[which[run]] += applied.written - applied.replaced
            found.append(applied.replaced.sum(0, dtype=np.uint64))

        run_each(apply, batches(np.diff(ends, prepend=0), max(len(frames) // thread_count(), FRAME_BYTES)))
        if np.sum(found, 0, np.uint64).tobytes() != replaced:
            raise self._mismatch(parts, which)

    def verify(self, parts: Parts, target: bytes, absent: np.ndarray) -> None:
        """Checks that these parts now are exactly the publisher's version, which lacks those that are `absent`."""
        arriving = self._arriving[parts]
        arriving.present[absent] = False
        if combined(arriving.digests) != target or (arriving.present & (arriving.digests[:, 0] == BLANK)).any():
            raise self._mismatch(parts, np.flatnonzero(self._touched[parts.numbers]))
        if arriving.non_finite:
            raise ReplicaError(f"{arriving.non_finite} arrived with NaN or infinity in it.")
        if (arriving.whole & ~arriving.present).any():
            raise ReplicaError("The publisher sent a part that its version does not have.")

    def _mismatch(self, parts: Parts, which: np.ndarray) -> ReplicaError:
        """Rolls back and returns the error. Either side's copy may be at fault, so these parts next go whole."""
        held = self._arriving[parts].held
        self.roll_back()
        held.digests[which], held.known[which] = BLANK, True
        self._find_damage(self._chosen(parts.numbers[which]))
        return ReplicaError("The weights that arrived do not match the publisher's digest. Publish again.")

    def finish(self, shares: Iterable[Parts]) -> dict[int, bytes]:
        """Checks that the ranks' verified parts fill their slices. Returns the digests of the slices that none sent."""
        self._arriving = {parts: self._arriving[parts] for parts in shares}
        sent, whole, totals = np.zeros_like(self._sizes), np.zeros_like(self._sizes), np.zeros_like(self._digests)
        quantized = np.zeros(len(sent), bool)
        for parts, arriving in self._arriving.items():
            sent += parts.bytes_in(arriving.present)
            whole += parts.bytes_in(arriving.whole)
            _add(totals, parts.numbers, arriving.digests * arriving.present[:, None])
            if parts.unquantized.any():
                quantized |= parts.bytes_in(arriving.present & parts.unquantized) > 0
        uneven = np.flatnonzero((sent != self._sizes) & ((sent != 0) | self._touched))
        if len(uneven):
            piece = self.layout.slices[uneven[0]]
            raise ReplicaError(
                f"The trainer's ranks offer {sent[uneven[0]]} bytes of {piece.name}, which has {piece.nbytes}. "
                "Publish the whole model."
            )
        left = sent == 0
        lacking = np.flatnonzero(left & ~self._valid)
        if len(lacking):
            piece = self.layout.slices[lacking[0]]
            cure = "Publish it with the weights." if piece.optional else "Publish the whole model."
            raise ReplicaError(f"It holds no real {piece.name}, and this partial update has none. {cure}")
        if any(arriving.is_measured for arriving in self._arriving.values()):
            self._rewrite_moved(~left & ~quantized)
        totals[left | quantized] = self._digests[left | quantized]
        quantized &= self._touched
        if quantized.any():
            totals[quantized] = self._digests_of_quantized(quantized, whole == self._sizes)
        self._staged, self._fresh = totals, whole == self._sizes
        held = np.where(self._valid[left, None], self._digests[left], BLANK)
        return {number: own.tobytes() for number, own in zip(np.flatnonzero(left).tolist(), held, strict=True)}

    def _rewrite_moved(self, chosen: np.ndarray) -> None:
        """Marks as rewritten the slices whose bytes had changed before this update came.

        Damage can turn a part into what the publisher has. No change then comes, but the live model still needs it.
        """
        before = np.zeros_like(self._digests)
        for parts, arriving in self._arriving.items():
            _add(before, parts.numbers, arriving.before * arriving.present[:, None])
        moved = chosen & ~digest.equal(before, self._digests)
        self._touched[moved] = self._rewritten[moved] = True

    def _digests_of_quantized(self, chosen: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        """Digests what was quantized here. No publisher can vouch for that, so bytes that stay are checked first."""
        if (mixed := chosen & ~fresh).any():
            with self.as_accepted():
                self.check(np.flatnonzero(mixed))
        return self._digests_now(chosen)

    def accept(self) -> None:
        if self._staged is not None:
            self._digests, self._valid = self._staged, self._valid | self._fresh
            for parts, arriving in self._arriving.items():
                is_stale = ~arriving.present & (self._touched[parts.numbers] | ~arriving.held.known)
                arriving.held.digests, arriving.held.known = arriving.digests, ~is_stale
            self._held = weakref.WeakKeyDictionary({parts: own.held for parts, own in self._arriving.items()})
        if self._saved.taken < len(self.data) / 4:  # or else the next update is likely to need the room too
            self._saved.rewind()
        self._saved.trim()
        self._start_afresh()

    def roll_back(self) -> None:
        for step in reversed(self._log):
            if isinstance(step, _Patched):
                delta.apply(step.boxes, step.frames, step.ends, backwards=True)
            else:
                digest.copy(step.saved, step.boxes)
        self._start_afresh()

    @contextlib.contextmanager
    def as_accepted(self) -> Iterator[None]:
        """Sets the provisional changes aside for a while."""
        provisional = self._log, self._staged, self._fresh
        self._replay(reversed(self._log), backwards=True)
        self._log, self._staged, self._fresh = [], None, np.zeros_like(self._fresh)
        try:
            yield
        finally:
            self._log, self._staged, self._fresh = provisional
            self._replay(self._log, backwards=False)

    def _replay(self, steps: Iterable[_Patched | _Replaced], backwards: bool) -> None:
        for step in steps:
            if isinstance(step, _Patched):
                delta.apply(step.boxes, step.frames, step.ends, backwards=backwards)
                continue
            spare = np.empty(sizes(step.boxes).sum(), np.uint8)
            other = end_to_end(step.boxes, spare)
            digest.replace(step.saved, step.boxes, other["address"].copy())
            digest.copy(other, step.saved)

    # Damage

    def _find_damage(self, chosen: np.ndarray) -> np.ndarray:
        """Marks those of the chosen slices that are damaged, so that they next go whole. Returns all invalid ones."""
        assert self._staged is not None or not self._log
        expected = self._digests if self._staged is None else self._staged
        chosen = chosen & self._valid & ~self._fresh
        self._valid[np.flatnonzero(chosen)[~digest.equal(self._digests_now(chosen), expected[chosen])]] = False
        return np.asarray(~self._valid & ~self._fresh)

    def check(self, numbers: Sequence[int] | np.ndarray | None = None) -> None:
        """Raises if any of those slices, or by default any at all, is damaged."""
        chosen = self._chosen(numbers)
        damaged = np.flatnonzero(self._find_damage(chosen) & chosen)
        if len(damaged):
            names = list(dict.fromkeys(self.layout.slices[number].name for number in damaged))
            raise ReplicaError(f"Its copy of {listed(names)} was found damaged. Publish the whole model again.")

    def audit(self) -> list[str]:
        """Names the slices that do not have the publisher's digests."""
        return [self.layout.slices[number].name for number in np.flatnonzero(self._find_damage(self._chosen(None)))]
