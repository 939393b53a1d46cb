"""The agent of a replica that has a publisher and a store.

Its workers dial the publisher only once they have what the store has, so they are sent only the rest, and the trainer
does not wait for them meanwhile. After that it follows the store whenever the publisher is away.
"""

import time
from collections.abc import Callable

from ckptsync.replica.agent import Agent
from ckptsync.replica.catchup import STUCK, Catchup
from ckptsync.replica.connection import IDLE_S, LEAD, Replies
from ckptsync.replica.watcher import Sighting, Watcher
from ckptsync.store.chain import Chain, Record
from ckptsync.transport import Endpoint
from ckptsync.transport.endpoint import host_of, is_loopback
from ckptsync.transport.messages import Frames, Message

NEAR_AWAY_S, FAR_AWAY_S = 2.0, 6.0  # without a connection, after which a publisher is taken to be out of reach
# For how long a store may keep the workers from their publisher: until it has answered at all, and then with no bytes.
FIRST_LOOK_S, STALL_S = 5.0, 30.0
BATCH_S = 1.0  # that each batch of bytes earns it back, so a trickle does not count
ROUNDS = 3  # of loading what was stored during the last, before the workers dial in any case


class Fallback:
    """Wraps an agent, on its thread, and follows the store whenever the publisher cannot serve the workers."""

    senders: frozenset[str] = frozenset()

    def __init__(self, agent: Agent, chain: Chain, publisher: Endpoint, dial: Callable[[], object]) -> None:
        """`dial` has the workers dial the publisher."""
        self._agent, self._dial, self._catchup = agent, dial, Catchup(agent)
        is_near = publisher.socket_file or is_loopback(host_of(publisher.address) or "")
        self._away_s = NEAR_AWAY_S if is_near else FAR_AWAY_S
        self._away_since: float | None = None
        self._heard: Record | None = None
        self._has_dialled, self._patient_until = False, time.monotonic() + FIRST_LOOK_S
        self._announced = agent.stamp
        self._rest_s = 0.0
        self._watcher = Watcher(chain, None, agent.closing.stir)

    def close(self) -> None:
        self._watcher.stop()

    def rest_s(self) -> float:
        """The seconds until `idle` is next due."""
        return self._rest_s

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        return self._agent.handle(sender, message, payload)

    def idle(self, now: float) -> Replies:
        agent, catchup = self._agent, self._catchup
        replies, self._rest_s = agent.idle(now), IDLE_S
        self._mind_absence(now)
        if self._has_dialled and agent.standing.view.connected:
            self._watcher.rest()
            catchup.give_up()
            return replies

        self._watcher.go_on()
        sighting, batches = self._watcher.sighting, catchup.batches
        due = self._hear(sighting, now) if sighting else None
        if not self._has_dialled and self._has_waited_enough(sighting, due, now):
            return replies + self._join()
        self._rest_s = catchup.advance(due)
        earned = self._patient_until + BATCH_S * (catchup.batches - batches)
        self._patient_until = min(earned, now + max(STALL_S, FIRST_LOOK_S))
        return replies

    def _mind_absence(self, now: float) -> None:
        if self._agent.standing.view.connected:
            self._away_since = None
        elif self._away_since is None:
            self._away_since = now
        elif now - self._away_since >= self._away_s:
            self._agent.standing.confirm()

    def _hear(self, sighting: Sighting, now: float) -> Record | None:
        """Takes in what the store has. Returns the version to load, which is never older than the last served."""
        agent, wanted, view = self._agent, sighting.wanted, self._agent.standing.view
        self._catchup.note_problem(sighting.problem)
        if wanted is None or wanted.manifest.stamp < agent.last_stamp or wanted.manifest.stamp == agent.stamp:
            return None
        if self._heard is None:
            self._patient_until = now + STALL_S
        if wanted != self._heard and (view.newest is None or not view.connected):  # or else the publisher knows better
            agent.standing.hear(wanted.manifest.label)
        self._heard = wanted
        return wanted

    def _has_waited_enough(self, sighting: Sighting | None, due: Record | None, now: float) -> bool:
        if now >= self._patient_until:
            return True
        if sighting is None or self._catchup.is_busy:
            return False
        return due is None or self._catchup.commits >= ROUNDS or self._catchup.failures >= STUCK

    def _join(self) -> Replies:
        """Has the workers dial the publisher, once the agent has said what it holds.

        A hello of the agent's after the workers' would make the lead begin their sync anew.
        """
        self._rest_s = 0.0
        if self._announced != self._agent.stamp:
            self._announced = self._agent.stamp
            return [(LEAD, self._agent.hello())]
        self._dial()
        self._has_dialled = True
        return []
