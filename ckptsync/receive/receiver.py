"""One worker's part of a sync: staging on its own thread, and the steps of a commit on the model's."""

import logging
import threading
from functools import partial
from typing import Any, Literal, Protocol, TypedDict

import numpy as np
from torch import nn

from ckptsync.errors import ReplicaError, SyncError, describe
from ckptsync.receive import pointers
from ckptsync.receive.connection import converse
from ckptsync.receive.mirror import Mirror
from ckptsync.transport import Endpoint
from ckptsync.wire import delta
from ckptsync.wire.digests import combine
from ckptsync.wire.messages import (
    Abort,
    Ack,
    Begin,
    End,
    Failed,
    Frames,
    Message,
    Patch,
    Pieces,
    Staged,
    Version,
    Welcome,
    WorkerHello,
)

log = logging.getLogger("ckptsync")

Step = Literal["connect", "disconnect", "prepare", "write", "undo", "accept"]


class Vote(TypedDict):
    """A worker's answer to a step. It crosses vLLM's RPC, so it is a plain dict."""

    error: str | None
    usable: bool  # the live model holds one whole, real version
    version: Version | None
    recompute: bool  # the update makes the cache of running requests unreadable


class LiveModel(Protocol):
    """The model in one worker."""

    model: nn.Module
    mirror: Mirror
    forward_rebinds: bool  # forward passes may replace tensors that are outside the state dict

    def review(self) -> bool:
        """Refuses a staged mirror that cannot be committed. Returns whether it forces a recompute."""

    def reload(self) -> None:
        """Makes the model, in place, what a cold start from the mirror would be."""

    def commit(self) -> None:
        """As `reload`, but it may build on the version before and on what `review` prepared."""

    def settle(self) -> None:
        """After a commit or its undo, once the model holds the mirror's version for good."""


class Receiver:
    def __init__(self, live: LiveModel, rank: int = 0) -> None:
        self._live, self._mirror, self._rank = live, live.mirror, rank
        self._replica = ""
        self._usable = live.mirror.complete
        self._version: Version | None = None
        self._baseline: pointers.Survey | None = None
        self._network: tuple[threading.Thread, threading.Event] | None = None

        self._turn = threading.Condition()
        self._attempt: int | None = None
        self._phase: Literal["idle", "staging", "staged", "committing"] = "idle"
        self._chunks: set[int] = set()
        self._recompute = False
        self._before_write: pointers.Survey | None = None

    def handle(self, message: Message, payload: Frames) -> Message | None:
        """Stages. The live model is not touched, and goes on serving."""
        with self._turn:
            if self._phase == "committing" and not isinstance(message, Welcome | Begin):
                return None
            self._turn.wait_for(lambda: self._phase != "committing")
            match message:
                case Begin(attempt, base) if base == combine(self._mirror.digests):
                    self._reset()
                    self._attempt, self._phase = attempt, "staging"
                case Welcome() | Begin():  # the publisher does not know what is held here
                    self._reset()
                    return WorkerHello(self._replica, self._rank, self._mirror.needs, list(self._mirror.digests))
                case Abort(attempt) if attempt == self._attempt:
                    self._reset()
                case Pieces() | Patch() | End() if message.attempt == self._attempt and self._phase == "staging":
                    try:
                        return self._stage(message, payload)
                    except Exception as error:
                        self._reset()
                        return Failed(message.attempt, self._explain(error))
            return None

    def _stage(self, message: Pieces | Patch | End, payload: Frames) -> Message:
        if isinstance(message, End):
            self._mirror.verify(message.target)
            self._phase = "staged"
            return Staged(message.attempt)
        if message.chunk not in self._chunks:
            self._chunks.add(message.chunk)
            if isinstance(message, Patch):
                self._mirror.patch(delta.decode(payload, message.first, message.count, len(self._mirror.data)))
            else:
                for piece, frame in zip(message.pieces, payload, strict=True):
                    self._mirror.write(piece, np.frombuffer(frame, np.uint8))
        return Ack(message.attempt, message.chunk)

    def _reset(self) -> None:
        self._mirror.roll_back()
        self._attempt, self._phase, self._chunks = None, "idle", set()
        self._recompute, self._before_write = False, None
        self._turn.notify_all()

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, SyncError):
            log.error("Worker %d failed in a sync", self._rank, exc_info=error)
        return describe(error)

    def step(self, step: Step, *args: Any) -> Vote:
        """Never raises: once a rank raises in an RPC, vLLM gives every later call a stale reply."""
        failure = None
        try:
            getattr(self, f"_{step}")(*args)
        except Exception as error:
            failure = self._explain(error)
        return Vote(error=failure, usable=self._usable, version=self._version, recompute=self._recompute)

    def _connect(self, address: str, token: str | None, replica: str) -> None:
        self._disconnect()
        self.hold_pointers()
        self._replica, stop = replica, threading.Event()
        run = partial(converse, Endpoint(address, token), self.handle, stop)
        self._network = threading.Thread(target=run, name="ckptsync-receiver", daemon=True), stop
        self._network[0].start()

    def hold_pointers(self) -> None:
        """From the first call on, no tensor may move."""
        if self._baseline is None:
            found = pointers.survey(self._live.model)
            everything = not self._live.forward_rebinds
            self._baseline = {name: held for name, held in found.items() if everything or held.in_state_dict}

    def _disconnect(self) -> None:
        if self._network:
            (thread, stop), self._network = self._network, None
            stop.set()
            self._undo()
            thread.join()
            with self._turn:
                self._reset()

    def _prepare(self, attempt: int) -> None:
        with self._turn:
            if (self._attempt, self._phase) != (attempt, "staged"):
                raise ReplicaError("The staged update was dropped when the connection broke. Publish again.")
            self._phase = "committing"
        self._recompute = self._live.review()
        assert self._baseline is not None
        cure = "Something replaced them since the replica attached. Update tensors with copy_(), or start anew."
        pointers.check(self._baseline, pointers.survey(self._live.model), cure)

    def _write(self) -> None:
        assert self._phase == "committing"
        assert self._baseline is not None
        self._before_write = pointers.survey(self._live.model) | self._baseline
        self._usable = False
        self._live.commit()
        cure = "The model's post-load processing must write into the tensors that it has, not make new ones."
        pointers.check(self._before_write, pointers.survey(self._live.model), cure)
        self._usable = True

    def _undo(self) -> None:
        with self._turn:
            if self._phase != "committing":
                return
            try:
                self._mirror.roll_back()
                if (before := self._before_write) is not None:
                    self._usable = False
                    pointers.put_back(before, pointers.survey(self._live.model), keep_values=False)
                    if self._mirror.complete:
                        self._live.reload()
                        pointers.put_back(before, pointers.survey(self._live.model), keep_values=True)
                        pointers.check(before, pointers.survey(self._live.model), "Restart the replica.")
                        self._usable = True
                        self._live.settle()
            finally:
                self._reset()

    def _accept(self, version: Version) -> None:
        with self._turn:
            self._mirror.accept()
            self._version = version
            self._reset()
        self._live.settle()
