"""The block size that a sharded mixture of experts is served in."""

import pytest

import ckptsync
from ckptsync.checkpoint.recipe import Sharding, choose_block, linear_weights


def mlp(width, parent="mlp.experts.0", hidden=4096):
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    return {f"model.layers.0.{parent}.{name}.weight": shape for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("weights", "sharding", "side"),
    [
        pytest.param(mlp(1536), Sharding(8), 128, id="Qwen3-235B's 192 gets a finer scale grid"),
        pytest.param(mlp(1536), Sharding(16), 128, id="96 does too"),
        pytest.param(mlp(1536), Sharding(32), 16, id="48 is too narrow for one"),
        pytest.param(mlp(1536), Sharding(4, 8), 16, id="data-parallel engines share each expert"),
        pytest.param(mlp(1536), Sharding(4, 8, expert_parallel=True), 128, id="whole experts are not cut"),
        pytest.param(mlp(192), Sharding(2, expert_parallel=True), 64, id="but their gate and up are fused"),
        pytest.param(mlp(320), Sharding(2), 64, id="a ragged last block cannot be refined"),
        pytest.param(mlp(1536, "mlp.shared_experts"), Sharding(8, expert_parallel=True), 64, id="shared experts"),
        pytest.param(mlp(1536, "mlp"), Sharding(1, 8), 128, id="data parallelism leaves a dense layer whole"),
    ],
)
def test_the_largest_block_that_vllm_loads_exactly_is_chosen(weights, sharding, side):
    assert choose_block(weights, None, sharding) == (side, side)


@pytest.mark.parametrize("parts", [("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"), ("wq_a", "wkv")])
def test_no_fused_layer_that_the_doctor_knows_is_cut_or_half_quantized(parts):
    weights = {f"model.layers.0.attn.{part}.weight": (192, 256) for part in parts}
    assert choose_block(weights, None) == (64, 64)
    with pytest.raises(ckptsync.SyncError, match="both or neither"):
        linear_weights(weights, [f"*.{parts[0]}.weight"])


def test_expert_shards_that_cut_a_checkpoints_blocks_are_refused_with_both_cures():
    with pytest.raises(ckptsync.SyncError, match=r"48 rows on each of 32 ranks.* work: 16, 8\..*--enable-expert-par"):
        choose_block(mlp(1536), (128, 128), Sharding(32))
