"""Four real ranks on gloo publish together, with plain modules as replicas."""

import contextlib
import math

import pytest
import torch
from torch import nn

import ckptsync
from benchmarks.ports import free_port
from benchmarks.ranks import Ranks
from ckptsync.formats.scheme import Scheme
from ckptsync.replica import staging
from tests.support import sharded
from tests.support.models import make_model
from tests.support.modules import (
    Fp8Linear,
    Served,
    Stuck,
    assert_holds,
    checkpoint,
    holding,
    nudged,
    wait_until,
    weights,
    with_kv_scales,
)

A, B = weights(1), weights(2)
LAYOUTS = ["rows", "columns", "grid", "replicated rows", "copies", "disjoint", "flat", "replicated stripes"]
LAYOUTS += [f"{layout}, one by one" for layout in ("rows", "copies", "disjoint", "flat", "replicated stripes")]


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4) as ranks:
        yield ranks


class Job:
    def __init__(self, ranks, stack):
        self.ranks, self._stack, self.replicas = ranks, stack, []

    def open(self, address="tcp://127.0.0.1:0", on=None, **options):
        [self.address] = set(self.ranks.run(sharded.open_publisher, address, on=on, **options)) - {None}
        self.on, self.token = on or options.get("ranks"), options.get("token")
        return self

    def join(self, module=None, **options):
        module = module or Served()
        replica = ckptsync.attach(module, self.address, token=self.token, **options)
        self.replicas.append(self._stack.enter_context(replica))
        self.ranks.run(sharded.wait_for, len(self.replicas), on=self.on)
        return module

    def publish(self, *args, **options):
        reports = self.ranks.run(sharded.publish, *args, on=self.on, **options)
        assert len({(r.version, r.encoding, r.wire_bytes, r.replicas) for r in reports}) == 1
        return reports[0]

    def refused(self, message, function, *args, **options):
        for future in self.ranks.start(function, *args, **{"on": self.on} | options):
            with pytest.raises(ckptsync.SyncError, match=message):
                future.result()


@pytest.fixture
def job(ranks):
    with contextlib.ExitStack() as stack:
        yield Job(ranks, stack)
    ranks.run(sharded.close_publisher)
    ranks.run(sharded.set_limits)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_sharding_gives_what_a_cold_start_holds_and_sends_each_byte_once(job, layout):
    module = job.open().join()
    full = job.publish(A, layout)
    assert_holds(module, A)
    assert full.wire_bytes < sum(tensor.nbytes for tensor in module.state_dict().values()) + 4000
    small = job.publish(nudged(A), layout)
    assert_holds(module, nudged(A))
    assert (small.encoding, small.version) == ("delta", 2)
    assert small.wire_bytes < full.wire_bytes / 25
    job.publish(B, layout)
    assert_holds(module, B)


@pytest.mark.parametrize("encoding", ["auto", "bf16", "fp8", "delta"])
def test_the_sharding_may_change_between_versions_for_replicas_of_any_format(job, encoding):
    job.ranks.run(sharded.set_limits, part_bytes=10_000, round_bytes=20_000)
    job.open(encoding=encoding)
    schemes = [Scheme(), Scheme((64, 32), "ue8m0")]
    modules = [job.join(Served(s.block), block=s.block, scale=s.scale) for s in schemes]
    state = A
    for step, layout in enumerate([*LAYOUTS, "rows"]):
        for state in (state, nudged(state, step)):  # noqa: B020
            job.publish(state, layout)
            for module, scheme in zip(modules, schemes, strict=True):
                assert_holds(module, state, scheme)


def test_only_the_rows_of_cut_blocks_pass_between_ranks(job):
    module = job.open().join(nn.ModuleDict({"up": Fp8Linear((4 * 1000, 256))}))
    state = {"up.weight": torch.randn(4 * 1000, 256).bfloat16()}
    assert 0 < sum(job.ranks.run(sharded.bytes_exchanged, state, "rows")) < 3 * 128 * 256 * 2
    assert_holds(module, state)


def test_ranks_exchange_cut_blocks_under_a_timeout_without_end(job):
    module = job.open().join()
    job.publish(A, timeout=math.inf)
    assert_holds(module, A)


