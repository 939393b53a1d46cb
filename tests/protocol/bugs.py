"""Bugs to plant in the product, each of which the schedules or the fuzzer must find."""

from unittest.mock import ANY

import msgspec

from ckptsync.publish import fleet
from ckptsync.publish.fleet import Fleet
from ckptsync.publish.labels import Labels
from ckptsync.publish.members import Members
from ckptsync.publish.update import Update
from ckptsync.receive import agent, mirror, staging
from ckptsync.receive.mirror import Mirror
from ckptsync.receive.receiver import Receiver
from ckptsync.receive.standing import Standing
from ckptsync.wire import delta
from ckptsync.wire.messages import Ping, Welcome
from ckptsync.wire.slices import Slice


def digests_are_not_compared(patch):
    patch(mirror, "combine", lambda digests: ANY)


def the_mirror_is_not_rolled_back(patch):
    patch(Mirror, "roll_back", Mirror._start_afresh)


def undo_leaves_the_live_bytes(patch):
    patch(Receiver, "_restore", lambda self, before: setattr(self, "_owed", False))


def only_the_first_workers_vote_counts(patch):
    patch(agent, "errors_in", lambda votes: votes[0]["error"])


def a_commit_takes_whatever_is_staged(patch):
    prepare = Receiver._prepare
    patch(Receiver, "_prepare", lambda self, attempt: prepare(self, getattr(self._staging, "attempt", attempt)))


def a_stale_reply_counts(patch):
    def handle(self, peer, message, real=Fleet.handle):
        if hasattr(message, "attempt") and (member := self.peers.get(peer)) and member.attempt:
            message = msgspec.structs.replace(message, attempt=member.attempt.id)
        real(self, peer, message)

    patch(Fleet, "handle", handle)


def a_worker_ignores_that_a_rank_is_back(patch):
    def handle(self, sender, message, payload, real=Receiver.handle):
        return [] if sender and isinstance(message, Welcome) else real(self, sender, message, payload)

    patch(Receiver, "handle", handle)


def a_late_hello_displaces_for_good(patch):
    patch(fleet, "Welcome", Ping)


def a_broken_commit_counts_as_not_made(patch):
    patch(Fleet, "_lose_track", Fleet._abandon)


def a_vanished_replica_is_forgotten(patch):
    patch(Members, "_forget_if_gone", lambda self, member: member.connected or self.pop(member.name))


def a_replica_that_joins_during_a_publish_is_not_waited_for(patch):
    patch(Update, "expect", lambda self, replica: None)


def start_up_weights_are_never_withdrawn(patch):
    patch(Standing, "hear", lambda self, current, real=Standing.hear: real(self, None))


def a_label_that_timed_out_is_used_again(patch):
    patch(Labels, "use", lambda self, label, encoded: None)


def a_new_publisher_counts_from_its_own_labels(patch):
    patch(Labels, "next", lambda self, current, heard, real=Labels.next: real(self, current, 0))


def waking_restores_nothing(patch):
    patch(Receiver, "_wake", lambda self, serving: setattr(self, "_asleep", False))


def pieces_are_not_checked(patch):
    patch(staging._Intake, "check", lambda *args: None)


def a_patch_may_reach_past_the_end(patch):
    decode = delta.decode
    patch(delta, "decode", lambda frames, first, count, size: decode(frames, first, count, 1 << 40))


def slices_are_not_checked(patch):
    patch(Slice.__post_init__, "__code__", (lambda self: None).__code__)  # msgspec holds on to the function


COMMON = [
    the_mirror_is_not_rolled_back,
    undo_leaves_the_live_bytes,
    only_the_first_workers_vote_counts,
    a_worker_ignores_that_a_rank_is_back,
    a_vanished_replica_is_forgotten,
    a_replica_that_joins_during_a_publish_is_not_waited_for,
    start_up_weights_are_never_withdrawn,
    a_label_that_timed_out_is_used_again,
    a_new_publisher_counts_from_its_own_labels,
    waking_restores_nothing,
]
RARE = [  # these show only in some orders of events
    digests_are_not_compared,
    a_commit_takes_whatever_is_staged,
    a_stale_reply_counts,
    a_late_hello_displaces_for_good,
    a_broken_commit_counts_as_not_made,
]
DECODING = [
    the_mirror_is_not_rolled_back,
    pieces_are_not_checked,
    a_patch_may_reach_past_the_end,
    slices_are_not_checked,
]
