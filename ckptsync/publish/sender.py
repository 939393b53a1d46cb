"""Sending this process's share of a version to the workers that fetch it, free of sockets, threads and clocks."""

import contextlib
import logging
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ckptsync.errors import ReplicaError, SyncError, describe
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.transfer import CHUNK_BYTES, Encoding, Transfer
from ckptsync.transport.base import Payload, Peer, Send
from ckptsync.transport.shared import Ring
from ckptsync.wire import limits
from ckptsync.wire.digests import SIZE, digest
from ckptsync.wire.messages import Abort, Ack, End, Failed, Fetch, Gone, Message, Share, Traffic, pack

WINDOW = 4  # chunks that a worker may have unacknowledged, which bounds its queue

log = logging.getLogger("ckptsync")


@dataclass
class Feed:
    """One worker's progress through an attempt."""

    attempt: int
    transfer: Transfer | None = None  # until the worker knows its parts
    sent: int = 0
    unacknowledged: set[int] = field(default_factory=set)
    wire_bytes: int = 0
    ring: Ring | None = None
    starved: bool = False  # the version was still being encoded at the last look


class Sender:
    """One thread handles messages. A second may `add` and `keep_only`, and a third may `close`."""

    def __init__(
        self, send: Send, encoding: Encoding, chunk_bytes: int = CHUNK_BYTES, ring: Ring | None = None
    ) -> None:
        self._send, self._encoding, self._chunk_bytes, self._ring = send, encoding, chunk_bytes, ring
        self.snapshots: dict[int, Snapshot] = {}  # by serial
        self.feeds: dict[Peer, Feed] = {}
        # Workers in the same state share a transfer: for as long as any uses it, and while its update is open.
        self._transfers = weakref.WeakValueDictionary[tuple[int, bytes, bytes], Transfer]()
        self._open: dict[int, list[Transfer]] = {}

    def add(self, serial: int, snapshot: Snapshot) -> None:
        self.snapshots, self._open[serial] = self.snapshots | {serial: snapshot}, []

    def close(self, serial: int) -> None:
        """The update has its verdict. Its version can still be fetched."""
        self._open.pop(serial, None)

    def keep_only(self, serials: Collection[int]) -> None:
        for serial in [serial for serial in self.snapshots if serial not in serials]:
            self.snapshots = {other: snapshot for other, snapshot in self.snapshots.items() if other != serial}
            self.close(serial)

    def drop(self, peer: Peer) -> None:
        if (feed := self.feeds.pop(peer, None)) and feed.ring:
            for chunk in feed.unacknowledged:
                feed.ring.release((peer, chunk))

    def handle(self, peer: Peer, message: Fetch | Ack | Abort) -> None:
        feed = self.feeds.get(peer)
        if feed is None or feed.attempt != message.attempt:
            if not isinstance(message, Fetch):
                return
            self.drop(peer)
            feed = self.feeds[peer] = Feed(message.attempt)
        with self._answering_failure(peer, feed):
            match message:
                case Abort():
                    self.drop(peer)
                case Fetch() if feed.transfer is None:
                    self._start(peer, feed, message)
                case Ack(chunk=chunk) if feed.transfer:
                    feed.unacknowledged.discard(chunk)
                    if feed.ring:
                        feed.ring.release((peer, chunk))
                    self._pump(peer, feed, feed.transfer)

    def resume(self) -> None:
        """Goes on with versions that are still being encoded."""
        for peer, feed in [(peer, feed) for peer, feed in self.feeds.items() if feed.starved]:
            with self._answering_failure(peer, feed):
                assert feed.transfer
                self._pump(peer, feed, feed.transfer)

    @contextlib.contextmanager
    def _answering_failure(self, peer: Peer, feed: Feed) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, SyncError):
                log.exception("Sending a version failed")
            self._finish(peer, Failed(feed.attempt, f"The publisher could not send it: {describe(error)}"))

    def _start(self, peer: Peer, feed: Feed, fetch: Fetch) -> None:
        if (snapshot := self.snapshots.get(fetch.serial)) is None:
            return self._finish(peer, Gone(feed.attempt))
        if fetch.layout not in snapshot.catalog.layouts:
            raise ReplicaError("the version was not encoded for this worker's layout.")
        parts = snapshot.parts_for(fetch.layout)
        if fetch.parts != parts.key:
            limits.PARTS.check(len(parts.listing), "This rank's share")
            return self._post(peer, feed, Share(feed.attempt, parts.listing))
        if len(fetch.held) != SIZE * len(parts.slices):
            raise ReplicaError("The worker did not give a digest for each part.")

        key = fetch.serial, parts.key, digest(fetch.held)
        if (transfer := self._transfers.get(key)) is None:
            held = [fetch.held[at : at + SIZE] for at in range(0, len(fetch.held), SIZE)]
            bases = list(self.snapshots.values())
            transfer = self._transfers[key] = Transfer(parts, held, bases, snapshot, self._encoding, self._chunk_bytes)
            if len(kept := self._open.get(fetch.serial, [])) < limits.LAYOUTS.most:
                kept.append(transfer)
        feed.transfer, feed.ring = transfer, self._ring if fetch.shared else None
        self._pump(peer, feed, transfer)

    def _pump(self, peer: Peer, feed: Feed, transfer: Transfer) -> None:
        transfer.catch_up()
        if transfer.lost:
            return self._finish(peer, Gone(feed.attempt))
        feed.starved = transfer.target is None
        while len(feed.unacknowledged) < WINDOW and (chunk := transfer.chunk(feed.sent)):
            if feed.ring and chunk.is_plain and (spans := feed.ring.put(chunk.payload, (peer, feed.sent))):
                feed.wire_bytes += sum(map(len, chunk.payload.frames))
                self._post(peer, feed, chunk.header(feed.attempt, feed.sent, spans=spans))
            else:
                self._post(peer, feed, chunk.header(feed.attempt, feed.sent), chunk.payload)
            feed.unacknowledged.add(feed.sent)
            feed.sent += 1
        if transfer.target is not None and not feed.unacknowledged:
            traffic = Traffic(feed.wire_bytes, transfer.patched, transfer.whole)
            size = len(pack(End(feed.attempt, transfer.target, traffic, transfer.left)))
            self._finish(peer, End(feed.attempt, transfer.target, traffic + Traffic(size), transfer.left))

    def _post(self, peer: Peer, feed: Feed, message: Message, payload: Payload | None = None) -> None:
        limits.FRAME_BYTES.check(len(head := pack(message)), "A header")
        feed.wire_bytes += len(head) + sum(map(len, payload.frames if payload else ()))
        self._send(peer, head, payload)

    def _finish(self, peer: Peer, message: End | Gone | Failed) -> None:
        self.drop(peer)
        self._send(peer, pack(message), None)

    def progress(self) -> tuple[int, int]:
        """Bytes of weights sent, and to send, to the workers that are fetching."""
        transfers = [feed.transfer for feed in self.feeds.values() if feed.transfer]
        return sum(t.patched + t.whole for t in transfers), sum(transfer.size for transfer in transfers)
