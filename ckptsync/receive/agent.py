"""An engine's agent: it commits on all of the engine's workers, or on none."""

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from ckptsync.errors import DeadlineError, describe, printable
from ckptsync.processes import this_process
from ckptsync.receive.connection import LEAD, RETRY_S, Replies
from ckptsync.receive.identity import Identity
from ckptsync.receive.receiver import Step, Vote
from ckptsync.wire import limits
from ckptsync.wire.messages import (
    AgentHello,
    Check,
    Chosen,
    Commit,
    Failed,
    Frames,
    Message,
    Serving,
    Verified,
    Verify,
    Version,
    Welcome,
)

log = logging.getLogger("ckptsync")

Observer = Callable[[Serving | Failed | Verified, Version | None], None]  # hears each outcome, and the label after it


class Engine(Protocol):
    """What an agent needs of the engine that it updates."""

    def step(self, step: Step, *args: Any) -> list[Vote]:
        """Runs a step on every worker's receiver."""

    def pause(self, recompute: bool) -> None:
        """Returns once no forward pass runs, and no later request can reach cache that exists now."""

    def resume(self, version: Version | None) -> None:
        """Serves again, also after `halt`. None keeps the label."""

    def halt(self) -> None:
        """Refuses requests until `resume`, because the weights are not valid."""

    def needs_this_thread(self) -> bool:
        """Whether the calling thread runs the engine, so that it must not wait for a commit."""

    def release(self) -> None:
        """Takes back what attaching did to the engine."""


def errors_in(votes: list[Vote]) -> str | None:
    ranks: dict[str, list[int]] = {}
    for rank, vote in enumerate(votes):
        if vote["error"]:
            ranks.setdefault(vote["error"], []).append(rank)
    lines = (text if len(at) == len(votes) else f"Rank {at[0]}: {text}" for text, at in ranks.items())
    return " ".join(lines) or None


def _held_s(votes: list[Vote]) -> float:
    return max(vote["held_s"] for vote in votes)


def verify(engine: Engine) -> Check:
    """Whether every worker's live bytes are those of the version that it last committed."""
    try:
        votes = engine.step("verify")
    except Exception as error:
        return Check(None, describe(error)[: limits.TEXT.most])
    problem = errors_in(votes)
    return Check(votes[0]["version"], problem and problem[: limits.TEXT.most])


class Agent:
    """The commit protocol, free of sockets and threads."""

    senders: frozenset[str] = frozenset()  # it talks to the lead alone

    def __init__(self, engine: Engine, observe: Observer | None = None, identity: Identity | None = None) -> None:
        self.engine, self._observe = engine, observe or (lambda outcome, version: None)
        self.name, self._place = identity or Identity.new()
        self.version: Version | None = None
        self.workers = self.stamp = self._chosen = 0
        self._answered: Serving | Failed | None = None
        self._ending: Callable[[], object] | None = None  # of a commit that is under way, or that was broken off
        self._retry_at = 0.0

    def _hello(self) -> AgentHello:
        stamp = 0 if self.version is None else self.stamp
        return AgentHello(self.name, self.workers, self.version, stamp, self._chosen, self._place, this_process())

    def idle(self, now: float) -> Replies:
        if self._ending and now >= self._retry_at:
            self._retry_at = now + RETRY_S
            with contextlib.suppress(Exception):  # reported when the commit broke off
                self.end_commit()
                return [(LEAD, self._hello())]  # so the lead brings it up to date
        return []

    def end_commit(self) -> None:
        """Finishes a commit that was broken off after every worker had written, and takes back any other."""
        if self._ending:
            self._ending()
            self._ending = None
            log.warning("The engine answers again, and holds version %r.", self.version)

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        if isinstance(message, Welcome):
            return [(LEAD, self._hello())]
        if isinstance(message, Chosen):
            self._chosen = max(self._chosen, message.label)
        if isinstance(message, Verify):
            self._observe(verified := Verified(message.ticket, verify(self.engine)), self.version)
            return [(LEAD, verified)]
        if not isinstance(message, Commit):
            return []
        if self._answered and self._answered.attempt == message.attempt:  # a repeat must not be answered as a failure
            return [(LEAD, self._answered)]
        try:
            self.end_commit()
            self._ending = partial(self._undo, message.attempt, "")
            reply = self._commit(message)
            self._ending = None
        except Exception as error:
            if not isinstance(error, DeadlineError):
                log.exception("The engine failed in a sync")
            self.version = None
            with contextlib.suppress(Exception):  # its front end at least can refuse requests
                self.engine.halt()
            reply = Failed(message.attempt, f"The engine failed: {describe(error)}", stopped=True)
        if isinstance(reply, Failed):
            log.error("Version %r was not committed. %s", message.version, printable(reply.reason))
        self._answered = reply
        self._observe(reply, self.version)
        return [(LEAD, reply)]

    def _commit(self, commit: Commit) -> Serving | Failed:
        """Prepare, pause, write, resume, accept. Every worker votes before the pause, and again before it ends."""
        engine = self.engine
        votes = engine.step("prepare", commit.attempt)
        if refusal := errors_in(votes):
            return Failed(commit.attempt, refusal, stopped=not all(v["usable"] for v in engine.step("undo")))

        prepare_s, paused_at = _held_s(votes), time.perf_counter()
        try:
            engine.pause(recompute=any(vote["recompute"] for vote in votes))
            failure = errors_in(votes := engine.step("write"))
        except Exception as error:
            failure = describe(error)
        if failure:
            return self._undo(commit.attempt, failure)
        self._ending = partial(self._finish, commit)
        resumed_at, accept_s = self._finish(commit)
        pause_s = prepare_s + (resumed_at - paused_at) + accept_s

        stale = tuple(sorted({part for vote in votes for part in vote["stale"]}))
        reloaded = next((vote["reloaded"] for vote in votes if vote["reloaded"]), None)
        return Serving(commit.attempt, pause_s, stale, max(vote["write_s"] for vote in votes), reloaded)

    def _finish(self, commit: Commit) -> tuple[float, float]:
        """Returns when the engine went on, and how long accepting then held it again."""
        # First, or a forward pass could see the new weights under the old label.
        self.version, self.stamp = commit.version, commit.stamp
        self.engine.resume(commit.version)
        resumed_at = time.perf_counter()
        return resumed_at, _held_s(self.engine.step("accept", commit.version, commit.stamp))

    def _undo(self, attempt: int, failure: str) -> Failed:
        votes = self.engine.step("undo")
        if all(vote["usable"] for vote in votes):
            self.version, self.stamp = (
                votes[0]["version"],
                votes[0]["stamp"],
            )  # this undo may have repaired an earlier one
            self.engine.resume(None)
            return Failed(attempt, failure, version=self.version)
        self.version = None
        self.engine.halt()
        if second := errors_in(votes):
            failure += f" Undoing it failed too: {second}"
        return Failed(attempt, failure, stopped=True)
