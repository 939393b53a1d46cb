"""A trainer: a real `Publisher` on each rank, whose threads and loop the world runs in steps."""

import functools
import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ckptsync import limits
from ckptsync.errors import SyncError
from ckptsync.publish import loop, members, publisher, transfer
from ckptsync.publish.ranks import assignment, group
from ckptsync.publish.ranks.lifelines import Loss
from ckptsync.publish.update import Report
from ckptsync.replica.connection import LEAD
from ckptsync.source import catalog, encode, host_pass, passes
from ckptsync.transport import shared
from ckptsync.weights import mirror
from tests.protocol import model
from tests.protocol.outside import DIST, Job, ProcessGroup, Thread, nothing_foreign, replaced, this_thread
from tests.protocol.replicas import INJECTED

ADDRESS = "ipc:///lead"  # nothing listens there


class Interrupt(KeyboardInterrupt):
    pass


@dataclass(eq=False)
class Publication:
    """One call of `publish`, on every rank."""

    order: int  # among all trainers' versions
    state: int
    names: tuple[str, ...]
    options: dict
    started: float
    nan: tuple[str, int] | None = None  # a tensor, and a place in it
    interrupted: tuple[int, int] | None = None  # a rank, and how many tensors its source gives first
    update: object = None  # once there are terms
    content: tuple[int, ...] = ()
    served: set[str] = field(default_factory=set)  # those that have committed it, or a later one
    verdict: object = None
    outcomes: dict[int, object] = field(default_factory=dict)  # by rank: what the caller got


def scale_down(world):
    """A kilobyte then has many tiles and batches, and other threads get a turn wherever the mirror is half written."""
    rng = world.rng

    def interrupted(work):
        def run(*arguments):
            world.trainer.interleave()
            result = work(*arguments)
            world.trainer.interleave()
            return result

        return run

    def interrupting(module, *names):
        return SimpleNamespace(**vars(module) | {name: interrupted(getattr(module, name)) for name in names})

    def read(self, version, tiles, out, real=mirror.Mirror.read):
        is_old, reading = version is not self.log[-1], real(self, version, tiles, out)
        world.seen[f"{'older' if is_old else 'newest'} version read: {reading.name.lower()}"] += 1
        return reading

    batch, log = rng.choice([128, 512, 4096]), 0 if world.short_log else mirror.LOG_BYTES
    return replaced(
        (limits, dict(PARTS=limits.PARTS._replace(most=1000))),
        (catalog, dict(TILE_BYTES=rng.choice([128, 256, 4096]))),
        (passes, dict(BATCH_BYTES=batch, LOG_BYTES=log, host_pass=interrupting(host_pass, "step", "overwrite"))),
        (passes, dict(SAMPLE_BYTES=rng.choice([128, 4096]), NEWS_BYTES=rng.choice([0, 0, 256]))),
        (encode, dict(BATCH_BYTES=batch, SMALL_BYTES=rng.choice([0, 4096]))),
        (assignment, dict(ROUND_BYTES=rng.choice([512, 4096]))),
        (mirror, dict(LOG_BYTES=log, IDLE_SHARE=rng.choice([mirror.IDLE_SHARE, 0.5]))),
        (mirror, dict(digest=interrupting(mirror.digest, "copy", "gather"))),
        (mirror.Mirror, dict(read=read)),
        (transfer, dict(digest=interrupting(transfer.digest, "gather"), SLOT_BYTES=4096)),
        (shared, dict(SLOT_BYTES=4096)),
        (members, dict(has_ended=lambda process: False)),
    )


