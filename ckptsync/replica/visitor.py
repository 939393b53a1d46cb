"""Fetching a live publisher's newest version, as a worker does. It is no replica, so the trainer never waits for it."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import msgspec

from ckptsync.errors import InputError, ReplicaError, printable
from ckptsync.replica.connection import IDLE_S, LEAD
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.receiver import Receiver
from ckptsync.transport import Dialer, Endpoint, dialer
from ckptsync.transport.asking import Asker
from ckptsync.transport.messages import (
    AskModel,
    Failed,
    Gone,
    Label,
    Message,
    Portrait,
    Refused,
    Staged,
    Whole,
    WorkerHello,
    pack,
    unpack,
)
from ckptsync.weights.layout import Layout

ANSWER_S = 30.0
TRIES = 3  # at a publisher that keeps writing over the version
UNSET = -1  # in the scales that a version lacks

Progress = Callable[[int, int], None]  # bytes done, and in all


class Fetched(NamedTuple):
    version: Label
    mirror: Mirror
    files: dict[str, bytes]

    @property
    def names(self) -> set[str]:
        """The names of the tensors that the version has."""
        slices = self.mirror.layout.slices
        return {piece.name for piece in slices if not (piece.optional and (self.mirror.values(piece) < 0).all())}


def fetch_newest(endpoint: Endpoint, version: Label | None, progress: Progress) -> Fetched:
    """Fetches the newest version into a new mirror. If `version` is given, the newest must have that label."""
    for _ in range(TRIES):
        with closing(dialer(endpoint)) as lines:
            asker = Asker(lines, endpoint.address)
            portrait = asker.ask(AskModel(), lambda message: isinstance(message, Portrait | Refused), ANSWER_S)
            if isinstance(portrait, Refused):
                raise InputError(
                    f"Cannot export from the publisher at {endpoint.address}. {printable(portrait.reason)}"
                )
            assert isinstance(portrait, Portrait)
            assert asker.welcome
            if version is not None and str(version) != str(portrait.version):
                raise InputError(
                    f"The publisher has only its newest version, {portrait.version!r}. Earlier ones are kept only in a "
                    "store."
                )
            visit = _Visit(lines, endpoint, portrait, progress)
            if visit.fetch(asker.welcome):
                return Fetched(portrait.version, visit.mirror, portrait.files)
            del visit  # or there would be two mirrors at once
    raise ReplicaError("The trainer kept writing over the version before it had been read. Export from a store.")


def _blank(layout: Layout) -> Mirror:
    mirror = Mirror(msgspec.structs.replace(layout, is_stored=False))
    optional = [number for number, piece in enumerate(layout.slices) if piece.optional]
    for number in optional:
        mirror.values(layout.slices[number]).fill_(UNSET)
    mirror.trust(optional)
    return mirror


class _Visit:
    def __init__(self, lines: Dialer, endpoint: Endpoint, portrait: Portrait, progress: Progress) -> None:
        self._lines, self._lead, self._portrait, self._progress = lines, endpoint.address, portrait, progress
        self.mirror = _blank(portrait.layout)
        self._receiver = Receiver(self.mirror, endpoint=endpoint)

    def fetch(self, welcome: Message) -> bool:
        """Fills the mirror. Returns False if the version was displaced, or a connection was broken."""
        self._receiver.handle(LEAD, welcome, ())  # its answer is the hello that would make this a replica
        for sender, reply in self._replies():
            if isinstance(reply, Staged):
                self._receiver.claim(reply.attempt)
                self._receiver.accept()
                return True
            if isinstance(reply, Failed):
                raise ReplicaError(f"Version {self._portrait.version!r} was not exported. {printable(reply.reason)}")
            if isinstance(reply, Gone | WorkerHello):
                break
            self._lines.send(sender or self._lead, pack(reply))
        return False

    def _replies(self) -> Iterator[tuple[str, Message]]:
        lines, receiver = self._lines, self._receiver
        first = receiver.handle(LEAD, self._portrait.begin, ())
        for address in receiver.senders:
            lines.dial(address)
        yield from first
        done, total = 0, len(self.mirror.data)
        while True:
            if event := lines.receive(IDLE_S):
                message, payload = unpack(event[1])
                if isinstance(message, Whole):
                    done += message.span[1] - message.span[0] if message.span else sum(map(len, payload))
                    self._progress(min(done, total), total)  # weights that come unquantized are larger
                yield from receiver.handle(LEAD if event[0] == self._lead else event[0], message, payload)
            elif lines.connected(self._lead):
                yield from receiver.idle(time.monotonic())
            else:
                raise ReplicaError(f"The publisher at {self._lead} was lost. Nothing was written.")
