"""LoRA merged into FP8 weights, against LoRA in vLLM's own slot.

`follow` trains an adapter on one text, over an FP32 base. After each step it prints how far that text's log-likelihood,
as a mean over its tokens, has moved in the trainer and in each server. `cost` times a step of one and the same adapter
on bases of several sizes.
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time

from ckptsync.bench.engines import vllm_environment

os.environ.update(vllm_environment())

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config
from vllm import LLM, SamplingParams

import ckptsync

TEXT = (
    "The lighthouse keeper of Varn wrote down the weather twice a day, and on Sundays she counted the seals. In the "
    "winter of the long fog, the supply boat brought forty jars of plums in place of lamp oil, so she burned the "
    "furniture and sent her apologies to the ministry."
)
SERVERS = {"merged": {}, "slot": {"enable_lora": True}}


@contextlib.contextmanager
def served(model, **args):
    llm = LLM(**ckptsync.vllm_args(model, max_model_len=256, kv_cache_memory_bytes=64 << 20, **args))
    try:
        with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
            yield llm, publisher
    finally:
        llm.llm_engine.engine_core.shutdown()


def server_likelihood(llm, tokens):
    [output] = llm.generate(
        [{"prompt_token_ids": tokens}], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
    )
    return statistics.mean(
        step[token].logprob for token, step in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    )


def moves(name, tokens, servers, lr, steps):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr, weight_decay=0)
    batch, start = torch.tensor([tokens]), None
    for _ in range(steps + 1):
        loss = model(batch, labels=batch).loss
        now = {"trainer": -loss.item()}
        for kind, (llm, publisher) in servers.items():
            publisher.publish(model)
            now[kind] = server_likelihood(llm, tokens)
        start = start or now
        yield {kind: round(now[kind] - start[kind], 4) for kind in now}
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def follow(args):
    tokens = AutoTokenizer.from_pretrained(args.model)(TEXT).input_ids
    kinds = SERVERS | {"slot, FP16": SERVERS["slot"] | {"dtype": "float16"}}
    with contextlib.ExitStack() as stack:
        servers = {kind: stack.enter_context(served(args.model, **own)) for kind, own in kinds.items()}
        for lr in args.lr:
            for step, row in enumerate(moves(args.model, tokens, servers, lr, args.steps)):
                print(json.dumps({"lr": lr, "step": step} | row), flush=True)


def timed_step(publisher, model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 1e-4 * torch.randn_like(parameter)
    started = time.process_time()
    report = publisher.publish(model)
    return {
        "trainer CPU ms": 1e3 * (time.process_time() - started),
        "sync ms": 1e3 * report.total_s,
        "pause ms": 1e3 * report.pause_s,
        "MB": report.wire_bytes / 1e6,
    }


def cost(args):
    """Only the MLP grows, and the adapter is on the attention."""
    for width in args.widths:
        sizes = dict(hidden_size=1024, num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=8)
        config = Qwen3Config(vocab_size=1024, intermediate_size=width, architectures=["Qwen3ForCausalLM"], **sizes)
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        row = {"base, millions": round(base.num_parameters() / 1e6)}
        model = peft.get_peft_model(
            base, peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        )
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            for name, own in SERVERS.items():
                own = own and own | {"lora_target_modules": ["qkv_proj", "o_proj"]}
                with served(folder, load_format="dummy", skip_tokenizer_init=True, **own) as (_, publisher):
                    steps = [timed_step(publisher, model) for _ in range(3 + args.steps)][3:]
                medians = {key: round(statistics.median(step[key] for step in steps), 2) for key in steps[0]}
                print(json.dumps(row | {"server": name} | medians), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["follow", "cost"])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for follow")
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-4, 1e-4], help="for follow")
    parser.add_argument("--widths", type=int, nargs="+", default=[2048, 8192, 32768], help="of the MLP, for cost")
    args = parser.parse_args()
    {"follow": follow, "cost": cost}[args.what](args)


if __name__ == "__main__":
    main()
