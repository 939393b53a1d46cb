"""A replica: the real agent, receivers, mirrors and modules, in an engine that can fail at any step."""

import functools

import msgspec

from ckptsync.engines.live_module import LiveModule
from ckptsync.errors import DeadlineError, ReplicaError
from ckptsync.receive.agent import Agent
from ckptsync.receive.identity import Identity
from ckptsync.receive.receiver import Receiver
from ckptsync.receive.standing import Standing
from ckptsync.wire.slices import Needs
from tests.protocol import model

INJECTED = "An injected fault"


class Killed(BaseException):
    """Ends the commit of a replica that has crashed."""


@functools.cache
def _placed(slices, rank, size):
    """A plain module asks for whole tensors. These are the same bytes, as boxes of the unsharded model."""
    replace = msgspec.structs.replace
    return Needs(tuple(replace(s, shape=model.SHAPES[s.name], box=model.box_of(s.name, rank, size)) for s in slices))


class Worker(LiveModule):
    def __init__(self, replica, rank, state):
        super().__init__(model.Shard(state, rank, replica.size), model.SCHEME.block, "float")
        self._replica, self._strikes, mirror = replica, replica.world.strikes, self.mirror
        mirror.needs = _placed(mirror.needs.slices, rank, replica.size)
        mirror.distrust()
        for number in () if replica.halted else range(len(mirror.needs.slices)):
            mirror.trust(number)
        self.committed = mirror.data.tobytes()
        self.receiver = Receiver(self, rank)
        self.receiver._replica = replica.name
        self.receiver.hold_pointers()

    def review(self):
        if self._strikes("refused commit"):
            raise ReplicaError(INJECTED)
        return super().review()

    def _write(self, write):
        """Every write comes this way: a patch, a reload, and the reload that undoes either."""
        self._replica.world.wrote(self._replica)
        super()._write(write)
        if self._strikes("failed write"):
            self.model.memory[1][:8] = b"garbage!"
            raise ReplicaError(INJECTED)


class Replica:
    """Also its agent's `Engine`. The rest of the world goes on between any two steps of a commit."""

    def __init__(self, world, name, place, size, state, dummy):
        self.world, self.name, self.size = world, name, size
        self.start_up = model.cold_start((state,) * len(model.SHAPES), size)
        self.label, self.paused, self.halted, self.alive = None, False, dummy, True
        self.workers = [Worker(self, rank, state) for rank in range(size)]
        self.in_step = False
        self._memory = [view for worker in self.workers for view in worker.model.memory]
        self.place, self.asleep, self.cut_off_until = place, 0, 0  # `asleep` is the level
        self.numbers = set()  # the labels that it has been told of
        standing = Standing(needs_word=bool(place), valid=not dummy)  # those with a place are servers
        self.agent = Agent(self, identity=Identity(name, place), standing=standing)
        self.agent.workers = size
        self.refusal = None  # the last that the lead has heeded

    @property
    def live(self):
        return b"".join(self._memory)

    @property
    def answers(self):
        """Now, or as soon as it is resumed or woken."""
        return not (self.halted or self.agent.standing.view.refusal)

    def sleep(self, level):
        """As in vLLM, this may come between any two calls into the workers. Level 2 discards the weights."""
        self.asleep = max(self.asleep, level)
        for worker in self.workers:
            worker.receiver.step("sleep", level)
        for view in self._memory if level > 1 else ():
            view[:] = bytes(len(view))

    def wake(self):
        self.asleep = 0
        with self.world.without_faults():
            for worker in self.workers:
                self.world.woke(worker.receiver.step("wake", True))

    def _meanwhile(self):
        self.world.meanwhile()
        if not self.alive:
            raise Killed

    def _answer(self):
        """A call that the agent gives up on is carried out all the same."""
        if self.world.strikes("engine timeout"):
            raise DeadlineError(INJECTED)

    def step(self, step, *args):
        votes = {}
        for rank in self.world.rng.sample(range(self.size), self.size):
            self._meanwhile()
            self.in_step, worker = True, self.workers[rank]
            accepts = step == "accept" and worker.receiver._committing
            votes[rank] = worker.receiver.step(step, *args)
            if accepts:
                worker.committed = worker.mirror.data.tobytes()
        self.in_step = False
        self._answer()
        return [votes[rank] for rank in range(self.size)]

    def pause(self, recompute, check):
        self._meanwhile()
        if self.world.strikes("failed pause"):
            raise ReplicaError(INJECTED)
        self.paused = True
        self._answer()
        return 0.0

    def resume(self, version):
        self._meanwhile()
        self.paused = self.halted = False
        if version is not None:
            self.label = version
            self.world.committed(self)
        self._answer()

    def halt(self):
        self.paused, self.halted = False, True
        self.world.seen["halt"] += 1