def test_every_rank_raises_another_ranks_refusal_and_the_job_goes_on(job):
    module = job.open().join()
    job.publish(A)
    for name, at in [("up.weight", (290, 7)), ("up.weight", (100, 7)), ("gain", (255,))]:
        bad = B | {name: B[name].index_put(tuple(map(torch.tensor, at)), torch.tensor(torch.nan))}
        where = ", ".join(map(str, at))
        message = (
            rf"{name} has 1 NaN value \(first at \[{where}\]\)[^;]* Version 2 was not sent; replicas still serve 1.$"
        )
        job.refused(message, sharded.publish, bad)
    job.refused("missing gain", sharded.publish, {k: v for k, v in B.items() if k != "gain"}, "disjoint")
    job.refused("nearest name is gain", sharded.publish, B | {"gains": B["gain"]}, "disjoint")
    job.refused("A source must be", sharded.publish_each, [B, B, 7, B])
    job.refused("version=5.* rank 3 with version=6", sharded.publish_each, [B] * 4, [5, 5, 5, 6])
    assert_holds(module, A)

    late = job.join()
    wait_until(lambda: job.replicas[-1].version == 1)
    assert_holds(late, A)
    job.publish(nudged(A))
    assert_holds(module, nudged(A))


def test_copies_that_differ_are_refused_and_not_mixed(job):
    module = job.open().join()
    job.publish(A, "copies")
    other = B | {"down.weight": nudged(B)["down.weight"]}
    job.refused("down.weight differs between ranks 0 and 2", sharded.publish_each, [B, B, other, B])
    assert_holds(module, A)
    job.ranks.run(sharded.publish_each, [B, B | {"router_bias": A["router_bias"]}, B, B])
    assert_holds(module, B)  # a buffer comes from the first rank


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ((240, 300), r"only part of up.weight: none has \[225:240, 0:256\]"),
        (
            (200, 300),
            r"up.weight has shards that overlap: \[150:225, 0:256\] on rank 2 and \[200:300, 0:256\] on rank 3",
        ),
        ((225, 300, torch.float16), "up.weight comes as both float32 on rank 0 and float16 on rank 3"),
        ((225, 300, torch.float32, (304, 256)), r"up.weight has shape \[304, 256\]"),
        ((250, 325), "up.weight has a Shard .* reaches outside"),
    ],
    ids=["gap", "overlap", "dtype", "shape", "outside"],
)
def test_one_ranks_misplaced_shard_is_refused_on_all(job, last, message):
    def source(start, stop, dtype=torch.float32, shape=(300, 256)):
        return B | {"up.weight": ckptsync.Shard(torch.ones(stop - start, 256, dtype=dtype), shape, (start, 0))}

    module = job.open().join()
    job.publish(A, "flat")
    sources = [source(0, 75), source(75, 150), source(150, 225), source(*last)]
    job.refused(message, sharded.publish_each, sources)
    job.refused(message, sharded.publish_each, sources, partial=True)
    assert_holds(module, A)


def test_copies_of_a_shard_that_differ_are_refused(job):
    job.open().join()
    sources = [B | {"gain": sharded.flat_share(B["gain"] + (rank == 3), rank % 2, 2)} for rank in range(4)]
    job.refused("gain differs between ranks 1 and 3", sharded.publish_each, sources)


def test_copies_on_accelerators_differ_even_if_only_in_the_order_of_rows(job):
    module = job.open().join()
    job.ranks.run(sharded.publish_each_from_an_accelerator, [A] * 4)
    other = B | {"down.weight": B["down.weight"][[1, 0, *range(2, 256)]]}
    message = "down.weight differs between ranks 0 and 2"
    job.refused(message, sharded.publish_each_from_an_accelerator, [B, B, other, B])
    assert_holds(module, A)


def test_tied_weights_on_different_ranks_must_agree(job):
    module = nn.ModuleDict({"embed": nn.Embedding(10, 4), "head": nn.Linear(4, 10, bias=False)})
    module.head.weight, table = module.embed.weight, torch.randn(10, 4)
    job.open().join(module)
    job.ranks.run(sharded.publish_each, [{"embed.weight": table}, {}, {}, {"head.weight": table}])
    job.refused("ties the two", sharded.publish_each, [{"embed.weight": table + 1}, {}, {}, {"head.weight": table}])
    assert torch.equal(module.head.weight, table)


