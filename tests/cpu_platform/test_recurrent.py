import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from ckptsync.vllm_release import installed_release

pytestmark = pytest.mark.skipif(installed_release() in ("0.34", "0.35"), reason="the CPU platform needs 0.36 for these")


def test_the_delta_rule_agrees_with_transformers_from_a_cached_state_and_at_a_checkpoint():
    from ckptsync.cpu_platform.recurrent import delta_rule

    torch.manual_seed(0)
    query, key, value = torch.randn(1, 12, 2, 8), torch.randn(1, 12, 2, 8), torch.randn(1, 12, 4, 6)
    decay, strength, cache = -torch.rand(1, 12, 4), torch.rand(1, 12, 4), torch.randn(5, 4, 8, 6)
    inputs = (query.repeat_interleave(2, 2), key.repeat_interleave(2, 2), value, decay, strength)

    def expected(start, stop, slot):
        options = dict(initial_state=cache[None, slot].clone(), output_final_state=True, use_qk_l2norm_in_kernel=True)
        return torch_recurrent_gated_delta_rule(*(x[:, start:stop] for x in inputs), **options)

    first, second, checkpoint = expected(0, 1, 3), expected(1, 12, 1), expected(1, 5, 1)
    states = torch.cat([cache[:1], second[1], cache[2:3], first[1], checkpoint[1]])
    starts, slots, offsets, spares = map(torch.tensor, ([0, 1, 12], [3, 1], [0, 4], [0, 4]))
    out, _ = delta_rule(query, key, value, decay, strength, cache, starts, slots, offsets, spares)
    torch.testing.assert_close(out, torch.cat([first[0], second[0]], 1))
    torch.testing.assert_close(cache, states)
