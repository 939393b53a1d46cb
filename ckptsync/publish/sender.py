"""Sending this rank's share of a version to the workers that fetch it, free of sockets and threads."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from ckptsync import limits
from ckptsync.errors import SyncError, describe
from ckptsync.publish.transfer import CHUNK_BYTES, Chunk, GoneError, Route, Transfer
from ckptsync.transport.base import Payload, Peer, Send
from ckptsync.transport.messages import (
    Abort,
    Ack,
    Describe,
    End,
    Failed,
    Fetch,
    Gone,
    Message,
    Relist,
    Traffic,
    pack,
)
from ckptsync.transport.shared import Ring
from ckptsync.weights.layout import Layout
from ckptsync.weights.mirror import Mirror

WINDOW = 4  # chunks that a worker may have unacknowledged, which bounds its queue
# Workers that fetch the same chunks keep in step, so that each is made and stored once. The first waits for the others
# for as long as it waits for its own link, and this much more.
PATIENCE_S = 1.0
TIMED_BYTES = 64 << 20  # sent whole: enough to show how fast a link is

log = logging.getLogger("ckptsync")


@dataclass
class Feed:
    """One worker's progress through an attempt."""

    attempt: int
    transfer: Transfer | None = None  # until the worker knows its parts
    ring: Ring | None = None
    sent: int = 0
    unacknowledged: dict[int, Chunk] = field(default_factory=dict)
    wire_bytes: int = 0
    whole_bytes: int = 0
    waited_s: float = 0.0  # for acknowledgements, with a full window
    full_since: float | None = None
    held_s: float = 0.0  # for other workers
    held_since: float | None = None


