"""An engine's agent: it commits on all of the engine's workers, or on none."""

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from ckptsync import limits
from ckptsync.errors import DeadlineError, ReplicaError, by_rank, describe
from ckptsync.processes import this_process
from ckptsync.replica.commit import Step, Vote
from ckptsync.replica.connection import LEAD, RETRY_S, Replies, Stop
from ckptsync.replica.identity import Identity
from ckptsync.replica.standing import Standing
from ckptsync.transport.messages import (
    Abort,
    AgentHello,
    Check,
    Chosen,
    Commit,
    Current,
    Failed,
    Frames,
    Label,
    Message,
    Ping,
    Refused,
    Serving,
    Verified,
    Verify,
    Welcome,
)

log = logging.getLogger("ckptsync")

Observer = Callable[[Serving | Failed | Verified], None]  # hears each outcome


class Engine(Protocol):
    """What an agent needs of the engine that it updates."""

    def step(self, step: Step, *args: Any) -> list[Vote]:
        """Runs a step on every worker's receiver."""

    def pause(self, recompute: bool, check: Callable[[], None]) -> float:
        """Returns once no forward pass runs, and no later request can reach cache that exists now.

        It calls `check`, which may raise, while it waits. The result is how long it first went on serving in full.
        """

    def resume(self, version: Label | None) -> None:
        """Serves again, also after `halt` or with no pause before. None keeps the label."""

    def halt(self) -> None:
        """Refuses requests until `resume`, because the weights are not valid."""

    def needs_this_thread(self) -> bool:
        """Whether the calling thread runs the engine, so that it must not wait for a commit."""

    def release(self) -> None:
        """Takes back what attaching did to the engine."""


