"""The ways in which other systems' stored chains have broken, one test for each."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import ckptsync
from ckptsync.replica.loader import StoreLoader
from ckptsync.replica.mirror import Mirror
from ckptsync.source.ignore import Ignore
from ckptsync.source.like import like_of
from ckptsync.store import documents
from ckptsync.store.bucket import Bucket
from tests.support import store_faults as faults
from tests.support.modules import as_bytes, assert_holds, checkpoint, holding, wait_until
from tests.support.s3_proxy import s3_proxy
from tests.support.store_faults import Striped, assert_serves, open_publisher, publish, step, write


def test_a_delta_that_fails_to_apply_is_not_ignored_and_nothing_builds_on_it(store, tap):
    def spoil_the_second(request):
        if request.verb == "put" and request.path.endswith(".pack") and faults.chain_of(store).numbers() == [0]:
            faults.flip(store, request.path, 12)

    tap.after = spoil_the_second
    with open_publisher(store) as publisher, ckptsync.attach(module := Striped(), store) as replica:
        publish(publisher, 1)
        assert_serves(replica, module, 1)
        publish(publisher, 2, 3)
        wait_until(lambda: "Version 3 was not loaded" in faults.last_error(replica))
        assert "damaged" in faults.last_error(replica)
        assert_serves(replica, module, 1)
    first, second, third = (faults.chain_of(store).record(number).manifest for number in range(3))
    assert (second.parent.digest, third.parent.digest) == (first.digest, second.digest)
    assert len({first.digest, second.digest, third.digest}) == 3


def test_a_trainer_that_resumes_from_older_weights_wipes_nothing_and_writes_an_anchor(store):
    write(store, 1, 2, 3)
    before = faults.objects(store)
    with ckptsync.attach(module := Striped(), store) as replica, open_publisher(store) as resumed:
        assert_serves(replica, module, 3)
        assert [resumed.publish(step(old)).version for old in (1, 2)] == [4, 5]
        assert_serves(replica, module, 5, step(2))
    assert set(before) < set(faults.objects(store))
    assert faults.anchored(store) == [1, 4]
    for label, old in [(1, 1), (2, 2), (3, 3), (4, 1), (5, 2)]:
        faults.assert_exports(store, label, step(old))


def test_a_clean_up_keeps_whole_chains_and_a_joiner_that_loses_the_race_takes_the_next_anchor(
    store, short_chains, readers_tap
):
    reading, cleaned = threading.Event(), threading.Event()

    def hold(request):
        if request.verb == "get_ranges":
            reading.set()
            assert cleaned.wait(60)

    with open_publisher(store, retain=1) as publisher:
        publish(publisher, 1, 2, 3)
        assert faults.assert_all_export(store) == [1, 2, 3]
        readers_tap.before = hold
        with ckptsync.attach(module := Striped(), store) as replica:
            assert reading.wait(60)
            publish(publisher, 4, 5)
            cleaned.set()
            assert_serves(replica, module, 5)
    assert faults.assert_all_export(store) == [4, 5]


def test_files_that_a_mount_shows_late_or_torn_are_checked_and_tried_again(run, tmp_path, tap):
    mount = Bucket(mounted := f"file://{tmp_path}/mount")
    with open_publisher(run) as publisher:
        publish(publisher, 1)
        for path in faults.objects(run):
            mount.put(path, faults.read(run, path))
        tap.clear()
        publish(publisher, 2)
        *packs, index, manifest = [request.path for request in tap.requests if request.verb == "put"]
    assert (sorted(packs), manifest) == (faults.packs_of(run, 1), documents.manifest_path(1))  # data first

    with ckptsync.attach(module := Striped(), mounted) as replica:
        assert_serves(replica, module, 1)
        for path in (*packs, manifest):
            mount.put(path, faults.read(run, path)[: -9 if path in (packs[0], manifest) else None])
        for late, complaint in [(manifest, "is damaged"), (index, "is missing"), (packs[0], "is cut short")]:
            wait_until(lambda: f"{late} {complaint}" in faults.last_error(replica))  # noqa: B023
            assert_serves(replica, module, 1)
            mount.put(late, faults.read(run, late))
        assert_serves(replica, module, 2)


def test_a_delta_that_comes_twice_is_refused_by_its_parents_digest(store):
    write(store, 1, 2)
    chain = faults.chain_of(store)
    with ckptsync.attach(module := Striped(), store) as replica:
        assert_serves(replica, module, 2)
        again = msgspec.structs.replace(chain.record(1).manifest, number=2, label=3)
        chain.write(documents.manifest_path(2), again)
        wait_until(lambda: "does not follow from the versions before it" in faults.last_error(replica))
        assert_serves(replica, module, 2)


def test_anchors_are_written_in_the_background_so_a_late_join_costs_no_more_with_each_step(
    store, short_chains, tap, readers_tap
):
    def requests_of_a_join(label):
        readers_tap.clear()
        faults.assert_joiner_gets(store, label)
        return sum(request.path.startswith(("data/", "anchors/")) for request in readers_tap.requests)

    reached, release = threading.Event(), threading.Event()
    tap.before = faults.holding_puts("anchors/0000000003/", reached, release)
    with open_publisher(store) as publisher:
        publish(publisher, 1, 2, 3)
        publisher.publish(step(4))
        assert reached.wait(60)
        assert publisher.publish(step(5), timeout=30).encoding == "delta"
        assert faults.anchored(store) == [1]
        release.set()
        faults.settle(publisher)
        early = requests_of_a_join(5)
        publish(publisher, *range(6, 12))
        assert requests_of_a_join(11) == early
    assert faults.anchored(store) == [1, 4, 7, 10]


def test_a_worker_reads_only_its_own_slices_and_a_chain_is_folded_into_one_commit(store, readers_tap):
    write(store, *range(1, 7))
    like = like_of(Striped(), Ignore()).layout
    halves = [
        piece.narrowed(((0, piece.shape[0] // 2), (0, piece.shape[1])) if "up" in piece.name else
                       ((0, piece.shape[0]), (0, piece.shape[1] // 2)))
        if "_proj" in piece.name else piece
        for piece in like.slices
    ]  # fmt: skip
    mirror = Mirror(msgspec.structs.replace(like, slices=tuple(halves), is_stored=False))
    chain, whole = faults.chain_of(store), checkpoint(step(6), Striped())
    readers_tap.clear()
    StoreLoader(chain, mirror).load(5, chain.record(5).sha, contextlib.nullcontext)
    own = {piece.name: piece.part_of(whole[piece.name], tuple((0, n) for n in piece.shape)) for piece in halves}
    assert faults.differing(as_bytes({piece.name: mirror.values(piece) for piece in halves}), as_bytes(own)) == []
    assert sum(readers_tap.range_bytes) < 1.05 * sum(piece.nbytes for piece in halves)

    commits, commit = [], ckptsync.replica.agent.Agent.commit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckptsync.replica.agent.Agent.commit", lambda *a, **k: commits.append(a[1]) or commit(*a, **k))
        with ckptsync.attach(module := holding(checkpoint(step(1), Striped())), store) as replica:
            wait_until(lambda: replica.version == 6)
    assert_holds(module, step(6))
    assert [one.version for one in commits] == [6]


def test_a_store_that_ignores_conditional_writes_is_refused_when_the_publisher_opens(s3, monkeypatch):
    address = s3.new_address()
    with s3_proxy(s3, ignores_conditions=True) as environment:
        monkeypatch.setenv("AWS_ENDPOINT_URL", environment["AWS_ENDPOINT_URL"])
        for _ in ("new", "known"):
            with pytest.raises(ckptsync.SyncError, match=r"ignores create-only writes.*If-None-Match"):
                open_publisher(address)
    with s3_proxy(s3) as environment:
        monkeypatch.setenv("AWS_ENDPOINT_URL", environment["AWS_ENDPOINT_URL"])
        assert faults.objects(address) == [documents.MARKER]
        write(address, 1)


@pytest.mark.parametrize(  # SeaweedFS lets each loser wait for a second
    ("store", "racers", "rounds"),
    [("folder", 8, 25), ("s3", 2, 2), pytest.param("s3", 8, 25, marks=pytest.mark.long)],
    indirect=["store"],
)
def test_of_many_that_race_to_create_an_object_one_wins(store, racers, rounds):
    buckets, start = [Bucket(store) for _ in range(racers)], threading.Barrier(racers)

    def create(path, racer):
        start.wait(60)
        return buckets[racer].create(path, b"%d" % racer)

    with ThreadPoolExecutor(racers) as pool:
        for path in map(documents.manifest_path, range(rounds)):
            won = list(pool.map(create, [path] * racers, range(racers)))
            assert won.count(True) == 1
            assert faults.read(store, path) == b"%d" % won.index(True)
