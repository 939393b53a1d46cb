"""Real DeepSpeed ZeRO-3 on three gloo ranks. It installs DeepSpeed."""

import pytest
import torch

import ckptsync
from benchmarks.workload import served_module
from tests.support import deepspeed_ranks, sharded
from tests.support.models import make_model
from tests.support.modules import assert_holds, holding
from tests.support.optional import ranks_with

PACKAGES = ["deepspeed==0.20.4", "hjson==3.1.0"]


@pytest.mark.long
def test_a_zero_3_engine_is_published_from_its_partitions(tmp_path):
    """Three ranks divide no tensor evenly, so shards end within rows, and the last has padding."""
    state = make_model("dense").state_dict()
    matrices = served_module({name: tensor for name, tensor in state.items() if "_proj" in name}).state_dict()
    module, before = holding({name: torch.zeros_like(tensor) for name, tensor in state.items()} | matrices), state
    with (
        ranks_with(PACKAGES, 3, tmp_path) as ranks,
        ckptsync.attach(module, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]),
    ):
        ranks.run(deepspeed_ranks.build, "dense")
        ranks.run(deepspeed_ranks.publish)
        assert_holds(module, state)
        for _ in range(3):
            ranks.run(deepspeed_ranks.train_step)
            outcomes = ranks.run(deepspeed_ranks.publish)
            state = ranks.run(deepspeed_ranks.gathered)[0]
            assert_holds(module, state)
            assert not torch.equal(state["lm_head.weight"], before["lm_head.weight"])
            before = state
        for was_quick, share_gathered in outcomes:
            assert was_quick
            assert share_gathered < 0.01
        with pytest.raises(ckptsync.SyncError, match="ZeRO-3"):
            ranks.run(deepspeed_ranks.match)
