"""TRL's GRPOTrainer with rollouts from a live FP8 vLLM, on the task of grpo_fp8.py.

python examples/trl_grpo.py --out out/trl
python examples/trl_grpo.py --out out/lora --lora
python examples/trl_grpo.py --out out/colocated --colocate
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/trl_grpo.py --out out/ranks --colocate
"""

import argparse
import contextlib
import os
import random
import statistics
from pathlib import Path

# These are read on import. By default torch's threads spin so long that one busy core slows a step fivefold.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
# Nothing leaves this machine.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch
from datasets import Dataset
from grpo_fp8 import dither, encode, fp8_server, make_question, positive, recording, score
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig

import ckptsync
from ckptsync.integrations.trl import GRPOTrainer

PROMPTS, GROUP, MAX_TOKENS = 2, 8, 6  # Questions a step in each process, answers a question, tokens an answer.


class Rows(TrainerCallback):
    """Scores the answers, and turns TRL's log of each step into a row of metrics."""

    def __init__(self):
        self.add, self.trainer, self.shown = None, None, {}

    def f1(self, completions, question, answer, **_):
        self.shown = {"question": question[0], "answer": answer[0], "sample": statistics.mode(completions[:GROUP])}
        return list(map(score, completions, answer))

    def on_log(self, args, state, control, logs, **_):
        if not self.add or "reward" not in logs:  # The run's summary has none.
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
        self.add(row | self.shown)


def make_dataset(tokenizer, size, rng):
    pairs = [make_question(rng) for _ in range(size)]
    rows = [{"prompt": tokenizer.decode(encode(tokenizer, q)), "question": q, "answer": a} for q, a in pairs]
    return Dataset.from_list(rows)


def train(args, publisher, **vllm_settings):
    """Returns the trainer, once it has trained."""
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
        **vllm_settings,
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
    rows = Rows()
    rows.trainer = trainer = GRPOTrainer(
        model,
        reward_funcs=rows.f1,
        args=config,
        train_dataset=make_dataset(tokenizer, args.steps * PROMPTS * config.world_size, random.Random(args.seed)),
        processing_class=tokenizer,
        peft_config=lora,
        callbacks=[rows],
        publisher=publisher,
        match=args.match,
    )
    trainer.remove_callback(PrinterCallback)
    with recording(args.out) if trainer.is_world_process_zero() else contextlib.nullcontext() as rows.add:
        trainer.train()
    return trainer


def train_with_server(args):
    print(f"Starting the server, which takes about a minute. Its log is {args.out / 'server.log'}.", flush=True)
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        fp8_server(args.model, publisher, args.out / "server.log") as client,
    ):
        publisher.wait_for(1, timeout=900)  # The server measures the GPU before the trainer takes its part.
        return train(args, publisher, vllm_mode="server", vllm_server_base_url=str(client.base_url))


def train_colocated(args):
    """Each process has its engine, or its part of one. The engine sleeps while the trainer needs the memory."""
    return train(
        args,
        publisher=None,
        vllm_mode="colocate",
        vllm_tensor_parallel_size=args.tp,
        vllm_enable_sleep_mode=True,
        vllm_max_model_length=256,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a BF16 chat model")
    parser.add_argument("--steps", type=positive, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/trl"), help="folder for metrics, plot and log")
    parser.add_argument("--lora", action="store_true", help="train an adapter, which needs peft")
    parser.add_argument("--match", action="store_true", help="compute with the weights that vLLM holds")
    parser.add_argument("--colocate", action="store_true", help="run vLLM in the trainer's processes")
    parser.add_argument(
        "--tp",
        type=positive,
        default=1,
        help="with --colocate: how many processes share an engine. It must divide the heads (9 by default)",
    )
    args = parser.parse_args()
    if not args.colocate and (args.tp > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        parser.error("--tp and torchrun need --colocate")
    args.out.mkdir(parents=True, exist_ok=True)
    return train_colocated(args) if args.colocate else train_with_server(args)


if __name__ == "__main__":
    main()
