import pytest
import torch

from ckptsync.cpu_platform.attention import PagedAttention
from ckptsync.cpu_platform.matmul import matmul
from ckptsync.cpu_platform.paged import attend, store
from ckptsync.cpu_platform.sampling import bias_logits, sample

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16, torch.float16])
def test_every_bit_pattern_widens_exactly(dtype):
    carrier = torch.uint8 if dtype == FP8 else torch.int16
    values = torch.arange(256**dtype.itemsize).to(carrier).view(dtype)
    widened = matmul(torch.ones(1), values[:, None])
    torch.testing.assert_close(widened, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [(128, 128), (64, 64), (32, 32), (6, 20)])
@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, 256, 128), (5, 203, 77), (200, 130, 900), (0, 8, 8)])
def test_block_matmul_equals_dequantizing_first(block, tokens, rows, depth):
    x, weight = torch.randn(tokens, depth), torch.randn(rows, depth).to(FP8)
    scale = torch.rand(-(-rows // block[0]), -(-depth // block[1]))
    dense = weight.double() * torch.kron(scale, torch.ones(block))[:rows, :depth]
    expected = (x.double() @ dense.T).float()
    torch.testing.assert_close(matmul(x, weight, scale, block), expected, rtol=1e-5, atol=1e-4)


def test_a_token_gets_the_same_bits_in_any_batch():
    x, weight = torch.randn(50, 320), torch.randn(300, 320).bfloat16()
    assert torch.equal(matmul(x, weight), torch.stack([matmul(row, weight) for row in x]))


def test_matmul_sees_writes_to_weights_and_scales():
    x, weight, scale = torch.ones(1, 8), torch.ones(8, 8).to(FP8), torch.ones(1, 1)
    assert matmul(x, weight, scale, (8, 8))[0, 0] == 8
    weight.view(torch.uint8).numpy()[0, 0] = 0
    scale.numpy()[0, 0] = 2
    assert matmul(x, weight, scale, (8, 8))[0, 0] == 14


def test_a_scale_grid_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="scales for blocks of 32x32"):
        matmul(torch.ones(1, 64), torch.ones(64, 64).to(FP8), torch.ones(1, 1), (32, 32))


IMAGES = {1: [(1, 3)], 2: [(9, 13), (15, 25)]}  # the last reaches beyond the tokens that have come


@pytest.mark.parametrize(
    "variant",
    [
        {},
        dict(window=7),
        dict(soft_cap=1.5),
        dict(sinks=torch.linspace(-2, 3, 6), window=7),
        dict(images=IMAGES, window=3),
        dict(images=IMAGES, window=3, window_cuts_images=True),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_paged_attention_equals_dense_attention(dtype, variant):
    lengths, new, size = [37, 5, 20], [1, 5, 9], 24
    table = torch.randperm(9).view(3, 3).int()
    cache = torch.full((9, 2, 16, 2 * size), torch.nan).to(dtype)
    queries, expected = torch.randn(sum(new), 6, size), []
    for request, (pages, length, query) in enumerate(zip(table, lengths, queries.split(new), strict=True)):
        rows, position = torch.randn(length, 2, 2 * size).to(dtype), torch.arange(length)
        store(cache, rows, pages[position // 16] * 16 + position % 16)
        store(cache, rows[:1], torch.tensor([-1]))
        key, value = rows.float().repeat_interleave(3, 1).chunk(2, -1)
        distance = position[-len(query) :, None] - position
        scores = 0.3 * torch.einsum("qhd,khd->hqk", query, key)
        if "soft_cap" in variant:
            scores = variant["soft_cap"] * (scores / variant["soft_cap"]).tanh()
        near = distance < variant.get("window", length)
        visible = (distance >= 0) & near
        for first, last in variant.get("images", {}).get(request, ()):
            inside = (first <= position) & (position <= last)
            visible |= inside[-len(query) :, None] & inside & (near | ("window_cuts_images" not in variant))
        scores[:, ~visible] = -torch.inf
        sinks = variant.get("sinks", torch.full((6,), -torch.inf)).view(6, 1, 1).expand(6, len(query), 1)
        expected.append(2 * torch.einsum("hqk,khd->qhd", torch.cat([scores, sinks], -1).softmax(-1)[..., :-1], value))

    starts, lengths = torch.tensor([0, 1, 6, 15]).int(), torch.tensor(lengths).int()
    settings = dict(value_columns=range(size, 2 * size), score_scale=0.3, value_scale=2, **variant)
    torch.testing.assert_close(attend(queries, cache, table, starts, lengths, **settings), torch.cat(expected))


def draw(logits, seeds, positions, temperature=1.0):
    requests = torch.arange(len(seeds))
    temperatures = torch.full((len(seeds),), temperature)
    return sample(logits.expand(len(seeds), -1), requests, temperatures, seeds, positions, True, False, False)


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_samples_follow_the_softmax(varied):
    logits = torch.tensor([-torch.inf, 0.0, 1.0, -torch.inf, 2.0, -torch.inf])
    fixed = dict(seeds=torch.full((4000,), -3), positions=torch.full((4000,), 9))
    tokens = draw(logits, **fixed | {varied: torch.arange(4000)}, temperature=2.0)
    assert set(tokens.tolist()) == {1, 2, 4}
    torch.testing.assert_close(tokens.bincount(minlength=6) / 4000, (logits / 2).softmax(0), rtol=0, atol=0.03)


def test_temperature_zero_takes_the_likeliest_token():
    assert draw(torch.tensor([0.0, 0.1, 0.0]), torch.arange(9), torch.arange(9), 0.0).tolist() == [1] * 9


def test_allowed_tokens_bias_and_min_tokens_apply_to_their_own_request():
    def column(*values):
        return torch.tensor(values, dtype=torch.int32)

    logits, token_one = torch.zeros(3, 3), torch.ones(3, 1, dtype=torch.int32)
    bias_logits(
        logits,
        requests=torch.tensor([2, 0, 1]),
        positions=torch.tensor([3, 4, 3]),
        allowed_counts=column(0, 0, 1),
        allowed_ids=token_one,
        bias_counts=column(1, 0, 0),
        bias_ids=token_one,
        biases=torch.full((3, 1), 5.0),
        min_lengths=column(5, 5, 0),
        stop_counts=column(1, 1, 1),
        may_restore=column(0, 0, 0),
        stop_ids=token_one,
        check_all_masked=False,
    )
    assert logits.tolist() == [[-torch.inf, 0, -torch.inf], [0, 5, 0], [0, -torch.inf, 0]]


@pytest.mark.parametrize(
    ("feature", "reason"),
    [
        (dict(alibi_slopes=[0.5]), "ALiBi"),
        (dict(attn_type="encoder_only"), "encoder"),
        (dict(dual_chunk_attention_config={}), "dual_chunk"),
    ],
)
def test_attention_refuses_what_it_would_get_wrong(feature, reason):
    plain = dict(num_kv_heads=1, alibi_slopes=None, sliding_window=None, kv_cache_dtype="auto")
    with pytest.raises(NotImplementedError, match=reason):
        PagedAttention(num_heads=1, head_size=64, scale=1.0, **plain | feature)


@pytest.mark.parametrize(("group", "ue8m0"), [((1, 128), False), ((1, 64), True), ((1, -1), False), ((-1, -1), False)])
def test_activations_are_rounded_as_vllm_defines_it(monkeypatch, group, ue8m0):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.input_quant_fp8 import GroupShape, QuantFP8

    from ckptsync.cpu_platform import fp8
    from ckptsync.formats import activations

    x = (torch.randn(6, 320) * torch.tensor([[0], [1e-5], [1e-2], [1], [30], [900]])).bfloat16()
    assert fp8.dynamically_rounded(x, group, ue8m0) is x
    monkeypatch.setattr(fp8.settings, "round_activations", True)
    with set_current_vllm_config(VllmConfig()):
        values, scales = QuantFP8(False, GroupShape(*group), use_ue8m0=ue8m0).forward_native(x)
    expected = values.float() * (scales.repeat_interleave(group[1], 1)[:, :320] if group[1] > 0 else scales)
    assert torch.equal(fp8.dynamically_rounded(x, group, ue8m0), expected)
    if group[1] > 0:  # and so does a matched trainer
        assert torch.equal(activations.rounded(x.float(), group[1], ue8m0, torch.bfloat16), expected)
