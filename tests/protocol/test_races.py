"""Orders of events that random schedules seldom reach, played to a fleet by hand."""

import pytest

from ckptsync.publish.catalog import Catalog
from ckptsync.publish.fleet import LAGGING_VERSIONS, Fleet
from ckptsync.publish.history import History
from ckptsync.publish.omissions import Omissions
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.update import Offer, Update
from ckptsync.wire.messages import AgentHello, Failed, Serving, Staged, Traffic, WorkerHello
from ckptsync.wire.slices import Needs, Slice

NEEDS = Needs((Slice("w", (), (), "uint8"),))


class Lead(Fleet):
    def __init__(self, *replicas):
        super().__init__(lambda peer, head, payload: None)
        for name in replicas:
            self.join(name)

    def join(self, name):
        self.handle(name.encode(), AgentHello(name, 1, None))
        self.handle(f"{name} worker".encode(), WorkerHello(name, 0, NEEDS))

    def publish(self, serial, min_replicas=None):
        (snapshot := Snapshot(Catalog([NEEDS]), History())).finish(None)
        terms = dict(encoding="auto", started=0, timeout=10, stall_s=None, min_replicas=min_replicas)
        update = Update(serial=serial, version=serial, stamp=serial, encoded=snapshot.done, **terms)
        self.offer(Offer(update, snapshot, (), Omissions()))

    def stage(self, name):
        member = self.members[name]
        self.handle(member.workers[0].peer, Staged(member.attempt.id, Traffic(), {}))
        assert member.attempt.committing
        return member.attempt.id


@pytest.mark.parametrize("order", [1, -1])
def test_a_replica_whose_worker_reconnected_before_the_commit_is_tried_again(order):
    lead = Lead("a")
    lead.publish(1, min_replicas=0)
    lead.settle(now=0)
    attempt = lead.stage("a")
    for event in [(b"anew", WorkerHello("a", 0, NEEDS)), (b"a", Failed(attempt, "It was dropped"))][::order]:
        lead.handle(*event)
    assert lead.stage("a") != attempt


def test_a_commit_counts_though_a_workers_connection_broke_in_it():
    lead = Lead("a")
    lead.publish(1)
    attempt = lead.stage("a")
    lead.drop(b"a worker")
    lead.handle(b"a", Serving(attempt, 0.0))
    assert lead.members["a"].version == 1


def test_a_version_that_needs_no_replica_outlasts_a_failed_one_that_follows_at_once():
    lead = Lead("a")
    lead.publish(1, min_replicas=0)
    lead.publish(2)
    [(_, first), (_, second)] = lead.settle(now=11)
    assert (first.version, isinstance(second, TimeoutError), lead.head.update.serial) == (1, True, 1)


def test_withdrawn_versions_are_kept_while_replicas_commit_them():
    lead, serials = Lead(), set(range(LAGGING_VERSIONS + 2))
    for serial in sorted(serials):
        lead.join(name := str(serial))
        lead.publish(serial)
        lead.stage(name)
        lead.settle(now=11)
    assert (lead.head, lead.in_use()) == (None, serials)


def test_a_worker_that_names_a_slice_it_does_not_have_is_refused():
    lead = Lead("a")
    lead.publish(1)
    lead.handle(b"a worker", Staged(lead.members["a"].attempt.id, Traffic(), {1: b"digest"}))
    [(_, verdict)] = lead.settle(now=0)
    assert "names a slice that it does not have" in str(verdict)
