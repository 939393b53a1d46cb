"""Where stored tiles and frames lie, and reading them in few requests."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ckptsync.errors import DamageError
from ckptsync.handoff import ahead
from ckptsync.store.chain import Chain, seal_of
from ckptsync.store.documents import LASTING, SEAL_BYTES
from ckptsync.weights import digest, frame
from ckptsync.weights.memory import allocate

GAP_BYTES = 32 << 10  # reading past this much is cheaper than another request
MOST_RANGES = 16  # of one pack of frames, however many tensors there are
SMALL_READS = 48  # at once, from a bucket. A step has an index and a pack for each rank, so latency is what counts.
QUEUED_READS = 1024  # a manifest may claim a chain of any length
FOLDER_READS = 8
MAPPED_BYTES = 64 << 20  # of frames, from which on they may go to a file if memory is short

IN_FILE, HELD, NOWHERE = range(LASTING + 1, LASTING + 4)  # more kinds, beside those of an index
SPAN = np.dtype(
    [
        ("tile", np.int32),  # its number in the selection
        ("kind", np.int32),
        ("number", np.int64),  # of the version
        ("object", np.int64),
        ("offset", np.int64),
        ("size", np.int64),
        ("digest", np.uint64, 2),
        ("replaced", np.uint64, 2),
        ("seal", np.uint8, SEAL_BYTES),
    ]
)

T = TypeVar("T")
R = TypeVar("R")


def small_reads(chain: Chain, read: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return list(ahead(read, items, FOLDER_READS if chain.bucket.folder else SMALL_READS, QUEUED_READS))


def seals_of(data: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The seal of each of some spans that lie end to end in `data`."""
    view, edges = data.data, [0, *np.cumsum(sizes).tolist()]
    seals = b"".join([seal_of(view[start:stop]) for start, stop in itertools.pairwise(edges)])
    return np.frombuffer(seals, np.uint8).reshape(-1, SEAL_BYTES)


def by_object(spans: np.ndarray) -> list[np.ndarray]:
    """For each object, the numbers of its spans in the order in which they lie there."""
    order = np.lexsort((spans["offset"], spans["object"]))
    return np.split(order, np.flatnonzero(np.diff(spans["object"][order])) + 1) if len(spans) else []


class Objects:
    """The packs and files that some spans lie in, by number."""

    def __init__(self, chain: Chain) -> None:
        self._chain, self._paths, self._numbers = chain, list[str](), dict[str, int]()

    def number(self, path: str) -> int:
        if path not in self._numbers:
            self._numbers[path] = len(self._paths)
            self._paths.append(path)
        return self._numbers[path]

    def damaged(self, span: np.void) -> DamageError:
        return self._chain.bucket.damaged(self._paths[span["object"]], "is damaged")

    def read(self, spans: np.ndarray, most: int | None = None) -> tuple[np.ndarray, object]:
        """Reads sorted spans of one object in `most` requests. Returns their addresses, and what keeps those alive."""
        starts = spans["offset"]
        stops = np.maximum.accumulate(starts + spans["size"])
        gaps = starts[1:] - stops[:-1]
        widest = np.argsort(-gaps, kind="stable")[: (gaps > GAP_BYTES).sum()]
        if most:
            widest = widest[: most - 1]
        edges = np.concatenate([[0], np.sort(widest) + 1, [len(spans)]])
        firsts, path = starts[edges[:-1]], self._paths[spans["object"][0]]
        found = self._chain.bucket.ranges(path, firsts.tolist(), stops[edges[1:] - 1].tolist())
        return starts + np.repeat([data.ctypes.data for data in found] - firsts, np.diff(edges)), found

    def check_seals(self, spans: np.ndarray, data: np.ndarray, sizes: np.ndarray) -> None:
        """Raises if a span of a signed store has the wrong seal. `data` has their bytes, end to end."""
        if self._chain.is_signed and (wrong := (seals_of(data, sizes) != spans["seal"]).any(1)).any():
            raise self.damaged(spans[wrong.argmax()])

    def read_frames(self, spans: np.ndarray) -> tuple[np.ndarray, object]:
        """Reads frames of any objects into memory that a decoder may read past. Returns their addresses, and that."""
        size, groups = int(spans["size"].sum()) + frame.SLACK, by_object(spans)
        memory = allocate(size) if size > MAPPED_BYTES else np.zeros(size, np.uint8)
        starts = np.empty(len(spans), np.int64)
        if groups:
            order = np.concatenate(groups)
            sizes = spans["size"][order]
            starts[order] = np.cumsum(sizes) - sizes

        def keep(numbers: np.ndarray) -> None:
            own = spans.take(numbers)
            addresses, _alive = self.read(own, MOST_RANGES)
            data = digest.gather(addresses, own["size"])
            self.check_seals(own, data, own["size"])
            memory[starts[numbers[0]] :][: len(data)] = data

        small_reads(self._chain, keep, groups)
        return memory.ctypes.data + starts, memory