@functools.cache
def _holdings(number, size, dim):
    """For each name: what a rank hands over, the memory of that, and the part of the whole that it is."""
    # torch caches by mesh, and takes no two ranks to be in one process. Hence the names.
    mesh = DeviceMesh("cpu", list(range(size)), mesh_dim_names=(str(number),), _init_backend=False, _rank=number)
    holdings = {}
    for name, shape in model.SHAPES.items():
        whole = torch.empty(shape)
        if dim is None or len(shape) <= dim:
            holdings[name] = whole, whole, lambda values: values
            continue
        own = whole.chunk(size, dim)[number].clone()
        given = DTensor.from_local(own, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
        holdings[name] = given, own, lambda values: values.chunk(size, dim)[number]
    return holdings


class _Loop(loop.Loop):
    def start(self):
        """The world calls `handle` and `settle`."""

    def post(self, errand):
        (promise := super().post(errand)).add_done_callback(nothing_foreign)
        return promise


class Rank:
    """A process. It is also its publisher's listener."""

    complaint = None

    def __init__(self, trainer, number, port, is_named):
        self.trainer, self.world, self.job, self.number = trainer, trainer.world, trainer.job, number
        self.address = f"{ADDRESS}.{number}:{port}" if number else ADDRESS
        self.links, self.threads, self.alive, self.awake = {}, [], True, False
        self.calls, self._holdings = deque(), _holdings(number, trainer.job.size, trainer.sharded_by)
        DIST.group.WORLD = member = ProcessGroup(self.job, number, str(self.world.next_number()))
        with replaced(
            (publisher, dict(listen=lambda endpoint: self, _redial_s=lambda endpoint: trainer.redial_s)),
            (publisher, dict(Loop=functools.partial(_Loop, clock=self.world.clock))),
            (group, dict(listen=lambda endpoint: self)),
            (loop, dict(Ring=shared.Ring if trainer.shares_memory else lambda: None)),
        ):
            self.publisher = publisher.Publisher(ADDRESS, encoding=trainer.encoding, group=member if is_named else None)
        self.loop, self.mirror = self.publisher._loop, self.publisher._passes.mirror
        self.loop.sender.chunk_bytes = trainer.chunk_bytes
        Thread(self, self._main)

    @property
    def dialled_as(self):
        return self.address if self.number else LEAD

    def send(self, peer, head, payload=None):
        if link := self.links.get(peer):
            link.line.down.append([head, *(payload.frames if payload else ())])
        return link is not None or self.world.is_unnoticed(peer)

    def wake(self):
        self.awake = True

    def settle(self):
        self.awake = False
        self.loop.settle()

    def hear(self, peer, frames):
        if self.loop.handle(peer, frames):
            self.settle()

    def lose(self, other):
        self.publisher._group._lifelines.first.set_result(Loss(other.number, closed=False))
        self.job.news += 1
        self.wake()

    def _main(self):
        while True:
            this_thread().wait(lambda: self.calls)
            call = self.calls[0]
            tensors = self._tensors(call)
            try:
                outcome = self.publisher.publish(tensors if self.trainer.streams else dict(tensors), **call.options)
            except (SyncError, Interrupt) as error:
                outcome = error
            for _, memory, _ in self._holdings.values():  # the trainer goes on
                memory.fill_(math.nan)
            self.calls.popleft()
            if isinstance(outcome, Future):
                outcome.add_done_callback(functools.partial(self._hear_later, call))
            else:
                self.trainer.returned(self, call, outcome)

    def _hear_later(self, call, future):
        self.trainer.returned(self, call, future.exception() or future.result())

    def _tensors(self, call):
        for count, name in enumerate(call.names):
            if call.interrupted == (self.number, count):
                raise Interrupt(INJECTED)
            (given, memory, part_of), values = self._holdings[name], model.STATES[call.state][name]
            if call.nan and call.nan[0] == name:
                (values := values.clone()).view(-1)[call.nan[1]] = math.nan
            memory.copy_(part_of(values))
            yield name, given
            if self.trainer.streams:  # the next may be made in the same memory
                memory.fill_(math.nan)


class Trainer:
    def __init__(self, world, label, state):
        self.world, self.label, self.state, rng = world, label, state, world.rng
        self.job = Job(rng.choice([1, 1, 2, 2, 3]))
        self.encoding = rng.choice(["auto", "auto", "delta", "fp8", "bf16"])
        self.chunk_bytes, self.shares_memory = rng.choice([64, 256, 1024, 1024]), rng.random() < 0.2
        self.streams = rng.random() < 0.4
        self.sharded_by = rng.choice([0, 0, 0, 1, None]) if self.job.size > 1 else None  # three ranks cut blocks
        self.redial_s, self.redial_steps = rng.choice([0, 1]), world.steps + 30
        port, is_named = rng.randrange(2), rng.random() < 0.7  # ranks may or may not come back at their old addresses
        self.ranks = [Rank(self, number, port, is_named) for number in range(self.job.size)]
        self.lead, self.coordinator = self.ranks[0], self.ranks[0].loop.coordinator
        self.coordinator.prepare = functools.partial(self._prepare, self.coordinator.prepare)
        self.known, self.publications, self.flips = set(), {}, 0  # the second by serial

    @property
    def is_whole(self):
        return all(rank.alive for rank in self.ranks) and not self.job.is_broken

    @property
    def is_free(self):
        """The other ranks may still be in the last call."""
        return self.is_whole and not self.lead.calls

    @property
    def roster(self):
        return {name: member for name, member in self.coordinator.members.items() if member.complete}

    def publish(self, names=tuple(model.SHAPES), fails=False, **options):
        """What a source leaves out must be known, so until a version stands, it leaves out nothing."""
        rng = self.world.rng
        stands = self.coordinator._served
        names = names if stands and stands.catalog.layouts else tuple(model.SHAPES)
        self.label += 1
        options |= dict(version=None if self.world.default_labels else self.label)
        options |= dict(partial=not set(names) >= set(model.SHAPES) - {model.KV_SCALE})
        call = Publication(self.world.next_number(), self.state, names, options, self.world.now)
        if fails and self.streams and rng.random() < 0.3:
            call.interrupted = rng.randrange(len(self.ranks)), rng.randrange(len(names))
        elif fails:
            call.nan = (name := rng.choice(names)), rng.randrange(math.prod(model.SHAPES[name]))
        for rank in self.ranks:
            rank.calls.append(call)
        return call

    def _prepare(self, prepare, request, time_ns):
        call, update = self.lead.calls[0], prepare(request, time_ns)
        base = self.publications.get(update.terms.previous)
        call.content = tuple(call.state if n in call.names else base.content[at] for at, n in enumerate(model.SHAPES))
        call.update, self.publications[update.serial] = update, call
        update.future.add_done_callback(lambda future: self._conclude(call, future.exception() or future.result()))
        self.world.prepared(call)
        return update

    def _conclude(self, call, verdict):
        call.verdict = verdict
        self.world.seen[type(verdict).__name__] += 1
        if isinstance(verdict, Report):
            self.world.seen[f"{verdict.encoding} sync"] += bool(verdict.replicas)
            self.world.reported(call)

    def returned(self, rank, call, outcome):
        call.outcomes[rank.number] = outcome
        if rank is self.lead and call.verdict is None:
            call.verdict = outcome
            self.world.seen["refused source"] += 1
        self.world.returned(call, outcome)

    def crash(self, rank):
        self.job.is_broken = True
        for other in self.ranks:
            if other is not rank:
                Thread(other, functools.partial(other.lose, rank))

    # Steps

    def _ready_threads(self):
        return [thread.resume for rank in self.ranks if rank.alive for thread in rank.threads if thread.is_ready]

    def jobs(self):
        return self._ready_threads() + [rank.settle for rank in self.ranks if rank.alive and rank.awake]

    def work(self, jobs):
        """A few turns, since a publish takes many."""
        rng = self.world.rng
        while jobs:
            rng.choice(jobs)()
            jobs = self.jobs() if rng.random() < self.world.zeal else ()

    def interleave(self):
        rng = self.world.rng
        if thread := this_thread():
            if rng.random() < 0.3:
                thread.pause()
            return
        while rng.random() < 0.3 and (threads := self._ready_threads()):
            rng.choice(threads)()

    def end(self):
        for rank in self.ranks:
            while rank.threads:
                rank.threads.pop().end()
