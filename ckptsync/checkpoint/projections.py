"""How vLLM fuses and shards a layer's projections, going by their names."""

# The projections that vLLM stacks in one matrix, top to bottom, under the name that it gives the whole.
FUSED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
)
FUSED_INTO = {part: whole for whole, parts in FUSED for part in parts}
SHARDED_BY_ROWS = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "w1", "w3", "q_b_proj", "kv_b_proj"}
SHARDED_BY_COLUMNS = {"o_proj", "down_proj", "w2"}
