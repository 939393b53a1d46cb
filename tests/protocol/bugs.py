"""Bugs to plant in the product, each of which the schedules or the fuzzer must find."""

from types import SimpleNamespace
from unittest.mock import ANY

import msgspec
import numpy as np

from ckptsync.publish import coordinator, transfer
from ckptsync.publish.coordinator import Coordinator
from ckptsync.publish.members import Members
from ckptsync.publish.update import Update
from ckptsync.replica import agent, mirror, staging
from ckptsync.replica.commit import Committer, State
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.standing import Standing
from ckptsync.source import host_pass
from ckptsync.source.encode import Encoder
from ckptsync.source.passes import tiles_of
from ckptsync.transport.messages import (
    AgentHello,
    Begin,
    Changes,
    Commit,
    End,
    Ping,
    Serving,
    Staged,
    Welcome,
    Whole,
    WorkerHello,
)
from ckptsync.weights import delta, digest, parts
from ckptsync.weights import mirror as trainers_mirror
from ckptsync.weights.slice import Slice


def digests_are_not_compared(patch):
    patch(mirror, "combined", lambda digests: ANY)


def the_mirror_is_not_rolled_back(patch):
    patch(Mirror, "roll_back", Mirror._start_afresh)


def undo_leaves_the_live_bytes(patch):
    patch(Committer, "_restore", lambda self, before: setattr(self, "_state", State.WRITTEN))


def only_the_first_workers_vote_counts(patch):
    patch(agent, "errors_in", lambda votes: votes[0]["error"])


def a_commit_takes_whatever_is_staged(patch):
    prepare = Committer._prepare
    patch(Committer, "_prepare", lambda self, attempt: prepare(self, getattr(self._staging, "attempt", attempt)))


def a_stale_reply_counts(patch):
    def handle(self, peer, message, real=Coordinator.handle):
        if hasattr(message, "attempt") and (member := self.peers.get(peer)) and member.attempt:
            message = msgspec.structs.replace(message, attempt=member.attempt.id)
        real(self, peer, message)

    patch(Coordinator, "handle", handle)


def a_worker_ignores_that_a_rank_is_back(patch):
    def handle(self, sender, message, payload, real=Committer.handle):
        return [] if sender and isinstance(message, Welcome) else real(self, sender, message, payload)

    patch(Committer, "handle", handle)


def a_late_hello_displaces_for_good(patch):
    patch(coordinator, "Welcome", Ping)


def a_broken_commit_counts_as_not_made(patch):
    patch(Coordinator, "_lose_track", Coordinator._abandon)


def a_vanished_replica_is_forgotten(patch):
    patch(Members, "_forget_if_gone", lambda self, member: member.connected or self.pop(member.name))


def a_replica_that_joins_during_a_publish_is_not_waited_for(patch):
    patch(Update, "expect", lambda self, replica: None)


def start_up_weights_are_never_withdrawn(patch):
    patch(Standing, "hear", lambda self, current, real=Standing.hear: real(self, None))


def a_label_that_timed_out_is_used_again(patch):
    def close(self, update, verdict, real=Coordinator._close):
        real(self, update, verdict)
        self._spent = 0

    patch(Coordinator, "_close", close)


def a_new_publisher_counts_from_its_own_labels(patch):
    def next_label(self, current, real=Coordinator._next_label):
        heard, self.highest_label = self.highest_label, 0
        label, self.highest_label = real(self, current), heard
        return label

    patch(Coordinator, "_next_label", next_label)


def waking_restores_nothing(patch):
    patch(Committer, "_wake", lambda self, serving: setattr(self, "_asleep", False))


def replaced_bytes_are_not_checked(patch):
    patch(Mirror, "patch", lambda self, *chunk, real=Mirror.patch: real(self, *chunk[:-1], ANY))


def a_damaged_mirror_is_reloaded(patch):
    patch(Mirror, "check", lambda self, numbers=None: None)


