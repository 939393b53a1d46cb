"""How ranks agree in the background: each works and reports, the lead decides, and all hear the same outcome."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import msgspec

from ckptsync.errors import DeadlineError, ReplicaError, SyncError
from ckptsync.publish.ranks.board import LOST, Board, wait_until
from ckptsync.publish.ranks.fault import Fault
from ckptsync.publish.ranks.lifelines import Lifelines

PATIENCE_S = 3600.0  # for other ranks' uploads. The loss of a rank is noticed at once.

T = TypeVar("T")


class Topic(NamedTuple):
    """What ranks consult about."""

    series: str  # each rank takes the topics of a series one after the other, in the same order
    name: str  # which no other in the series has
    check: Callable[[], None]  # raises to give up


class Consultation:
    """A context in which a rank calls `report` and then `agree`. This base class serves a group of one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Passes an error on to the other ranks, which raise it too."""

    def report(self, value: T, kind: type[T]) -> list[T]:
        """Hands in this rank's value. The lead gets every rank's, and the others an empty list."""
        return [value]

    def agree(self, decision: T | None, kind: type[T]) -> T:
        """Returns the lead's decision on every rank. The others pass None."""
        return cast(T, decision)


class Seat(NamedTuple):
    """A rank's place in its group."""

    board: Board
    lifelines: Lifelines
    rank: int
    size: int
    leads: bool


class AmongRanks(Consultation):
    """A consultation of several ranks, over their board."""

    def __init__(self, seat: Seat, topic: Topic, litter: list[str]) -> None:
        """`litter` has the keys that earlier topics of the series have left."""
        self._seat, self._check, self._litter = seat, topic.check, litter
        self._outcome = f"{topic.series}/{topic.name}/outcome"
        self._notes = [f"{topic.series}/{topic.name}/{rank}" for rank in range(seat.size)]

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._seat.leads:
            self._litter += [self._outcome, *self._notes] if error else [self._outcome]
        if error:
            fault = Fault.of(error, f"On rank {self._seat.rank} of the trainer: ")
            with contextlib.suppress(SyncError):
                self._seat.board.claim(self._outcome, msgspec.msgpack.encode((fault, None)))

    def report(self, value: T, kind: type[T]) -> list[T]:
        board, lost = self._seat.board, self._seat.lifelines.first
        board.post(self._notes[self._seat.rank], msgspec.msgpack.encode(value))
        if not self._seat.leads:
            return []
        self._wait(lambda: lost.done() or board.has(*self._notes) or board.has(self._outcome))
        if note := board.peek(self._outcome):
            _decision_in(note)
        if not board.has(*self._notes):
            raise ReplicaError(f"{LOST}: {lost.result()}")
        values = [msgspec.msgpack.decode(note, type=kind) for note in board.read(self._notes)]
        board.remove([*self._litter, *self._notes])  # every rank has got this far, so none needs them
        self._litter.clear()
        return values

    def agree(self, decision: T | None, kind: type[T]) -> T:
        board, lifelines = self._seat.board, self._seat.lifelines
        if self._seat.leads:
            with contextlib.suppress(SyncError):  # the decision stands, whoever hears of it
                board.post(self._outcome, msgspec.msgpack.encode((None, decision)))
            return cast(T, decision)
        self._wait(lambda: lifelines.lead or board.has(self._outcome))  # the lead judges the loss of any other
        if (note := board.peek(self._outcome)) is None:
            raise ReplicaError(f"{LOST}: {lifelines.lead}")
        return msgspec.convert(_decision_in(note), kind)

    def _wait(self, condition: Callable[[], object]) -> None:
        def is_over() -> object:
            self._check()
            return condition()

        if not wait_until(is_over, time.monotonic() + PATIENCE_S):
            raise DeadlineError("Some rank of the trainer did not write its share in time. See the ranks' logs.")


def _decision_in(note: bytes) -> Any:
    """The lead's decision in an outcome. It raises the fault, if the outcome is one."""
    fault, decision = msgspec.msgpack.decode(note, type=tuple[Fault | None, Any])
    if fault:
        raise fault.error()
    return decision
