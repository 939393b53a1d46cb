"""TRL's GRPOTrainer with rollouts from a live FP8 vLLM server, on the task of grpo_fp8.py.

python examples/trl_grpo.py --out out/trl
python examples/trl_grpo.py --out out/lora --lora
"""

import argparse
import os
import queue
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Both are read on import. By default torch's threads spin so long that one busy core slows a step fivefold.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
from datasets import Dataset
from grpo_fp8 import dither, encode, fp8_server, make_question, positive, record, score
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig

import ckptsync
from ckptsync.integrations.trl import GRPOTrainer

PROMPTS, GROUP, MAX_TOKENS = 2, 8, 6  # Questions a step, answers a question, tokens an answer.


class Rows(TrainerCallback):
    """Scores the answers, and turns TRL's log of each step into a row of metrics."""

    def __init__(self, emit):
        self.emit, self.trainer, self.shown = emit, None, {}

    def f1(self, completions, question, answer, **_):
        self.shown = {"question": question[0], "answer": answer[0], "sample": statistics.mode(completions[:GROUP])}
        return list(map(score, completions, answer))

    def on_log(self, args, state, control, logs, **_):
        if "reward" not in logs:  # the run's summary
            return
        sync = self.trainer.last_sync  # The one before this step's rollouts, whose every token carried its version.
        row = {
            "step": state.global_step - 1,
            "reward": logs["reward"],
            "rollout_version": int(sync.version.partition("-")[0]),
            "wire_bytes": sync.wire_bytes,
            "pause_s": sync.pause_s,
            "sync_s": sync.total_s,
            "commit": sync.commit,
            "logprob_gap": logs["sampling/sampling_logp_difference/mean"],
        }
        self.emit(row | self.shown)


def make_dataset(tokenizer, size, rng):
    pairs = [make_question(rng) for _ in range(size)]
    rows = [{"prompt": tokenizer.decode(encode(tokenizer, q)), "question": q, "answer": a} for q, a in pairs]
    return Dataset.from_list(rows)


def train(args, publisher, url, emit):
    """Passes each step's row to `emit`, and returns the trained model."""
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    dither(model)
    lora = None
    if args.lora:
        from peft import LoraConfig

        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")

    config = GRPOConfig(
        output_dir=str(args.out),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        vllm_importance_sampling_mode="token_truncate",
        max_steps=args.steps,
        seed=args.seed,
        learning_rate=2e-4 if args.lora else 1e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=MAX_TOKENS,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    rows = Rows(emit)
    publisher.wait_for(1, timeout=900)  # The server measures the GPU before the trainer takes its part.
    rows.trainer = trainer = GRPOTrainer(
        model,
        reward_funcs=rows.f1,
        args=config,
        train_dataset=make_dataset(tokenizer, args.steps * PROMPTS, random.Random(args.seed)),
        processing_class=tokenizer,
        peft_config=lora,
        callbacks=[rows],
        publisher=publisher,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer.model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a BF16 chat model")
    parser.add_argument("--steps", type=positive, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/trl"), help="folder for metrics, plot and log")
    parser.add_argument("--lora", action="store_true", help="train an adapter, which needs peft")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"Starting the server, which takes about a minute. Its log is {args.out / 'server.log'}.", flush=True)

    rows = queue.SimpleQueue()
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        fp8_server(args.model, publisher, args.out / "server.log") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        recorded = pool.submit(record, iter(rows.get, None), args.out)  # It pulls rows, and TRL pushes them.
        try:
            model = train(args, publisher, str(client.base_url), rows.put)
        finally:
            rows.put(None)
        recorded.result()
    return model


if __name__ == "__main__":
    main()
