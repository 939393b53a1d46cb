"""How far rollouts are from the trainer's policy, for each precision of the server.

Each server samples from the plain softmax, and an FP32 trainer with the same weights scores its tokens. The estimate
of KL(rollout || trainer) is the mean of r - 1 - log r over tokens, where r is the trainer's probability over the
server's. Its standard error is taken over answers.
"""

import argparse
import contextlib
import json
import os

from ckptsync.bench.engines import vllm_environment

os.environ.update(vllm_environment())

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

import ckptsync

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


@torch.no_grad()
def log_ratios(llm, trainer, prompts, samples, tokens):
    """For each answer, the trainer's logprob of each token minus the server's."""
    sampling = [SamplingParams(n=samples, max_tokens=tokens, seed=100 * i, logprobs=0) for i in range(len(prompts))]
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    result = []
    for prompt, output in zip(prompts, outputs, strict=True):
        for answer in output.outputs:
            ids = list(answer.token_ids)
            logits = trainer(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids)).logits[0]
            served = torch.tensor([step[token].logprob for token, step in zip(ids, answer.logprobs, strict=True)])
            result.append(logits.log_softmax(-1)[range(len(ids)), ids] - served)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=2, help="answers to each of 16 questions")
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    trainer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    def encode(questions):
        chats = [[{"role": "user", "content": question}] for question in questions]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    def measure(name, llm):
        row = summary(log_ratios(llm, trainer, encode(QUESTIONS), args.samples, args.tokens))
        print(json.dumps({"server": name} | row), flush=True)

    with engine(model=args.model) as llm:
        measure("BF16", llm)
    with engine(**ckptsync.vllm_args(args.model)) as llm:
        measure("FP8 weights", llm)
    with engine(**ckptsync.vllm_args(args.model, kv_cache_dtype="fp8")) as llm:
        measure("FP8 weights and kv cache, scales of 1", llm)
        ckptsync.calibrate_kv(trainer)
        log_ratios(llm, trainer, encode(CALIBRATION), 1, args.tokens)  # as an earlier step would, on other prompts
        with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
            publisher.publish(trainer)
        measure("FP8 weights and kv cache, calibrated", llm)


if __name__ == "__main__":
    main()