class Sender:
    """Feeds chunks to each worker that fetches from this rank. One thread calls it."""

    def __init__(self, send: Send, mirror: Mirror, ring: Ring | None, clock: Callable[[], float]) -> None:
        self._send, self._mirror, self._ring, self._clock = send, mirror, ring, clock
        self.chunk_bytes = CHUNK_BYTES
        self.feeds: dict[Peer, Feed] = {}
        self.seconds_a_byte = 0.0  # on the slowest link of the last version that went whole
        self._timed: int | None = None
        self._layouts: dict[bytes, Layout] = {}
        self._routes: dict[bytes, Route] = {}  # by layout
        # Workers in the same state share a transfer.
        self._transfers = weakref.WeakValueDictionary[tuple[int, bytes, bytes], Transfer]()

    def expect(self, layouts: dict[bytes, Layout]) -> None:
        """Sets the layouts that workers are known to have. A worker with any other is asked to describe it."""
        self._layouts = layouts.copy()
        self._routes = {key: route for key, route in self._routes.items() if key in layouts}

    def drop(self, peer: Peer) -> None:
        if (feed := self.feeds.pop(peer, None)) and feed.transfer:
            feed.transfer.readers.pop(peer, None)

    def handle(self, peer: Peer, message: Fetch | Ack | Abort) -> None:
        feed = self.feeds.get(peer)
        if feed is None or feed.attempt != message.attempt:
            if not isinstance(message, Fetch):
                return
            self.drop(peer)
            feed = self.feeds[peer] = Feed(message.attempt)
        if isinstance(message, Abort):
            self.drop(peer)
            if message.misfit and feed.transfer:
                feed.transfer.audit(feed.unacknowledged)
        elif isinstance(message, Ack):
            feed.unacknowledged.pop(message.chunk, None)
            self._advance(peer, feed)
            for other, held in [(other, own) for other, own in self.feeds.items() if own.held_since is not None]:
                self._advance(other, held)
        elif feed.transfer is None:
            self._advance(peer, feed, message)

    def resume(self) -> None:
        """Goes on with versions that are still being written."""
        for peer, feed in list(self.feeds.items()):
            if len(feed.unacknowledged) < WINDOW:
                self._advance(peer, feed)

    def _advance(self, peer: Peer, feed: Feed, fetch: Fetch | None = None) -> None:
        try:
            if fetch:
                self._start(peer, feed, fetch)
            if feed.transfer:
                self._pump(peer, feed, feed.transfer)
        except GoneError:
            self._finish(peer, Gone(feed.attempt))
        except Exception as error:
            if not isinstance(error, SyncError):
                log.exception("Sending a version failed")
            self._finish(peer, Failed(feed.attempt, f"The publisher could not send it: {describe(error)}"))

    def _start(self, peer: Peer, feed: Feed, fetch: Fetch) -> None:
        if (version := self._mirror.find(fetch.serial)) is None:
            raise GoneError
        if fetch.described and fetch.described.key not in self._layouts:
            limits.LAYOUTS.check(len(self._layouts) + 1, "The fleet")
            self._layouts[fetch.described.key] = fetch.described
        if (layout := self._layouts.get(fetch.layout)) is None:
            return self._post(peer, feed, Describe(feed.attempt))
        route = self._routes.get(layout.key)
        if route is None or not route.serves(version):
            route = self._routes[layout.key] = Route(self._mirror, version, layout)
        if fetch.parts != route.key:
            return self._post(peer, feed, Relist(feed.attempt, route.listing))

        key = fetch.serial, route.key, fetch.held
        if (transfer := self._transfers.get(key)) is None:
            transfer = self._transfers[key] = Transfer(self._mirror, version, route, fetch.held, self.chunk_bytes)
        feed.transfer, feed.ring = transfer, self._ring if fetch.shared else None
        transfer.readers[peer] = 0

    def _pump(self, peer: Peer, feed: Feed, transfer: Transfer) -> None:
        """Sends a worker chunks until its window is full or none is ready, and `End` once all are acknowledged."""
        if feed.full_since is not None:
            feed.waited_s, feed.full_since = feed.waited_s + self._clock() - feed.full_since, None
        if feed.held_since is not None:
            feed.held_s, feed.held_since = feed.held_s + self._clock() - feed.held_since, None
        transfer.catch_up()
        while len(feed.unacknowledged) < WINDOW:
            if feed.held_s < feed.waited_s + PATIENCE_S and transfer.would_leave_behind(feed.sent):
                feed.held_since = self._clock()
                return
            if (chunk := transfer.chunk(feed.sent, feed.ring)) is None:
                break
            if len(chunk.data):
                if chunk.slot:  # `_post` counts only what goes over the socket
                    feed.wire_bytes += len(chunk.data)
                if chunk.is_whole:
                    feed.whole_bytes += len(chunk.data)
                self._post(peer, feed, chunk.header(feed.attempt, feed.sent), chunk.payload)
                feed.unacknowledged[feed.sent] = chunk
            transfer.readers[peer] = feed.sent = feed.sent + 1
        if len(feed.unacknowledged) == WINDOW:
            feed.full_since = self._clock()
        elif ending := transfer.ending(feed.sent):
            self._note_speed(feed, transfer)
            traffic = Traffic(feed.wire_bytes, transfer.patched, transfer.whole)
            size = len(pack(End(feed.attempt, *ending, traffic)))
            if not feed.unacknowledged:
                self._finish(peer, End(feed.attempt, *ending, traffic + Traffic(wire_bytes=size)))

    def _note_speed(self, feed: Feed, transfer: Transfer) -> None:
        if feed.whole_bytes >= TIMED_BYTES and not feed.ring:
            others = self.seconds_a_byte if self._timed == transfer.version.serial else 0.0
            self._timed, self.seconds_a_byte = transfer.version.serial, max(others, feed.waited_s / feed.whole_bytes)

    def _post(self, peer: Peer, feed: Feed, message: Message, payload: Payload | None = None) -> None:
        head = pack(message)
        limits.FRAME_BYTES.check(len(head), "A header")
        feed.wire_bytes += len(head) + sum(map(len, payload.frames if payload else ()))
        self._send(peer, head, payload)

    def _finish(self, peer: Peer, message: End | Gone | Failed) -> None:
        self.drop(peer)
        self._send(peer, pack(message), None)

    def progress(self) -> tuple[int, int]:
        """The bytes of weights sent, and in all, for the workers that are fetching. Any thread may ask."""
        transfers = [feed.transfer for feed in list(self.feeds.values()) if feed.transfer]
        return sum(t.patched + t.whole for t in transfers), sum(transfer.size for transfer in transfers)
