"""Patches under the kernels that vLLM's CUDA platform picks by default, held to vLLM's own cold start."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import SpawnContext

import pytest

from ckptsync.device.arena import DEVICE_BYTES
from ckptsync.weights.layout import Arithmetic
from tests.support import absent_gpu, cuda_defaults, oddities
from tests.support.cuda_defaults import Case

pytestmark = [
    pytest.mark.more,
    pytest.mark.skipif(not (shutil.which("cc") and shutil.which("nm")), reason="needs a C compiler"),
]

QWEN = dict(head_dim=128, num_attention_heads=32, vocab_size=151936)
QWEN3_8B = QWEN | dict(
    architectures=["Qwen3ForCausalLM"],
    model_type="qwen3",
    num_hidden_layers=36,
    hidden_size=4096,
    intermediate_size=12288,
    num_key_value_heads=8,
)
QWEN3_30B = QWEN | dict(
    architectures=["Qwen3MoeForCausalLM"],
    model_type="qwen3_moe",
    num_hidden_layers=48,
    hidden_size=2048,
    num_key_value_heads=4,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
DEEPSEEK_V3 = dict(
    architectures=["DeepseekV3ForCausalLM"],
    model_type="deepseek_v3",
    num_hidden_layers=61,
    first_k_dense_replace=3,
    vocab_size=129280,
    hidden_size=7168,
    intermediate_size=18432,
    num_attention_heads=128,
    num_key_value_heads=128,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    n_routed_experts=256,
    n_shared_experts=1,
    num_experts_per_tok=8,
    moe_intermediate_size=2048,
    n_group=8,
    topk_group=4,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
)
REAL = {
    "Qwen3-8B-TP2": Case(QWEN3_8B, 2),
    "Qwen3-30B-A3B-TP2": Case(QWEN3_30B, 2),
    "Qwen3-30B-A3B-EP2": Case(QWEN3_30B, 2, expert_parallel=True),
    "DeepSeek-V3-TP8": Case(DEEPSEEK_V3, 8),
    "DeepSeek-V3-EP8": Case(DEEPSEEK_V3, 8, expert_parallel=True),
}
# What is cut so that a rank fits on a small host. Every layer that is left has its real width.
ONE_LAYER = dict(num_hidden_layers=1, vocab_size=1024)
FEW_EXPERTS = {
    "qwen3": {},
    "qwen3_moe": dict(num_experts=8),
    "deepseek_v3": dict(first_k_dense_replace=0, n_routed_experts=8, n_group=2, topk_group=2, num_experts_per_tok=2),
}
SMALL = QWEN3_30B | ONE_LAYER | dict(hidden_size=1024, num_attention_heads=8, num_experts=8, moe_intermediate_size=512)
SMALL_MLA = DEEPSEEK_V3 | ONE_LAYER | FEW_EXPERTS["deepseek_v3"]
SMALL_MLA |= dict(num_hidden_layers=2, first_k_dense_replace=1, num_attention_heads=16, num_key_value_heads=16)
SMALL_MLA |= dict(hidden_size=640, intermediate_size=1024, q_lora_rank=256, moe_intermediate_size=256)
MINIMAX_M2 = ONE_LAYER | dict(
    architectures=["MiniMaxM2ForCausalLM"],
    model_type="minimax_m2",
    hidden_size=1024,
    intermediate_size=512,
    head_dim=128,
    rotary_dim=64,
    num_attention_heads=8,
    num_key_value_heads=4,
    num_local_experts=8,
    num_experts_per_tok=2,
    scoring_func="sigmoid",
    use_routing_bias=True,
    bos_token_id=1,
    eos_token_id=2,
)
PATCHED = ("patch", None, 0)  # and no layer was post-processed
TURNS = 5
STRAYS = "an unknown post-load hook writes to model.layers.0.input_layernorm.weight"
MOST = (
    "most layers cannot be patched, such as model.layers.0.mlp.experts.routed_experts: "
    "the model (Qwen3MoeForCausalLM) has an unknown post-load hook"
)


@pytest.fixture(scope="module", params=[90, 100], ids="sm_{}".format)
def gpu(request):
    with ProcessPoolExecutor(1, SpawnContext(), absent_gpu.install, (request.param,)) as pool:

        def run(function, *args):
            return pool.submit(function, *args).result()

        run.sm = request.param
        yield run


def assert_exact_patches(outcome, steps):
    assert outcome.commits == [PATCHED] * steps
    assert outcome.differences == [[]] * steps
    assert outcome.audit is None


@pytest.mark.long
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_gets_a_patch_within_the_default_budget(gpu, name):
    case = REAL[name]
    kernels, held, reserved = gpu(cuda_defaults.on_meta, case)
    assert any("deepgemm" in kernel.lower() for kernel in kernels)
    assert reserved <= DEVICE_BYTES < held / 4

    cut = case.settings | ONE_LAYER | FEW_EXPERTS[case.settings["model_type"]]
    outcome = gpu(cuda_defaults.sync, case._replace(settings=cut))
    assert outcome.kernels == kernels
    assert outcome.arithmetic == {Arithmetic(128, ue8m0=True)}
    assert_exact_patches(outcome, 1)
    assert 0.002 < outcome.written < 0.006  # the step changes 0.005 of the bytes, less those of the largest codes


@pytest.mark.parametrize(
    ("case", "experts"),
    [
        (Case(SMALL, 2, expert_parallel=True), {90: "FlashInferExperts", 100: "TrtLlmFp8Experts"}),
        (
            Case(SMALL_MLA, 2, engine_args=dict(moe_backend="deep_gemm")),
            {90: "DeepGemmExperts", 100: "DeepGemmExperts"},
        ),
        (Case(SMALL | dict(moe_intermediate_size=384), 2), {90: "TritonExperts", 100: "TritonExperts"}),
    ],
    ids=["shuffled experts", "requantized experts and MLA", "refined blocks"],
)
def test_blocks_enter_and_leave_the_requantized_state(gpu, case, experts):
    outcome = gpu(cuda_defaults.sync, case, TURNS)
    assert any(experts[gpu.sm] in kernel for kernel in outcome.kernels), outcome.kernels
    assert_exact_patches(outcome, TURNS)


def test_scales_that_are_no_power_of_two_are_requantized_as_the_kernel_does(gpu):
    assert_exact_patches(gpu(cuda_defaults.with_float_scales, Case(SMALL), TURNS), TURNS)


def test_unquantized_experts_are_patched_in_their_kernels_layout(gpu):
    assert_exact_patches(gpu(cuda_defaults.sync, Case(SMALL, 2, expert_parallel=True, quantized=False)), 1)


def test_a_router_bias_that_a_loader_computes_leaves_the_experts_patched(gpu):
    assert_exact_patches(gpu(cuda_defaults.sync, Case(MINIMAX_M2), 2), 2)


@pytest.mark.parametrize(
    ("oddity", "commits"),
    [
        (oddities.sort_rows, [("patch", None, 1)] * 2),
        (oddities.derive_sums, [("patch", None, 1)] * 2),
        (oddities.hook_on_a_norm, [PATCHED] * 2),
        (oddities.hook_that_strays, [PATCHED, ("reload", STRAYS, 0)]),  # the first ends in a reload too
        (oddities.hook_on_the_model, [("reload", MOST, 0)] * 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_cannot_be_patched_is_reloaded_and_no_more(gpu, oddity, commits):
    outcome = gpu(cuda_defaults.sync, Case(SMALL | dict(num_experts=4, num_experts_per_tok=2), oddity=oddity), 2)
    assert (outcome.commits, outcome.differences, outcome.audit) == (commits, [[], []], None)


@pytest.mark.parametrize("route", ["survey", "scale", "moved scale", "fallen peak", "another block"])
def test_a_requantizing_patch_writes_nothing_that_it_made_of_a_damaged_mirror(gpu, route):
    case = Case(SMALL | dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=256))
    error, is_exact = gpu(cuda_defaults.with_damage, case, route)
    assert is_exact
    assert error is None if route == "another block" else "was found damaged" in error