def errors_in(votes: list[Vote]) -> str | None:
    """What the workers that failed a step say, as one text."""
    return by_rank([vote["error"] for vote in votes])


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
    """The commit protocol, free of sockets and threads. Only `overhear` and `lose_publisher` are for another thread."""

    senders: frozenset[str] = frozenset()  # it talks to the lead alone

    def __init__(
        self,
        engine: Engine,
        observe: Observer | None = None,
        identity: Identity | None = None,
        standing: Standing | None = None,
    ) -> None:
        self.engine, self._observe = engine, observe or (lambda outcome: None)
        self.name, self.place = identity or Identity.new()
        self.standing = standing or Standing()
        self.closing = Stop()
        self.workers = self._chosen = 0
        self.last_stamp = 0  # of the last version that it served, even if it has been halted since
        self._aborted: int | None = None  # the last attempt that the publisher gave up on
        self._cut_off = False  # the connection that it is answering has ended
        self._is_stored = False  # the commit is of a stored version, and needs no publisher
        self._answered: Serving | Failed | None = None
        self._ending: Callable[[], object] | None = None  # of a commit that is under way, or that was broken off
        self._retry_at = 0.0

    @property
    def version(self) -> Label | None:
        return self.standing.view.version

    def take_stock(self, votes: list[Vote]) -> None:
        """Sets the standing from what the workers say that they hold."""
        self.workers, self.last_stamp = len(votes), votes[0]["stamp"]
        if all(vote["usable"] for vote in votes):
            self.standing.hold(votes[0]["version"])
        else:
            self.standing.halt()

    @property
    def stamp(self) -> int:
        return 0 if self.version is None else self.last_stamp

    def hello(self) -> AgentHello:
        return AgentHello(self.name, self.workers, self.version, self.stamp, self._chosen, self.place, this_process())

    def idle(self, now: float) -> Replies:
        if self._ending and now >= self._retry_at:
            self._retry_at = now + RETRY_S
            with contextlib.suppress(Exception):  # reported when the commit broke off
                self.end_commit()
                return [(LEAD, self.hello())]  # so the lead brings it up to date
        return []

    def end_commit(self) -> None:
        """Finishes a commit that was broken off after every worker had written, and takes back any other."""
        if self._ending:
            try:
                self._ending()
            except Exception:
                self._halt()
                raise
            self._ending = None
            log.warning("The engine answers again, and holds version %r.", self.version)

    def lose_publisher(self) -> None:
        self._cut_off = True
        self.standing.disconnect()

    def overhear(self, message: Message) -> bool:
        """Takes note of a message at once, even during a commit. Returns whether that was all that it needs."""
        match message:
            case Current():
                self.standing.hear(message.version)
                if message.is_reached:
                    self.standing.confirm()
            case Chosen():
                self._chosen = max(self._chosen, message.label)
            case Abort():
                self._aborted = message.attempt
            case Refused():
                self.standing.fail(f"The publisher reports a refusal. {message.reason}")
            case Welcome():
                self._cut_off = True
                return False
            case _:
                return isinstance(message, Ping)
        return True

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        if self.overhear(message):
            return []
        if isinstance(message, Welcome):
            self._cut_off = False
            self.standing.connect()
            return [(LEAD, self.hello())]
        if isinstance(message, Verify):
            return [(LEAD, self.check(message.ticket))]
        if not isinstance(message, Commit):
            return []
        if not (self._answered and self._answered.attempt == message.attempt):  # a repeat must not be a failure
            self._answered = self.commit(message)
        if isinstance(self._answered, Failed) and self.closing.is_set():  # the goodbye is the answer
            return []
        return [(LEAD, self._answered)]

    def check(self, ticket: int) -> Verified:
        verified = Verified(ticket, verify(self.engine))
        if verified.check.problem:
            self.standing.fail(f"A check failed. {verified.check.problem}")
        self._observe(verified)
        return verified

    def commit(self, commit: Commit, is_stored: bool = False) -> Serving | Failed:
        """Commits what the workers have staged, and says how that went. If the engine fails, it halts that."""
        try:
            self.end_commit()
            self._is_stored = is_stored
            self._ending = partial(self._undo, commit.attempt, "")
            reply = self._commit(commit)
            self._ending = None
        except Exception as error:
            if not (isinstance(error, DeadlineError) or self.closing.is_set()):
                log.exception("The engine failed in a sync")
            self._halt()
            reply = Failed(commit.attempt, f"The engine failed: {describe(error)}", stopped=True)
        if isinstance(reply, Failed):
            self.refuse(reply, f"Version {commit.version!r} was not committed. {reply.reason}")
        else:
            self._observe(reply)
        return reply

    def refuse(self, failure: Failed, text: str) -> None:
        self.standing.fail(text)
        self._observe(failure)

    def _halt(self) -> None:
        self.standing.halt()
        with contextlib.suppress(Exception):  # its front end at least can refuse requests
            self.engine.halt()

    def _check_wanted(self, attempt: int) -> None:
        """Raises if there is no longer a reason to wait for running requests."""
        if self._aborted == attempt:
            raise ReplicaError("The publisher gave up on it while the replica waited for its running requests.")
        if self._cut_off and not self._is_stored:
            raise ReplicaError("The publisher was lost while the replica waited for its running requests.")
        if self.closing.is_set():
            raise ReplicaError("The replica was closed while it waited for its running requests.")

    def _commit(self, commit: Commit) -> Serving | Failed:
        """Prepare, pause, write, resume, accept. Every worker votes before the pause, and again before it ends."""
        engine = self.engine
        votes = engine.step("prepare", commit.attempt)
        if refusal := errors_in(votes):
            return Failed(commit.attempt, refusal, stopped=not all(v["usable"] for v in engine.step("undo")))

        prepare_s, paused_at = _held_s(votes), time.perf_counter()
        writes = any(vote["writes"] for vote in votes)
        if writes:
            check = partial(self._check_wanted, commit.attempt)
            try:
                paused_at += engine.pause(any(vote["recompute"] for vote in votes), check)
                check()
                failure = errors_in(votes := engine.step("write"))
            except Exception as error:
                failure = describe(error)
            if failure:
                return self._undo(commit.attempt, failure)
        self._ending = partial(self._finish, commit)
        resumed_at, accept_s = self._finish(commit)
        pause_s = prepare_s + (resumed_at - paused_at if writes else 0) + accept_s

        stale = tuple(sorted({part for vote in votes for part in vote["stale"]}))
        reloaded = next((vote["reloaded"] for vote in votes if vote["reloaded"]), None)
        how = f"a reload, because {reloaded}" if reloaded else "a patch" if writes else "no byte changed"
        log.info("Committed version %r (%s). It held the engine for %.1f ms.", commit.version, how, 1000 * pause_s)
        return Serving(commit.attempt, pause_s, stale, max(vote["write_s"] for vote in votes), reloaded)

    def _finish(self, commit: Commit) -> tuple[float, float]:
        """Resumes and accepts. Returns when the engine went on, and how long accepting then held it again."""
        self.last_stamp = commit.stamp
        # First, or a forward pass could see the new weights under the old label.
        self.standing.commit(commit.version, self._is_stored)
        self.engine.resume(commit.version)
        resumed_at = time.perf_counter()
        self.standing.resume()
        return resumed_at, _held_s(self.engine.step("accept", commit.version, commit.stamp))

    def _undo(self, attempt: int, failure: str) -> Failed:
        votes = self.engine.step("undo")
        self.take_stock(votes)  # this undo may have repaired an earlier one
        if all(vote["usable"] for vote in votes):
            self.engine.resume(None)
            self.standing.resume()
            return Failed(attempt, failure, version=self.version)
        self.engine.halt()
        if second := errors_in(votes):
            failure += f" Undoing it failed too: {second}"
        return Failed(attempt, failure, stopped=True)
