"""`match` on two real ranks."""

import contextlib

import pytest
import torch

from benchmarks.ranks import Ranks
from tests.support import matching, sharded
from tests.support.matching import attached, checkpoint_of, small

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@contextlib.contextmanager
def serving(ranks, kind="dense"):
    [address] = set(ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0"))
    try:
        with attached(address, checkpoint_of(small(kind))):
            yield
    finally:
        ranks.run(sharded.close_publisher)


@pytest.mark.parametrize("how", ["fsdp", "mixed", "checkpointed", "ddp"])
@pytest.mark.parametrize("kind", ["tied", "moe"])
def test_a_step_equals_that_of_the_dequantized_weights(ranks, kind, how):
    with serving(ranks, kind):
        ranks.run(matching.assert_sharded_step_is_the_same, kind, how)


def test_lora_under_fsdp(ranks):
    with serving(ranks):
        ranks.run(matching.step_with_sharded_lora, None)
        with pytest.raises(NotImplementedError, match=r"layers.0.self_attn.q_proj is published from torch.float32"):
            ranks.run(matching.step_with_sharded_lora, torch.bfloat16)


def test_tensor_parallelism_is_refused(ranks):
    with serving(ranks), pytest.raises(NotImplementedError, match=r"layers.1.mlp.gate_proj.weight is still divided"):
        ranks.run(matching.step_with_tensor_parallelism)
