"""What a version leaves out: the base of a partial update, and scales. Replicas must agree on it to share a label."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from ckptsync.weights.slice import Slice, index, whole

MAX_SCALES = 1 << 16  # in one tensor. A larger one is only compared, never learned.

TensorKey = tuple[str, tuple[int, ...], str]  # a name, a shape and a dtype


def _key(piece: Slice) -> TensorKey:
    return piece.name, piece.shape, piece.dtype


@dataclass
class Omissions:
    """What replicas hold of the tensors that a version lacks. The first that stages it sets the digests for all."""

    has_weights: bool = True  # the publisher has been given every weight, so only scales can be left out
    stamp: int = 0  # of the commit that a partial update builds on, where it has not
    digests: dict[Slice, bytes] = field(default_factory=dict)
    learned: dict[TensorKey, np.ndarray] = field(default_factory=dict)  # scales that replicas had, as bytes
    sent: set[str] = field(default_factory=set)  # the scales that sources have had
    settled: bool = False  # some replica has passed

    def followed_by(self, partial: bool, given: Collection[str], wanted: Collection[str]) -> "Omissions":
        """Those of the next version. `given` are the names in its source, and `wanted` its workers' scales."""
        sent = {name for name in wanted if name in given}
        return Omissions(
            has_weights=self.has_weights or not partial,
            stamp=self.stamp,
            digests={piece: held for piece, held in self.digests.items() if partial or piece.optional},
            learned={key: held for key, held in self.learned.items() if key[0] not in sent and key[0] in wanted},
            sent={name for name in (*self.sent, *sent) if name in wanted},
            settled=self.settled,
        )

    def must_wait(self, stamp: int) -> bool:
        """Whether a replica may not be the first, since others have served a later version than it has."""
        return not self.has_weights and not self.settled and stamp < self.stamp

    def learn(self, held: Iterable[tuple[int, Slice, bytes]]) -> None:
        """Takes each scale from the replicas with the highest stamp, if they agree on it."""
        latest: dict[TensorKey, list[tuple[int, Slice, bytes]]] = {}
        for stamp, piece, data in sorted(held, key=lambda item: -item[0]):
            found = latest.setdefault(_key(piece), [])
            if not found or found[0][0] == stamp:
                found.append((stamp, piece, data))
        for key, found in latest.items():
            tensor = _assemble([(piece, data) for _, piece, data in found])
            if tensor is not None:
                self.learned[key] = tensor

    def scale(self, piece: Slice) -> torch.Tensor | None:
        """The slice's values, if they were learned."""
        if piece.format or (known := self.learned.get(_key(piece))) is None:
            return None
        return piece.values(known[index(piece.box)].flatten())

    def refusal(self, kept: list[tuple[Slice, bytes]], stamp: int) -> str | None:
        """Why a replica with these digests may not take the version. If it may, they now hold for the others."""
        kept = _added_up(kept)
        unknown = [piece for piece, _ in kept if piece not in self.digests]
        names = {(piece.name, piece.optional and piece.dtype) for piece in self.digests} if unknown else set()
        for piece, held in kept:
            cure = "Publish it with the weights." if piece.optional else "Publish the whole model."
            if piece.name in self.sent or (self.has_weights and not piece.optional):
                return f"No rank of the trainer sent it {piece.name}. {cure}"
            if self.digests.get(piece, held) != held:
                return f"Its {piece.name} differs from another replica's, and this update has none. {cure}"
            same_commit = stamp == self.stamp != 0
            if piece not in self.digests and (piece.name, piece.optional and piece.dtype) in names and not same_commit:
                return f"It holds {piece.name} in another form than other replicas, so that cannot be compared. {cure}"
        self.digests.update(kept)
        self.settled = True
        return None


def _added_up(kept: list[tuple[Slice, bytes]]) -> list[tuple[Slice, bytes]]:
    """The digests, with one for each tensor that a replica's slices make up. It is the same however they divide it."""
    kinds: dict[object, list[tuple[Slice, bytes]]] = {}
    for piece, held in dict.fromkeys(kept):
        kinds.setdefault(piece.kind, []).append((piece, held))
    added = []
    for own in kinds.values():
        tensor = own[0][0].narrowed(whole(own[0][0].shape))
        if len(own) > 1 and sum(piece.nbytes for piece, _ in own) == tensor.nbytes:
            digests = np.frombuffer(b"".join(held for _, held in own), np.uint64).reshape(-1, 2)
            added.append((tensor, digests.sum(0, dtype=np.uint64).tobytes()))
        else:
            added += own
    return added


def _assemble(boxes: list[tuple[Slice, bytes]]) -> np.ndarray | None:
    """A whole tensor, with each element's bytes along one more dimension. None if boxes disagree or leave a gap."""
    first = boxes[0][0]
    if math.prod(first.shape) > MAX_SCALES:
        return None
    tensor = np.full((*first.shape, first.torch_dtype.itemsize), -1, np.int16)
    for piece, data in set(boxes):
        part = tensor[index(piece.box)]
        values = np.frombuffer(data, np.uint8, piece.nbytes).reshape(part.shape)
        if ((part >= 0) & (part != values)).any():
            return None
        part[...] = values
    return tensor.astype(np.uint8) if (tensor >= 0).all() else None
