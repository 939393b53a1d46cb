"""`match` against real engines: they say what their kernels do, and a matched trainer gives their logprobs."""

import contextlib

import pytest
import torch

import ckptsync
from ckptsync.formats.choices import GROUPED
from tests.support.engines import ENGINE, running
from tests.support.models import make_model, save_model

PROMPT = list(range(3, 131))
pytestmark = pytest.mark.long


@contextlib.contextmanager
def serving(folder, kind, **args):
    save_model(folder, kind, num_hidden_layers=1)
    with running(**ckptsync.vllm_args(folder, **ENGINE | args)) as llm:
        with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
            publisher.publish(model := make_model(kind, 1, torch.float32, num_hidden_layers=1))
            yield llm, publisher, model


@torch.no_grad()
def gap(llm, model):
    """The median, since rounding may send a few tokens to other experts."""
    from vllm import SamplingParams

    [output] = llm.generate(
        {"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
    )
    served = [step[token].logprob for token, step in zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)]
    own = model(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(-1)[range(len(served)), PROMPT[1:]]
    return (own - torch.tensor(served)).abs().median().item()


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("tied", {}),
        ("moe", dict(tensor_parallel_size=2)),
        ("moe", dict(quantization="fp8_per_tensor")),
        *(("moe", dict(format=name)) for name in GROUPED),
    ],
    ids=["fp8", "fp8-moe-tp2", "one-scale-for-fused-layers", *GROUPED],
)
def test_matching_closes_most_of_the_gap(tmp_path, kind, args):
    with serving(tmp_path, kind, **args) as (llm, publisher, model):
        plain = gap(llm, model)
        assert publisher.match(model, activations=True).rounded_inputs == ()
        assert gap(llm, model) < plain / 3


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@torch.no_grad()
def test_a_layer_rounds_its_inputs_as_the_engines_does(tmp_path, format):
    """Of a whole model the logprobs would not show it, since the least noise changes what the next layer rounds."""
    args = dict(additional_config={"round_activations": True}, worker_extension_cls="tests.support.layers.Layers")
    x = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    with serving(tmp_path, "moe", format=format, **args) as (llm, publisher, model):
        for name in ("model.layers.0.self_attn.o_proj", "model.layers.0.mlp"):
            [served] = llm.collective_rpc("run_layer", args=(name, x.tolist()))
            errors = []
            for activations in (False, True):
                with publisher.match(model, activations=activations) as match:
                    assert len(match.rounded_inputs) == 6 * activations
                    errors.append((model.get_submodule(name)(x[None])[0] - torch.tensor(served)).abs().median())
            assert errors[1] < errors[0] / 5, name