def test_weights_that_are_quantized_already_may_be_spread_or_copied(job):
    module = job.open().join()
    ready = checkpoint(A, module)
    spread = [
        {name: t for name, t in ready.items() if name.startswith(start)} for start in ("up", "down", "g", tuple("rs"))
    ]
    job.ranks.run(sharded.publish_each, spread)
    assert_holds(module, A)
    job.publish(checkpoint(B, module), "copies")
    assert_holds(module, B)
    job.refused("sharded and quantized already", sharded.publish, ready)


def test_a_late_replica_gets_partial_updates_from_whichever_rank_has_them(job):
    job.open().join()
    job.publish(A)
    job.ranks.run(sharded.publish_each, [{}, {}, {"up.weight": B["up.weight"]}, {}], partial=True)
    job.publish({"gain": B["gain"]}, partial=True)
    late = job.join()
    wait_until(lambda: job.replicas[-1].version == 3)
    assert_holds(late, A | {name: B[name] for name in ("gain", "up.weight")})


def test_without_waiting_a_slow_replica_skips_ahead_by_one_delta(job):
    module = job.open().join(Stuck())
    full, states = job.publish(A), [A]
    for step in range(4):
        states.append(nudged(states[-1], step))
    with module.busy():
        assert job.ranks.run(sharded.publish_without_waiting, states[1:]) == [[False] * 4] * 4
    for reports in job.ranks.run(sharded.results):
        assert [report.version for report in reports] == [2, 3, 4, 5]
        assert sum(report.wire_bytes for report in reports) < full.wire_bytes / 10
    assert_holds(module, states[-1])


def test_a_replicas_refusal_reaches_every_rank(job):
    module = job.open().join()
    job.publish(A)
    module.gain.data = module.gain.data.clone()
    job.refused("pointer check.* still serves 1", sharded.publish, B)


@pytest.mark.parametrize("address", ["tcp://localhost:{port}", "ipc://{folder}/w"])
def test_ranks_meet_at_a_fixed_address_with_a_token_and_again_after_closing(job, address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    address = address.format(port=free_port(), folder=folder)
    module = job.open(address, token="secret").join()
    job.publish(A)
    job.ranks.run(sharded.close_publisher)
    assert not list(folder.iterdir())
    assert job.open(address, token="secret").publish(A, "columns").wire_bytes < 2000  # it holds that already
    job.publish(B)
    assert_holds(module, B)


def test_an_address_in_use_is_refused_on_every_rank(job):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as other:
        job.on = None
        job.refused("already in use", sharded.open_publisher, other.address)


def test_a_group_publishes_without_the_other_ranks(job):
    module = job.open(ranks=[1, 3]).join()
    job.ranks.run(sharded.publish_each, [None, A, None, {}], on=[1, 3])
    assert_holds(module, A)


def test_a_rank_that_does_not_call_is_named(job):
    job.ranks.run(sharded.set_limits, grace_s=0.5)
    job.open().join()
    idle = 3 if job.ranks.run(sharded.leads)[2] else 2  # any rank may be the first to listen
    others = [rank for rank in range(4) if rank != idle]
    job.refused(f"Rank {idle} of the trainer did not take part", sharded.publish, A, "copies", timeout=1, on=others)


def test_a_rank_that_replicas_cannot_reach_is_named_and_nothing_lands(job, monkeypatch):
    monkeypatch.setattr(staging, "CONNECT_S", 1.0)
    module = job.open().join()
    job.publish(A)
    job.ranks.run(sharded.stop_sending, on=[1, 2])  # at most one of them leads
    job.refused(r"rank at tcp://127.0.0.1:\d+ sent nothing.* still serves 1", sharded.publish, B)
    assert_holds(module, A)


def test_notes_between_ranks_do_not_pile_up(job):
    job.open().join()
    counts = []
    for _ in range(2):
        for layout in ("rows", "columns", "disjoint"):
            job.publish(A, layout)
        counts += job.ranks.run(sharded.store_keys, on=[0])
    assert counts[0] == counts[1]


def test_calibrated_kv_scales_cover_what_any_rank_saw(job, ranks):
    served = job.open().join(holding(with_kv_scales(make_model("dense").state_dict())))
    ranks.run(sharded.wrap, "dense", 0, "fsdp")
    peaks = ranks.run(sharded.calibrate, 2)
    ranks.run(sharded.publish_model)
    assert peaks[2] > 30 * peaks[0]
    assert 2 <= 448 * served.state_dict()["model.layers.0.self_attn.v_scale"] / peaks[2] < 4
