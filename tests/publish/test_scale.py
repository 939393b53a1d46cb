"""Memory and work, measured as ranks and replicas grow in number."""

import collections
from unittest import mock

import pytest
import torch

import ckptsync
from benchmarks import replicas, sharded
from benchmarks.ranks import Ranks
from benchmarks.workload import served_module
from ckptsync.source import host_pass
from tests.support import home_made
from tests.support.modules import assert_holds, wait_until
from tests.support.sharded import open_publisher

FIXED_MIB = 256


@pytest.mark.long
@pytest.mark.parametrize("size", [2, 3])
def test_no_rank_takes_more_than_one_and_a_half_times_its_share_and_a_fixed_buffer(size):
    result = sharded.measure(size, layers=40 * size)
    assert {"delta", "fp8"} == set(result["encodings"])
    for rank in result["ranks"]:
        assert rank["FP8 share MiB"] > 2 * FIXED_MIB  # or holding the share twice would pass
        assert rank["FP8 share MiB"] < rank["extra MiB"] < 1.5 * rank["FP8 share MiB"] + FIXED_MIB


@pytest.mark.more
def test_no_rank_with_tensor_pipeline_and_expert_shards_takes_more_than_its_share_and_a_fixed_buffer():
    shapes = home_made.large_shapes()
    module = served_module({name: torch.empty(shape, dtype=torch.uint8) for name, shape in shapes.items()})
    with Ranks(4) as ranks:
        [share] = set(ranks.run(home_made.load_large))  # a byte for each value
        most = share + (FIXED_MIB << 20)
        with ckptsync.attach(module, ranks.run(open_publisher, "tcp://127.0.0.1:0")[0]):
            reports = [ranks.run(home_made.step, changed)[0] for changed in (1.0, 0.001, 0.001, 1.0, 0.001)]
        extra = ranks.run(home_made.extra_bytes)
        print(f"FP8 share: {share >> 20} MiB. Peaks: {[own >> 20 for own in extra]} MiB.")
        assert [report.encoding for report in reports] == ["fp8", "delta", "delta", "fp8", "delta"]
        assert FIXED_MIB << 20 < share < min(extra) <= max(extra) < most
        ranks.run(home_made.gather_the_large_tensor)
        assert min(ranks.run(home_made.extra_bytes)) > most  # so gathering even one tensor would have shown


def publish_and_count(count):
    """Runs in the publisher's process."""
    calls = collections.Counter()

    def counted(module, name):
        inner = getattr(module, name)

        def outer(*args):  # a mock would keep the arguments alive
            calls[name] += len(args[0])  # jobs
            return inner(*args)

        return mock.patch.object(module, name, outer)

    with counted(host_pass, "overwrite"), counted(host_pass, "step"):
        return replicas.publish(count) | {"calls": calls}


@pytest.mark.long
def test_64_replicas_cost_the_publisher_no_more_encoding_or_memory_than_one_and_latecomers_catch_up():
    versions = replicas.versions(hidden=512)
    modules = [served_module(versions[0]) for _ in range(66)]
    with ckptsync.Publisher("tcp://127.0.0.1:0") as earlier, ckptsync.attach(modules[65], earlier.address):
        earlier.publish(versions[0])  # it then misses three versions

    def come_late(address):
        for module in modules[64:]:
            with ckptsync.attach(module, address) as replica:
                wait_until(lambda: replica.version == 4)

    one = replicas.measure([served_module(versions[0])], 512, publish=publish_and_count)
    many = replicas.measure(modules[:64], 512, come_late, publish_and_count)
    assert (many["replicas"], many["calls"]) == (64, one["calls"])
    assert one["calls"]["step"] == 3 * one["calls"]["overwrite"] > 0
    model_mib = sum(weight.numel() for weight in versions[0].values()) / 2**20
    for_one, for_many = (row["extra MiB"] - row["of that for connections"] for row in (one, many))
    assert for_many < for_one + model_mib  # a copy for each would be 64 times that
    assert many["of that for connections"] < 64 / 8  # ZMQ's buffers, which do not depend on the model
    for module in modules:
        assert_holds(module, versions[-1])
