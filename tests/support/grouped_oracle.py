"""The oracle for the grouped formats. vLLM picks its platform once a process, so for a GPU this is a program."""

import sys
from pathlib import Path

import torch

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.stacks import find_stacks, split
from tests.support.engines import Setup, assert_same, observe, running
from tests.support.grouped import assert_is_their_checkpoint
from tests.support.models import save_model, tensors_of


def observed(llm):
    """Without activation scales, vLLM leaves those of NVFP4 experts as it allocated them, and does not read them."""
    seen = observe(llm)
    for rank in seen.contents:
        for name in [name for name in rank if ".experts." in name and "input_" in name]:
            del rank[name]
    return seen


def cold_start(source, format, args):
    quantize_checkpoint(source, folder := source.with_name(f"{source.name}-{format}"), format=format)
    state = tensors_of(source)
    assert_is_their_checkpoint(tensors_of(folder), dict(split(state.items(), find_stacks(state))), format)
    with running(model=str(folder), **args) as llm:  # no setting of ckptsync's
        return observed(llm)


def assert_a_lone_trainer_gives_a_cold_start(folder, format, setup, device="cpu"):
    dtype = getattr(torch, setup.dtype)
    start, other = (save_model(folder / str(seed), setup.kind, seed, dtype=dtype) for seed in (0, 1))
    with running(**ckptsync.vllm_args(start, format=format, **setup.args)) as llm:
        addresses, first = llm.collective_rpc("addresses"), observed(llm)
        with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
            for source in (other, start):
                before = observed(llm)
                publisher.publish({name: tensor.to(device) for name, tensor in tensors_of(source).items()})
        assert_same(observed(llm), first)
        assert llm.collective_rpc("addresses") == addresses
    assert before.logprobs != first.logprobs
    assert_same(before, cold_start(other, format, setup.args))


if __name__ == "__main__":
    format, kind, folder = sys.argv[1:]
    assert_a_lone_trainer_gives_a_cold_start(Path(folder), format, Setup(kind, graphs=True), "cuda")
