"""Each kind of layer in a model that has it, against transformers. Float32 leaves no room for a wrong formula."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vllm import SamplingParams

from ckptsync.checkpoint.names import nested_towers
from ckptsync.selftest.engine import greedy, logprobs_of
from ckptsync.vllm_release import installed_release
from tests.models import hybrids, processors
from tests.models.families import TEXT, Family, make_model, save
from tests.support.engines import ENGINE, PROMPT, running
from tests.support.models import tensors_of

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(installed_release() in ("0.34", "0.35"), reason="these have run only on 0.36"),
]

EXACT = dict(dtype="float32", max_num_batched_tokens=72)
BOUND = 1e-3
WINDOWS = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"])
GEMMA4 = dict(
    num_hidden_layers=4,
    layer_types=WINDOWS["layer_types"] * 2,
    num_kv_shared_layers=2,
    global_head_dim=256,
    hidden_size_per_layer_input=0,
    enable_moe_block=True,
    num_experts=4,
    top_k_experts=2,
    moe_intermediate_size=128,
)
LLAMA4 = dict(num_local_experts=4, intermediate_size_mlp=256, attention_chunk_size=32, no_rope_layers=[1, 0])
FAMILIES = {
    "soft-caps": Family("gemma2", TEXT | WINDOWS | dict(attn_logit_softcapping=0.1)),
    "shared-cache-and-gelu-experts": Family("gemma4_text", TEXT | WINDOWS | GEMMA4),
    "chunks-and-weighted-inputs": Family("llama4_text", TEXT | LLAMA4),
    "sinks-and-biases": Family("gpt_oss", TEXT | WINDOWS | dict(num_local_experts=4, num_experts_per_tok=2)),
    "mamba": hybrids.NEMOTRON_H,
}


def scored(llm, prompts):
    """Each request's tokens, prompt included, and the logprobs of all but the first."""
    sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    sampling.logit_bias = dict.fromkeys(range(500, 512), -100)  # no image marks
    for request in llm.generate(prompts, sampling, use_tqdm=False):
        [output] = request.outputs
        tokens = [*request.prompt_token_ids, *output.token_ids]
        steps = zip(tokens[1:], request.prompt_logprobs[1:] + output.logprobs, strict=True)
        yield torch.tensor([tokens]), torch.tensor([step[token].logprob for token, step in steps])


def reference(family, folder):
    """Saves the model too."""
    model = make_model(family, 0)
    save(family, model, folder)
    return type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def errors(model, tokens, logprobs, **inputs):
    expected = model(input_ids=tokens, use_cache=False, **inputs).logits[0, :-1].log_softmax(-1)
    return (expected.gather(1, tokens[0, 1:, None])[:, 0] - logprobs).abs()


@pytest.mark.parametrize("name", FAMILIES)
def test_chunked_prompts_and_decoding_agree_with_transformers(tmp_path, name):
    model = reference(FAMILIES[name], tmp_path)
    with running(model=str(tmp_path), **ENGINE | EXACT) as llm:
        samples = list(scored(llm, [{"prompt_token_ids": PROMPT[start:]} for start in (0, 140, 77)]))
    assert max(errors(model, *sample).max() for sample in samples) < BOUND


def test_a_prompt_goes_on_from_a_cached_mamba_state(tmp_path):
    reference(hybrids.NEMOTRON_H, tmp_path)
    with running(model=str(tmp_path), **ENGINE | dict(dtype="float32")) as llm:
        first, again = (llm.generate({"prompt_token_ids": PROMPT}, greedy(4), use_tqdm=False)[0] for _ in range(2))
    assert first.num_cached_tokens == 0 < again.num_cached_tokens
    torch.testing.assert_close(logprobs_of(again), logprobs_of(first), rtol=0, atol=1e-5)


def test_an_image_gets_its_rotary_positions(tmp_path):
    rope = hybrids.ROPE | dict(partial_rotary_factor=1.0, mrope_section=[24, 20, 20])
    family = hybrids.seeing("qwen3_vl", TEXT, (), rope, deepstack_visual_indexes=[0])
    model = reference(family, tmp_path)
    pixels = transformers.AutoProcessor.from_pretrained(tmp_path).image_processor(hybrids.image(), return_tensors="pt")
    with running(model=str(tmp_path), **ENGINE | family.args | EXACT) as llm:
        text, (tokens, logprobs) = scored(llm, [{"prompt_token_ids": PROMPT[:30]}, hybrids.image_prompt()])
    assert errors(model, *text).max() < BOUND
    kinds = (tokens == hybrids.MARK_IDS["image"]).int()
    assert errors(model, tokens, logprobs, mm_token_type_ids=kinds, **pixels).max() < BOUND


def finish_gemma(folder):
    """Names the tower's tensors as releases do, and adds a processor."""
    tensors = tensors_of(folder)
    nested = nested_towers(tensors, transformers.AutoConfig.from_pretrained(folder).to_dict())
    save_file({nested.get(name, name): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    processors.save_gemma_3(folder)


def test_the_tokens_of_an_image_see_each_other(tmp_path):
    vision = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    settings = dict(
        text_config=TEXT | WINDOWS | dict(sliding_window=24),
        vision_config=vision | dict(image_size=processors.SIDE, patch_size=7, vision_use_head=False),
        mm_tokens_per_image=16,
        boi_token_index=500,
        eoi_token_index=501,
        image_token_index=502,
    )
    model = reference(Family("gemma3", settings, finish=finish_gemma), tmp_path)
    pixels = transformers.AutoProcessor.from_pretrained(tmp_path).image_processor(hybrids.image(), return_tensors="pt")
    prompt = {"prompt_token_ids": [*PROMPT[:30], 500, *PROMPT[30:50]], "multi_modal_data": {"image": hybrids.image()}}
    with running(model=str(tmp_path), **ENGINE | EXACT | dict(skip_tokenizer_init=False)) as llm:
        [(tokens, logprobs)] = scored(llm, [prompt])
    inputs = dict(pixel_values=pixels["pixel_values"])
    assert errors(model, tokens, logprobs, token_type_ids=(tokens == 502).int(), **inputs).max() < BOUND
    assert errors(model, tokens, logprobs, token_type_ids=torch.zeros_like(tokens), **inputs).max() > 10 * BOUND