def the_pass_trusts_the_mirror(patch):
    def step(jobs, boxes, densest, digests, real=host_pass.step):
        digests, tiles = digests.copy(), tiles_of(jobs)
        digests[tiles] = digest.digests(boxes[tiles])
        return real(jobs, boxes, densest, digests)

    patch(host_pass, "step", step)


def measured_digests_are_trusted(patch):
    patch(Mirror, "_rewrite_moved", lambda self, chosen: None)


def later_deltas_are_not_taken_back(patch):
    def apply(boxes, frames, ends, backwards):
        return delta.apply(boxes, frames, ends, backwards=False)

    patch(trainers_mirror, "delta", SimpleNamespace(apply=apply))


def a_half_written_tile_is_sent(patch):
    def read(self, version, tiles, out, real=trainers_mirror.Mirror.read):
        reading = real(self, version, tiles, out)
        return trainers_mirror.ReadOutcome.DONE if reading is trainers_mirror.ReadOutcome.BUSY else reading

    patch(trainers_mirror.Mirror, "read", read)


def a_version_in_use_is_forgotten(patch):
    patch(Coordinator, "in_use", lambda self: {update.serial for update in [self.head] if update})


def kept_tiles_are_not_restored(patch):
    def keep(self, base, tiles, real=Encoder.keep):
        real(self, SimpleNamespace(after=self._mirror.digests), tiles[self._mirror.valid[tiles]])

    patch(Encoder, "keep", keep)


def a_new_layout_waits_for_the_next_publish(patch):
    patch(Update, "suits", Update.was_made_for)


def chains_of_deltas_go_in_the_wrong_order(patch):
    def chain(self, parts, real=transfer.Transfer._chain):
        found, steps = real(self, parts)
        return found, steps[::-1]

    patch(transfer.Transfer, "_chain", chain)


def part_numbers_are_not_checked(patch):
    patch(staging, "_among", lambda numbers, parts: np.array(numbers, np.int64))


def a_listing_may_name_any_slice(patch):
    patch(parts, "_narrowed", lambda layout, number, box, unquantized: layout.slices[number])


def a_patch_may_reach_past_the_end(patch):
    def apply(boxes, *others, real=delta.apply, **options):
        wide = boxes.copy()
        if len(others) == 2 and not options:  # only the fuzzer's own box, which has room behind it
            wide["width"] = wide["pitch"] = 4096
        return real(wide, *others, **options)

    patch(delta, "apply", apply)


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
    a_damaged_mirror_is_reloaded,
    a_new_layout_waits_for_the_next_publish,
    chains_of_deltas_go_in_the_wrong_order,
]
RARE = {  # these show only in some orders of events, so each has the faults, and the moments, that lead there
    digests_are_not_compared: (["worker's mirror flipped", "reorder", "duplicate"], [Whole, Changes, End]),
    a_commit_takes_whatever_is_staged: (["verify", "echo"], [Commit] * 3),
    a_stale_reply_counts: (["stall", "delay", "echo"], [Staged, Commit, Serving]),
    a_late_hello_displaces_for_good: (["stall"], [AgentHello, WorkerHello, WorkerHello]),
    a_broken_commit_counts_as_not_made: (["cut", "delay"], [Commit, Serving, Serving]),
    replaced_bytes_are_not_checked: (["worker's mirror flipped"], [Begin, Serving, Serving]),
    the_pass_trusts_the_mirror: (["trainer's mirror foresees"], [Commit, Serving, Serving]),
    measured_digests_are_trusted: (["worker's mirror foresees", "trainer restart"], [WorkerHello, Begin, Serving]),
    later_deltas_are_not_taken_back: (["new layout", "stall"], [Begin, Commit, Serving]),
    a_half_written_tile_is_sent: (["new layout", "stall"], [Begin, Commit, Serving]),
    a_version_in_use_is_forgotten: (["new layout", "delay"], [Begin, Commit, Serving]),
    kept_tiles_are_not_restored: (["delay"], [Begin, End, Staged]),
}
DECODING = [
    the_mirror_is_not_rolled_back,
    part_numbers_are_not_checked,
    a_listing_may_name_any_slice,
    a_patch_may_reach_past_the_end,
    slices_are_not_checked,
]
