"""An engine's agent: it commits on all of the engine's workers, or on none."""

import atexit
import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from ckptsync.errors import DeadlineError, ReplicaError, describe, printable
from ckptsync.receive.connection import LEAD, RETRY_S, Replies, converse
from ckptsync.receive.receiver import CommitSetting, Step, Vote
from ckptsync.transport import Endpoint
from ckptsync.wire import limits
from ckptsync.wire.messages import (
    AgentHello,
    Check,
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

EXIT_WAIT_S = 5.0
CLOSE_S = 600.0

T = TypeVar("T")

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


def _errors(votes: list[Vote]) -> str | None:
    ranks: dict[str, list[int]] = {}
    for rank, vote in enumerate(votes):
        if vote["error"]:
            ranks.setdefault(vote["error"], []).append(rank)
    lines = (text if len(at) == len(votes) else f"Rank {at[0]}: {text}" for text, at in ranks.items())
    return " ".join(lines) or None


def verify(engine: Engine) -> Check:
    """Whether every worker's live bytes are those of the version that it last committed."""
    try:
        votes = engine.step("verify")
    except Exception as error:
        return Check(None, describe(error)[: limits.TEXT.most])
    problem = _errors(votes)
    return Check(votes[0]["version"], problem and problem[: limits.TEXT.most])


class Agent:
    """The commit protocol, free of sockets and threads."""

    senders: frozenset[str] = frozenset()  # it talks to the lead alone

    def __init__(self, engine: Engine, observe: Observer | None = None) -> None:
        self.engine, self._observe = engine, observe or (lambda outcome, version: None)
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self.version: Version | None = None
        self.workers = 0
        self._answered: Serving | Failed | None = None
        self._ending: Callable[[], object] | None = None  # of a commit that is under way, or that was broken off
        self._retry_at = 0.0

    def idle(self, now: float) -> Replies:
        if self._ending and now >= self._retry_at:
            self._retry_at = now + RETRY_S
            with contextlib.suppress(Exception):  # reported when the commit broke off
                self.end_commit()
                return [(LEAD, AgentHello(self.name, self.workers, self.version))]  # so the lead brings it up to date
        return []

    def end_commit(self) -> None:
        """Finishes a commit that was broken off after every worker had written, and takes back any other."""
        if self._ending:
            self._ending()
            self._ending = None
            log.warning("The engine answers again, and holds version %r.", self.version)

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        if isinstance(message, Welcome):
            return [(LEAD, AgentHello(self.name, self.workers, self.version))]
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
        engine = self.engine
        votes = engine.step("prepare", commit.attempt)
        if refusal := _errors(votes):
            return Failed(commit.attempt, refusal, stopped=not all(v["usable"] for v in engine.step("undo")))

        paused_at = time.perf_counter()
        try:
            engine.pause(recompute=any(vote["recompute"] for vote in votes))
            failure = _errors(votes := engine.step("write"))
        except Exception as error:
            failure = describe(error)
        if failure:
            return self._undo(commit.attempt, failure)
        self._ending = partial(self._finish, commit.version)
        pause_s = self._finish(commit.version) - paused_at

        stale = tuple(sorted({part for vote in votes for part in vote["stale"]}))
        reloaded = next((vote["reloaded"] for vote in votes if vote["reloaded"]), None)
        return Serving(commit.attempt, pause_s, stale, max(vote["write_s"] for vote in votes), reloaded)

    def _finish(self, version: Version) -> float:
        """Returns when the engine went on."""
        self.version = version  # first, or a forward pass could see the new weights under the old label
        self.engine.resume(version)
        resumed_at = time.perf_counter()
        self.engine.step("accept", version)
        return resumed_at

    def _undo(self, attempt: int, failure: str) -> Failed:
        votes = self.engine.step("undo")
        if all(vote["usable"] for vote in votes):
            self.version = votes[0]["version"]  # this undo may have repaired an earlier one
            self.engine.resume(None)
            return Failed(attempt, failure, version=self.version)
        self.version = None
        self.engine.halt()
        if second := _errors(votes):
            failure += f" Undoing it failed too: {second}"
        return Failed(attempt, failure, stopped=True)


class Replica:
    """A target that follows a publisher in the background. `ckptsync.attach` makes one."""

    def __init__(
        self, engine: Engine, endpoint: Endpoint, commit: CommitSetting = "auto", observe: Observer | None = None
    ) -> None:
        self._agent, self._stop, self._commit = Agent(engine, observe), threading.Event(), commit
        self._thread = threading.Thread(target=self._run, args=(endpoint,), name="ckptsync-agent", daemon=True)
        _attached[self] = endpoint
        self._thread.start()

    @property
    def version(self) -> Version | None:
        """The label of the version being served. None before the first sync, and while nothing can be served."""
        return self._agent.version

    def _run(self, endpoint: Endpoint) -> None:
        agent, engine = self._agent, self._agent.engine
        try:
            votes = _patiently(engine.step, "connect", endpoint.address, endpoint.token, agent.name, self._commit)
            if failure := _errors(votes):
                raise ReplicaError(failure)
            limits.WORKERS.check(len(votes), "The engine")
            agent.workers = len(votes)
            agent.version = votes[0]["version"] if all(vote["usable"] for vote in votes) else None
            converse(endpoint, agent, self._stop)
        except Exception:
            log.exception("The replica no longer follows %s", endpoint.address)
        try:
            _patiently(agent.end_commit)
            _patiently(engine.step, "disconnect")
        except Exception:
            log.debug("The engine was shut down before its replica", exc_info=True)
        finally:
            engine.release()
            del _attached[self]

    def close(self) -> None:
        """Stops following the publisher, after any commit under way. The target keeps its weights."""
        self._stop.set()
        if not self._agent.engine.needs_this_thread():
            self._thread.join(CLOSE_S)
            if self._thread.is_alive():
                raise DeadlineError(
                    f"The engine has not answered in {CLOSE_S:g} s, and may be in a commit. The replica will end that "
                    "and close once it does. Check the engine's processes."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _patiently(call: Callable[..., T], *args: Any) -> T:
    """Tries again for as long as the engine is only slow. The thread that does this holds up nobody."""
    while True:
        try:
            return call(*args)
        except DeadlineError:
            time.sleep(RETRY_S)


_attached: dict[Replica, Endpoint] = {}


def is_attached(replica: Replica | None) -> bool:
    return replica in _attached


def caller_runs_a_replica(address: str) -> bool:
    """Whether a replica of `address` can make no progress while the calling thread blocks."""
    here = [replica for replica, endpoint in list(_attached.items()) if endpoint.address == address]
    return any(replica._agent.engine.needs_this_thread() for replica in here)


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside torch or ZMQ when the interpreter ends aborts the process."""
    replicas = list(_attached)
    for replica in replicas:
        replica._stop.set()
    for replica in replicas:
        replica._thread.join(EXIT_WAIT_S)
