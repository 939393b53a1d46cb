"""The whole check of one family of models, on a tiny random one. It starts two engines, on any platform."""

import copy
import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import transformers

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support.engines import ENGINE, PROMPT, assert_same, observe, running

# Heads and widths suit every kernel, also when two ranks share each layer.
TEXT = dict(
    vocab_size=512,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=128,
    max_position_embeddings=1024,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
TOWERS = re.compile("vis(ual|ion)|multi_modal|audio")  # they stay unquantized, and text does not reach them
MARGIN = 1.5  # the engine must be this many times nearer to transformers than any damaged model is


class Family(NamedTuple):
    model_type: str
    settings: Mapping  # of the transformers config
    in_fp8: tuple[str, ...] = ()  # ends of the names of live tensors that must be FP8, in every layer that has them
    args: Mapping = {}  # of the engine
    finish: Callable = lambda folder: None  # adds to a saved model, such as a processor
    gains: Mapping[str, float] = {}  # factors for the tensors whose names end so, where random ones are too sensitive
    has_ue8m0: bool = True  # whether its format has such scales


class Outcome(NamedTuple):
    error: float  # of the engine's logprobs against transformers'
    least_damage: float  # what the least harmful misplaced matrix does to transformers' own


def make_model(family, seed):
    """Every tensor depends on the seed. Vectors stay near their initial values, since families differ in those."""
    config = transformers.AutoConfig.for_model(family.model_type, **copy.deepcopy(dict(family.settings)))
    sees = "vision_config" in family.settings
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = kind.from_config(config, dtype=torch.bfloat16)
        for tensor in _floats(model):
            tensor.copy_(0.05 * torch.randn(tensor.shape) + (tensor if tensor.dim() < 2 else 0))
    for ending, gain in family.gains.items():
        for name, tensor in model.state_dict().items():
            tensor *= gain if name.endswith(ending) else 1
    return model.eval()


def _floats(model):
    """Tied tensors come once."""
    state = model.state_dict().values()
    return list({tensor.data_ptr(): tensor for tensor in state if tensor.is_floating_point()}.values())


def stepped(model):
    """A copy in which a few values of every tensor differ, and the scale of a block in every fourth matrix."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(2)
    for number, tensor in enumerate(_floats(model)):
        flat = tensor.view(-1)
        chosen = torch.randint(len(flat), (1 + len(flat) // 500,), generator=generator)
        flat[chosen] *= -1 if tensor.dim() > 1 else 1.125
        if tensor.dim() > 1 and number % 4 == 0:
            flat[flat.abs().argmax()] *= 1.01
    return model


def save(family, model, folder):
    model.save_pretrained(folder)
    family.finish(folder)
    return folder


def check_family(family, folder, *, device="cpu", also=lambda llm: None, **args):
    """Holds a live engine to a cold start, after a patch and after a reload, and to transformers' logprobs.

    `device` is the trainer's, and `args` are the engines'. `also` observes more of an engine, such as its answer to
    an image, and must give the same of both. It is called on the earlier versions too, which fills any cache.
    """
    args = ENGINE | dict(family.args) | args
    first, near = make_model(family, 0), make_model(family, 1)
    last = stepped(near)
    start = save(family, first, folder / "first")
    # A GPU's kernels differ in the scales that they want, but all take UE8M0 from a checkpoint that has it.
    scale = "float" if os.environ.get("CKPTSYNC_CPU") == "1" or not family.has_ue8m0 else "ue8m0"
    quantize_checkpoint(save(family, last, folder / "last"), folder / "last-fp8", scale=scale)
    if scale == "ue8m0":
        quantize_checkpoint(start, folder / "first-fp8", scale=scale)
        start = folder / "first-fp8"

    with running(model=str(folder / "last-fp8"), **args) as llm:  # no setting of ckptsync's
        cold, cold_also, logprobs = observe(llm), also(llm), served_logprobs(llm)
    _assert_in_fp8(cold, family.in_fp8)

    def publish(model):
        report = publisher.publish(model.to(device))
        assert llm.collective_rpc("addresses") == addresses
        return report, observe(llm), also(llm)

    with running(**ckptsync.vllm_args(start, **args)) as llm:
        at_start, addresses = observe(llm), llm.collective_rpc("addresses")
        assert at_start.logprobs != cold.logprobs
        for commit, before in [("patch", near), ("reload", first)]:
            with (
                ckptsync.Publisher("tcp://127.0.0.1:0", encoding="delta") as publisher,
                ckptsync.attach(llm, publisher.address, commit="auto" if commit == "patch" else commit),
            ):
                _, earlier, _ = publish(before)
                assert earlier.contents != cold.contents
                if before is first:
                    assert_same(earlier, at_start)
                report, live, live_also = publish(last)
                assert report.commit == commit, report.commit_reason
                assert_same(live, cold)
                assert live_also == cold_also
    return assert_close_to_transformers(logprobs, last)


def _assert_in_fp8(observation, endings):
    for ending in endings:
        held = {name: value for name, value in observation.contents[0].items() if name.endswith(ending)}
        held = {name: value for name, value in held.items() if not TOWERS.search(name)}
        assert held, f"The engine has no {ending}."
        unquantized = [name for name, value in held.items() if "float8_e4m3fn" not in value]
        assert not unquantized, f"The engine holds {unquantized} unquantized."


def served_logprobs(llm):
    """Of each token of the prompt but the first."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    steps = llm.generate([{"prompt_token_ids": PROMPT}], sampling, use_tqdm=False)[0].prompt_logprobs
    llm.reset_prefix_cache()
    return torch.tensor([step[token].logprob for token, step in zip(PROMPT[1:], steps[1:], strict=True)])


def _own_logprobs(model):
    tokens = torch.tensor([PROMPT])
    logits = model(input_ids=tokens, use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]


def _distance(one, other):
    """The median, since rounding alone sends a few tokens to other experts."""
    return float((one - other).abs().median())


@torch.no_grad()
def assert_close_to_transformers(logprobs, model):
    """The bound comes from the model: each large matrix in turn has the halves of its rows swapped.

    A tensor that is misplaced, the wrong way round or without its scales does at least as much harm as that.
    """
    model = copy.deepcopy(model).to("cpu", torch.float32)
    expected, damages = _own_logprobs(model), {}
    for name, weight in model.named_parameters():
        is_large = weight.dim() > 1 and min(weight.shape[-2:]) >= 128
        if is_large and not TOWERS.search(name) and not re.search(r"experts\.\d", name):
            intact = weight.clone()
            weight.copy_(intact.roll(weight.shape[-2] // 2, -2))
            damages[name] = _distance(_own_logprobs(model), expected)
            weight.copy_(intact)
    least = min(damages, key=damages.get)
    outcome = Outcome(_distance(logprobs, expected), damages[least])
    assert MARGIN * outcome.error < outcome.least_damage, f"{outcome}, the damage being to {least}"
    return outcome
