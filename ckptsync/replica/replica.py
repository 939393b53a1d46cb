"""The user's handle on an attached target, and the thread that runs its agent."""

import atexit
import logging
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from typing import Any, Self, TypeVar

from ckptsync import limits
from ckptsync.errors import DeadlineError, ReplicaError, describe
from ckptsync.replica.agent import Agent, Engine, Observer, errors_in
from ckptsync.replica.attendant import Attendant
from ckptsync.replica.commit import CommitSetting, Vote
from ckptsync.replica.connection import RETRY_S, converse
from ckptsync.replica.fallback import Fallback
from ckptsync.replica.follower import Follower
from ckptsync.replica.identity import Identity
from ckptsync.replica.standing import Standing
from ckptsync.store.chain import Chain
from ckptsync.transport import Endpoint
from ckptsync.transport.followers import attached
from ckptsync.transport.messages import Label
from ckptsync.transport.sealing import seal

log = logging.getLogger("ckptsync")

EXIT_WAIT_S = 5.0
CLOSE_S = 600.0

T = TypeVar("T")


class Replica:
    """A target that follows a publisher in the background. `ckptsync.attach` makes one."""

    def __init__(
        self,
        engine: Engine,
        endpoint: Endpoint,
        commit: CommitSetting = "auto",
        observe: Observer | None = None,
        identity: Identity | None = None,
        standing: Standing | None = None,
        orderly: Callable[[], bool] = lambda: True,
        answers_at_once: bool = True,
        store: Endpoint | None = None,
        pin: Label | None = None,
        agent: Agent | None = None,
    ) -> None:
        """Starts following `endpoint`. `store` is one to catch up from, and may be the endpoint itself.

        `orderly` says whether its end is on purpose. If not, the publisher gets no goodbye, and misses it. Without
        `answers_at_once`, the engine goes on refusing requests after its first commit until it has resumed. `agent`
        stands in for the one that it would make.
        """
        self._answers_at_once = answers_at_once
        self._agent = agent or Agent(engine, observe, identity, standing or Standing(endpoint.address))
        self._stop, self._commit, self._orderly, self._pid = self._agent.closing, commit, orderly, os.getpid()
        self._store, self._pin = (store, Chain(store)) if store else None, pin
        if pin is not None:
            self._agent.standing.withhold(
                f"It is pinned to version {pin!r}, and will answer once it has that from {endpoint.address}. "
                "If that does not come, see its log."
            )
        self._start(endpoint)

    def _start(self, endpoint: Endpoint) -> None:
        self._thread = threading.Thread(target=self._run, args=(endpoint,), name="ckptsync-agent", daemon=True)
        _stop_at_exit_of(self._pid)
        attached[self] = endpoint, self._agent.engine.needs_this_thread
        try:
            self._thread.start()
        except RuntimeError:  # no more threads
            del attached[self]
            raise

    @property
    def version(self) -> Label | None:
        """The label of the version being served. None before the first sync, and while nothing can be served."""
        self._refuse_child()
        view = self._agent.standing.look()
        return view.version if (self._answers_at_once and not view.catching_up) or not view.refusal else None

    def _refuse_child(self) -> None:
        if os.getpid() != self._pid:
            raise ReplicaError(
                f"This replica belongs to process {self._pid}. A forked child's copy of its target follows no "
                "publisher. Call attach() in the child."
            )

    def _connect(self, endpoint: Endpoint) -> list[Vote]:
        """Has every worker connect to a publisher or a store."""
        agent, engine = self._agent, self._agent.engine
        sealed = seal(endpoint.token, [vote["key"] for vote in _patiently(engine.step, "introduce")])
        votes = _patiently(engine.step, "connect", endpoint.address, sealed, agent.name, self._commit)
        if failure := errors_in(votes):
            raise ReplicaError(failure)
        return votes

    def _connect_first(self, endpoint: Endpoint) -> list[Vote]:
        """Connects to the store if there is one. Beside a publisher, one that the workers cannot open is left out."""
        if self._store and not endpoint.is_store:
            try:
                return self._connect(self._store[0])
            except ReplicaError as error:
                self._agent.standing.fail(f"The replica goes on without {self._store[0].address}. {error}")
                self._store = None
        return self._connect(endpoint)

    def _follow(self, endpoint: Endpoint) -> None:
        """Takes versions until the replica closes."""
        agent, chain = self._agent, self._store[1] if self._store else None
        attend = partial(Attendant, address=endpoint.address, agent=agent, stop=self._stop, orderly=self._orderly)
        if chain is None:
            converse(endpoint, agent, self._stop, attend)
        elif endpoint.is_store:
            Follower(agent, chain, self._pin).follow(self._orderly)
        else:
            with closing(Fallback(agent, chain, endpoint, partial(self._connect, endpoint))) as party:
                converse(endpoint, party, self._stop, attend, party.rest_s)

    def _enlist(self, endpoint: Endpoint) -> None:
        """Has the workers connect, and learns what they hold."""
        votes = self._connect_first(endpoint)
        limits.WORKERS.check(len(votes), "The engine")
        self._agent.take_stock(votes)
        if all(vote["usable"] for vote in votes):
            self._agent.standing.resume()

    def _leave(self) -> None:
        _patiently(self._agent.end_commit)
        _patiently(self._agent.engine.step, "disconnect")

    def _run(self, endpoint: Endpoint) -> None:
        agent, engine = self._agent, self._agent.engine
        try:
            if not agent.workers:
                self._enlist(endpoint)
            self._follow(endpoint)
        except Exception as error:
            agent.standing.fail(f"The replica no longer follows {endpoint.address}. {describe(error)}", error)
        agent.standing.leave()
        try:
            self._leave()
        except Exception:
            log.debug("The engine was shut down before its replica", exc_info=True)
        finally:
            engine.release()
            del attached[self]

    def close(self) -> None:
        """Stops following the publisher. The target keeps its weights, or gets those that are being written."""
        if os.getpid() != self._pid:
            return
        self._stop.set()
        if not self._agent.engine.needs_this_thread():
            self._thread.join(CLOSE_S)
            if self._thread.is_alive():
                raise DeadlineError(
                    f"The engine has not answered in {CLOSE_S:g} s, and may be in a commit. The replica will end that "
                    "and close once it does. Check the engine's processes."
                )

    def __enter__(self) -> Self:
        self._refuse_child()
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


@cache
def _stop_at_exit_of(pid: int) -> None:
    """Has `_stop_all` run also in a process that `multiprocessing` has forked, which runs no atexit handlers."""
    multiprocessing.util.Finalize(None, _stop_all, exitpriority=0)


@atexit.register
def _stop_all() -> None:
    """Ends every agent's thread. One that is inside torch or ZMQ when the interpreter ends aborts the process."""
    replicas = list(attached)
    for replica in replicas:
        replica._stop.set()
    for replica in replicas:
        replica._thread.join(EXIT_WAIT_S)
