"""How far rollouts are from the trainer's policy, for each precision of the server.

Each server samples from the plain softmax, and an FP32 trainer with the same weights scores its tokens, with and
without `match`. The estimate of KL(rollout || trainer) is the mean of r - 1 - log r over tokens, where r is
the trainer's probability over the server's. Its standard error is taken over answers.
"""

import argparse
import contextlib
import copy
import json
import os

from ckptsync.bench.engines import vllm_environment

os.environ.update(vllm_environment())

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

import ckptsync

# "+activations" has the CPU platform round them as a GPU does. "kv" is FP8 with an FP8 kv cache.
SERVERS = ["bf16", "fp8", "fp8+activations", "mxfp8", "mxfp8+activations", "int4", "nvfp4", "mxfp4", "kv"]
TOPICS = ["tides", "compound interest", "vaccines", "sorting algorithms", "the Roman Empire", "bread", "chess", "bees"]
QUESTIONS = [form.format(topic) for form in ("Explain {} to a child.", "Write a story about {}.") for topic in TOPICS]
CALIBRATION = ["What is 17 times 24? Show your work.", "Write a Python function that reverses a list.", "Plan a trip."]


@contextlib.contextmanager
def engine(**args):
    llm = LLM(**args, max_model_len=256, generation_config="vllm", gpu_memory_utilization=0.3)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


@contextlib.contextmanager
def attached(llm):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
        yield publisher


def sample(llm, prompts, samples, tokens):
    sampling = [SamplingParams(n=samples, max_tokens=tokens, seed=100 * i, logprobs=0) for i in range(len(prompts))]
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


@torch.no_grad()
def log_ratios(trainer, outputs):
    """For each answer, the trainer's logprob of each token minus the server's."""
    result = []
    for output in outputs:
        answers = [list(answer.token_ids) for answer in output.outputs]
        longest = max(map(len, answers))
        rows = [output.prompt_token_ids + ids[:-1] + [0] * (longest - len(ids)) for ids in answers]
        logprobs = trainer(torch.tensor(rows), logits_to_keep=longest).logits.log_softmax(-1)
        for ids, answer, own in zip(answers, output.outputs, logprobs, strict=True):
            served = torch.tensor([step[token].logprob for token, step in zip(ids, answer.logprobs, strict=True)])
            result.append(own[range(len(ids)), ids] - served)
    return result


def summary(ratios):
    sums = torch.stack([(ratio.expm1() - ratio).sum() for ratio in ratios])
    lengths, every = torch.tensor([len(ratio) for ratio in ratios]), torch.cat(ratios)
    kl = sums.sum() / lengths.sum()
    return {
        "tokens": len(every),
        "kl": kl.item(),
        "standard error": ((sums - kl * lengths).std() * len(sums) ** 0.5 / lengths.sum()).item(),
        "mean logprob gap": every.abs().mean().item(),
        "largest gap": every.abs().max().item(),
    }


@torch.no_grad()
def dequantized(matched):
    """A plain model with the weights that this one computes with."""
    plain = copy.deepcopy(matched)
    for own, layer in zip(plain.get_decoder().modules(), matched.get_decoder().modules(), strict=True):
        if isinstance(layer, torch.nn.Linear):
            own.weight.copy_((layer(torch.eye(layer.in_features)) - layer(torch.zeros(1, layer.in_features))).T)
    return plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=2, help="answers to each of 16 questions")
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--dtype", default="bfloat16", help="of the servers' arithmetic")
    parser.add_argument("--control", action="store_true", help="also serve each format's weights, dequantized")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    trainer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    def encode(questions):
        chats = [[{"role": "user", "content": question}] for question in questions]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    def report(server, how, outputs):
        print(json.dumps({"server": server, "trainer": how} | summary(log_ratios(trainer, outputs))), flush=True)

    def roll_out(llm):
        return sample(llm, encode(QUESTIONS), args.samples, args.tokens)

    def measure_format(server):
        format, _, rounds = server.partition("+")
        settings = {"additional_config": {"round_activations": True}} if rounds else {}
        settings["dtype"] = args.dtype
        with engine(**ckptsync.vllm_args(args.model, format=format, **settings)) as llm, attached(llm) as publisher:
            report(server, "plain", outputs := roll_out(llm))
            if format == "bf16":
                return
            with publisher.match(trainer):
                report(server, "matched weights", outputs)
                served = dequantized(trainer) if args.control else None
            with publisher.match(trainer, activations=True) as match:
                if match.rounded_inputs:
                    report(server, "matched weights and activations", outputs)
        if served:
            unquantized = ckptsync.vllm_args(args.model, format="bf16", dtype=args.dtype)
            with engine(**unquantized) as llm, attached(llm) as publisher:
                publisher.publish(served)
                ratios = log_ratios(served, roll_out(llm))
            print(json.dumps({"server": f"{server}, dequantized", "trainer": "plain"} | summary(ratios)), flush=True)

    def measure_kv_cache():
        with engine(**ckptsync.vllm_args(args.model, kv_cache_dtype="fp8")) as llm:
            report("fp8, with an FP8 kv cache under scales of 1", "plain", roll_out(llm))
            ckptsync.calibrate_kv(trainer)
            log_ratios(trainer, sample(llm, encode(CALIBRATION), 1, args.tokens))  # as an earlier step would
            with attached(llm) as publisher:
                publisher.publish(trainer)
            report("fp8, with a calibrated FP8 kv cache", "plain", roll_out(llm))

    for server in args.servers:
        if server == "kv":
            measure_kv_cache()
        else:
            measure_format(server)


if __name__ == "__main__":
    main()
