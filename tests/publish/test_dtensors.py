import pytest

from tests.support import dtensor_checks as checks
from tests.support.trainers import on_ranks


@pytest.mark.long
def test_each_rank_gives_exactly_the_boxes_that_it_holds(tmp_path):
    on_ranks(
        4,
        tmp_path,
        checks.every_placement_gives_views_of_the_right_boxes,
        checks.fsdp_over_tensor_parallelism_gives_the_unsharded_model,
        checks.a_second_reading_of_dtensors_is_quick_and_notices_changes,
        checks.a_rank_that_holds_nothing_still_checks_the_name,
        checks.placements_that_do_not_fix_the_values_are_refused,
        checks.fused_experts_may_be_sharded_on_any_dimension,
        checks.lora_is_merged_into_each_shard_and_only_factors_are_gathered,
        checks.lora_is_merged_under_ddp_and_both_fsdps,
        checks.a_replica_gets_sharded_lora_and_experts_as_if_they_were_merged_first,
    )
