"""A replica whose engine runs in the trainer's own processes, with a worker and a scheduler in each.

Every rank runs the same agent on the same votes, and so takes the same decisions. Only the first rank's talks to the
publisher. What it is asked to do to the engine waits, as an errand, until all ranks carry it out inside `publish`.
"""

import math
import threading
from collections.abc import Callable
from typing import Protocol

from ckptsync.handoff import Lanes, Promise
from ckptsync.replica.agent import Agent, Engine
from ckptsync.replica.commit import CommitSetting
from ckptsync.replica.connection import LEAD, Replies
from ckptsync.replica.identity import Identity
from ckptsync.replica.replica import Replica
from ckptsync.replica.standing import Standing, View
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import Commit, Current, Frames, Label, Message, Ping, Verify, pack, unpack

LOOK_S = 0.1  # between looks at whether an errand is still wanted
LATE = "It was attached after a version had been published, and will answer once the next is. Publish again."


class ColocatedEngine(Engine, Protocol):
    """An engine of which every rank makes each call, and gets the same result. Only disconnecting is for one alone."""

    is_first: bool  # among its ranks
    caller: int  # the thread that waits for the errand under way

    @property
    def loss(self) -> str | None:
        """Why its ranks can never vote again."""

    def first_ranks(self, text: str) -> str:
        """What the first rank gave."""

    def heed(self, view: View) -> None: ...


class _DeferringAgent(Agent):
    """Turns what would touch the engine into an errand. Nothing that only one rank hears may sway its decisions."""

    def __init__(self, engine: Engine, identity: Identity, standing: Standing, announce: Callable[[], None]) -> None:
        super().__init__(engine, None, identity, standing)
        self._announce = announce
        self.waiting: tuple[bytes, Promise[Replies]] | None = None

    def overhear(self, message: Message) -> bool:
        return isinstance(message, Current) or super().overhear(message)

    def _check_wanted(self, attempt: int) -> None:
        """A commit that has begun is seen through, since it waits for no request."""

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        if isinstance(message, Commit | Verify):
            return self._defer(message)
        return super().handle(sender, message, payload)

    def idle(self, now: float) -> Replies:
        return self._defer(Ping()) if self._ending else []

    def _defer(self, message: Message) -> Replies:
        replies = Promise[Replies]()
        self.waiting = pack(message), replies
        self._announce()
        while not (replies.wait(LOOK_S) or self._cut_off or self.closing.is_set()):
            pass
        self.waiting = None
        return replies.result() if replies.done() else []

    def carry_out(self, errand: bytes) -> None:
        """A ping stands for ending a commit that was broken off."""
        waiting, (message, _) = self.waiting, unpack([memoryview(errand)])
        replies = super().idle(math.inf) if isinstance(message, Ping) else super().handle(LEAD, message, [])
        if waiting and waiting[0] == errand:
            self.waiting = None
            waiting[1].set_result(replies)


class ColocatedReplica(Replica):
    """This rank's handle. Every rank of the engine makes one at the same point."""

    def __init__(
        self,
        engine: ColocatedEngine,
        endpoint: Endpoint,
        commit: CommitSetting,
        is_late: bool,
        announce: Callable[[], None],
    ) -> None:
        """`is_late` says that a version has been published already. `announce` hears of each new errand."""
        self._engine, self._lane = engine, Lanes("ckptsync-commit")
        identity, standing = Identity(engine.first_ranks(Identity.new().name)), Standing(endpoint.address, engine.heed)
        if is_late:
            standing.withhold(LATE)
        self._deferring = _DeferringAgent(engine, identity, standing, announce)
        super().__init__(engine, endpoint, commit, answers_at_once=False, agent=self._deferring)

    def _start(self, endpoint: Endpoint) -> None:
        try:
            self._enlist(endpoint)  # here, since it needs every rank
            super()._start(endpoint)
        except BaseException:
            self._leave()
            raise

    def _follow(self, endpoint: Endpoint) -> None:
        if self._engine.is_first:
            super()._follow(endpoint)
        else:
            self._stop.wait()

    def _leave(self) -> None:
        """It needs no other rank. So a commit that was broken off is not ended, and its engine stays halted."""
        self._lane.close()
        self._engine.step("disconnect")

    @property
    def name(self) -> str:
        return self._agent.name

    @property
    def errand(self) -> bytes | None:
        waiting = self._deferring.waiting
        return waiting[0] if waiting else None

    @property
    def loss(self) -> str | None:
        return self._engine.loss

    def carry_out(self, errand: bytes) -> None:
        """On another thread, which neither Ctrl-C nor the trainer's autocast reaches. The caller waits for its end."""
        self._engine.caller = threading.get_ident()
        try:
            self._lane.submit(lambda: self._deferring.carry_out(errand)).result()
        finally:
            self._lane.drain()

    def why_not_serving(self, version: Label) -> str | None:
        view = self._agent.standing.look()
        if view.version == version and not view.refusal:
            return None
        return view.last_error or view.refusal or "See this rank's log."
