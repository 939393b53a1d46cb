"""Real vLLM on this platform, against transformers in float32."""

import contextlib

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs

from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support.engines import running, shut_down
from tests.support.formats import write_checkpoint
from tests.support.models import save_model, tensors_of

pytestmark = pytest.mark.more

PROMPTS = [list(range(3, 40)), [7, 8, 9], list(range(100, 170))]
RELAYOUT = "benchmarks.relayout_worker.RelayoutWorker"


def checkpoint_and_reference(tmp_path, kind, block, **model):
    """An FP8 checkpoint, and a model of the weights that it holds. UE8M0 scales survive requantization."""
    source, folder = save_model(tmp_path / "bf16", kind, **model), tmp_path / "fp8"
    quantize_checkpoint(source, folder, block=(block, block), scale="ue8m0")
    tensors = tensors_of(folder)
    for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
        scale, weight = tensors.pop(name), tensors[name := name.removesuffix("_scale_inv")]
        tensors[name] = weight.float() * torch.kron(scale, torch.ones(block, block))[: len(weight)]
    save_file(tensors, source / "model.safetensors")
    return folder, transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@contextlib.contextmanager
def engine(folder, **options):
    llm = LLM(str(folder), skip_tokenizer_init=True, max_model_len=128, **options)
    try:
        yield llm
    finally:
        shut_down(llm.llm_engine.engine_core)


def generate(llm, prompts=PROMPTS, **sampling):
    """Each sample's tokens, prompt included, and their logprobs."""
    params = SamplingParams(max_tokens=20, ignore_eos=True, seed=1, logprobs=0, prompt_logprobs=0, **sampling)
    samples = []
    for request in llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False):
        for output in request.outputs:
            tokens = [*request.prompt_token_ids, *output.token_ids]
            scored = zip(tokens[1:], request.prompt_logprobs[1:] + output.logprobs, strict=True)
            samples.append((tokens, [entry[token].logprob for token, entry in scored]))
    return samples


@torch.no_grad()
def all_logprobs(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def errors(samples, reference):
    return torch.cat(
        [
            (all_logprobs(reference, tokens)[range(len(logprobs)), tokens[1:]] - torch.tensor(logprobs)).abs()
            for tokens, logprobs in samples
        ]
    )


def shortfall(reference, tokens, rank):
    """How far the least likely generated token lies below the reference's token of that rank."""
    logprobs = all_logprobs(reference, tokens)[-20:]
    return (logprobs.topk(rank).values[:, -1] - logprobs[range(20), tokens[-20:]]).max()


def test_chunked_prefill_and_sampling_agree_with_transformers(tmp_path):
    folder, reference = checkpoint_and_reference(tmp_path, "transformers", 64, num_key_value_heads=2)
    with engine(folder, dtype="float16", max_num_batched_tokens=32, max_num_seqs=8) as llm:
        samples = generate(llm, n=2, top_k=5, top_p=0.9)
        alone = generate(llm, PROMPTS[-1:], n=2, top_k=5, top_p=0.9)
        ((greedy, _),) = generate(llm, PROMPTS[:1], temperature=0)
        ((biased, _),) = generate(llm, [[7]], allowed_token_ids=list(range(20)), logit_bias={3: 100})

    assert errors(samples, reference).max() < 0.02
    assert max(shortfall(reference, tokens, rank=5) for tokens, _ in samples) < 0.02
    assert samples[0][0] != samples[1][0]
    assert [tokens for tokens, _ in alone] == [tokens for tokens, _ in samples[-2:]]
    assert shortfall(reference, greedy, rank=1) < 0.02
    assert biased[1:] == [3] * 20


@pytest.mark.parametrize(
    ("kind", "block", "options"),
    [
        pytest.param("mla", 128, dict(worker_cls=RELAYOUT), id="mla-relayout"),
        pytest.param("moe", 32, dict(tensor_parallel_size=2), id="moe-tp2", marks=pytest.mark.long),
    ],
)
def test_experts_agree_with_transformers(tmp_path, kind, block, options):
    folder, reference = checkpoint_and_reference(tmp_path, kind, block)
    with engine(folder, dtype="float16", **options) as llm:
        # Rounding now and then sends a token to another expert, so the largest error says little.
        assert errors(generate(llm), reference).quantile(0.95) < 0.01


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "form"),
    [("moe", "ct-channel"), ("moe", "autofp8"), ("moe", "int4"), ("moe", "modelopt-nvfp4"), ("dense", "mxfp4")],
)
def test_other_formats_agree_with_transformers(tmp_path, kind, form):
    source = save_model(tmp_path / "bf16", kind)
    held = write_checkpoint(source, tmp_path / form, form)
    save_file(held, source / "model.safetensors")
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with running(model=str(tmp_path / form), skip_tokenizer_init=True, max_model_len=128) as llm:
        # The reference does not round activations.
        assert errors(generate(llm), reference).median() < (0.2 if "nvfp4" in form else 0.06)


def test_an_fp8_kv_cache_uses_each_layers_scales(tmp_path):
    # The last scale is so small that it clips its values to nothing.
    scales = {"0.self_attn.k": 0.02, "0.self_attn.v": 0.3, "1.self_attn.k": 0.05, "1.self_attn.v": 1e-9}
    extra = {f"model.layers.{name}_scale": torch.tensor(value) for name, value in scales.items()}
    folder, reference = checkpoint_and_reference(tmp_path, "dense", 128, extra=extra)
    with engine(folder, kv_cache_dtype="fp8") as llm:
        samples = generate(llm)

    assert errors(samples, reference).mean() > 0.15
    reference.model.layers[1].self_attn.v_proj.weight.data.zero_()
    assert errors(samples, reference).mean() < 0.05


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(speculative_config=dict(method="ngram", num_speculative_tokens=2)), "speculative decoding"),
        (dict(enable_lora=True), "LoRA (on routed experts|before)"),
        (dict(quantization="mxfp8"), "mxfp8 quantization"),
    ],
)
def test_what_cannot_run_is_refused_before_the_engine_starts(tmp_path, options, reason):
    arguments = EngineArgs(model=str(save_model(tmp_path, "moe")), skip_tokenizer_init=True, **options)
    with pytest.raises(NotImplementedError, match=reason):
        arguments.create_engine_config()
