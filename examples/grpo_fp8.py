"""GRPO with rollouts from a live FP8 vLLM server, which ckptsync updates after every optimizer step.

    python examples/grpo_fp8.py --out out/grpo
    python examples/grpo_fp8.py --out out/control --no-sync
    python examples/grpo_fp8.py --out out/unmatched --no-match
    python examples/grpo_fp8.py --out out/async --staleness 1
    python examples/grpo_fp8.py --out out/stored --store out/versions

The model learns to answer a question about a short text. The reward is SQuAD's word-level F1 score.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

# Torch reads this on import. By default its threads spin so long that one busy core slows a step fivefold.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")

import httpx
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptsync
from ckptsync.platforms import uses_cpu_platform

PROMPTS, GROUP, MAX_TOKENS = 4, 8, 6  # Questions a step, answers a question, tokens an answer.
LEARNING_RATE = 1e-5
RATIO_CAP = 2.0
NAMES = ["Anna", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"]
CITIES = ["Paris", "Rome", "Tokyo", "Cairo", "Berlin", "Madrid", "Boston", "Sydney", "Dublin", "Vienna"]

LEGEND = """\
version     of the weights that wrote this step's rollouts
wire bytes  sent to the server in this step's sync
pause s     how long the server stood still to take them
gap         between the trainer's and the server's logprobs
sample      the model's commonest reply to the step's first question, beside the right answer"""
HEADER = "step  reward           version  wire bytes  pause s    gap  answer  sample"
ROW = (
    "{step:4}  {reward:.2f} {bar:10}  {rollout_version:7}  {wire_bytes:10,}  {pause_s:7.3f}  "
    "{logprob_gap:.3f}  {answer:6}  {sample!r}"
)
PLOTS = {
    "reward": "Mean reward",
    "logprob_gap": "Trainer/rollout logprob gap",
    "wire_bytes": "Bytes on the wire",
    "pause_s": "Server pause (s)",
}


def make_question(rng):
    """A short text with a question, and the city that answers it."""
    homes = dict(zip(rng.sample(NAMES, 3), rng.sample(CITIES, 3), strict=True))
    name = rng.choice(list(homes))
    facts = " ".join(f"{person} lives in {city}." for person, city in homes.items())
    return f"{facts} Where does {name} live?", homes[name]


def score(completion, answer):
    """F1 against a one-word answer: 1 for that word alone, 0 without it, and in between with other words."""
    words = re.findall(r"\w+", completion.lower())
    return 2 / (len(words) + 1) if answer.lower() in words else 0.0


def encode(tokenizer, question):
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": question},
        {"role": "assistant", "content": "In one word:"},
    ]
    return tokenizer.apply_chat_template(chat, continue_final_message=True, return_dict=False)


def padded(rows, device, side="right"):
    """The rows as one tensor, and the mask of its real entries."""
    rows = [torch.tensor(row, device=device) for row in rows]
    masks = [torch.ones_like(row, dtype=torch.bool) for row in rows]
    return (torch.nn.utils.rnn.pad_sequence(x, batch_first=True, padding_side=side) for x in (rows, masks))


@torch.no_grad()
def dither(model):
    """Moves each FP32 weight to a random point among those that round to its BF16 value.

    Fresh from a BF16 checkpoint, all sit exactly in the middle, where rounding for the server undoes a short
    run's small updates. Once they are spread out, rounding keeps each update on average. A matched trainer needs
    this too, since it computes with the rounded weights.
    """
    for weight in model.parameters():
        mantissa, exponent = weight.frexp()
        weight.copy_((mantissa + mantissa.sign() * (torch.rand_like(weight) - 0.5) / 256).ldexp(exponent))


def trainer_logprobs(model, prompts, tokens):
    """The logprobs of the sampled tokens. A prompt and all its answers share a row, so it runs only once."""
    prompt, real = padded(prompts, model.device, side="left")
    answers = torch.cat([prompt[:, -1:].repeat_interleave(GROUP, 0), tokens[:, :-1]], 1).view(PROMPTS, -1)
    shared, length = prompt.shape[1] - 1, tokens.shape[1]
    with model.device:
        positions = torch.cat([torch.arange(shared), torch.arange(shared, shared + length).repeat(GROUP)])
        owner = torch.cat([torch.full((shared,), -1), torch.arange(GROUP).repeat_interleave(length)])
    # A token sees the prompt and the start of its own answer.
    in_prompt = torch.nn.functional.pad(real[:, :-1], (0, GROUP * length))
    visible = (in_prompt[:, None, None] | ((owner[:, None] == owner) & (owner >= 0))).tril()
    row = torch.cat([prompt[:, :-1], answers], 1)
    output = model(row, attention_mask=visible, position_ids=positions[None], logits_to_keep=GROUP * length)
    return output.logits.view(*tokens.shape, -1).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def train_step(model, optimizer, prompts, samples, rewards):
    """One GRPO update. Returns the mean gap between the trainer's and the rollout's logprobs."""
    tokens, mask = padded([s["token_ids"] for s in samples], model.device)
    rollout, _ = padded([s["logprobs"]["token_logprobs"] for s in samples], model.device)
    groups = torch.tensor(rewards, device=model.device).view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)

    logprobs = trainer_logprobs(model, prompts, tokens)
    # The server drew the samples with its own kernels, perhaps some steps ago: importance sampling corrects for that.
    # Each batch is used once, so PPO's own ratio is 1 and its clipping has nothing to do.
    gap = logprobs.detach() - rollout
    weights = gap.exp().clamp(max=RATIO_CAP)
    loss = -(weights * advantages.view(-1, 1) * logprobs)[mask].mean()

    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return gap[mask].abs().mean().item()


@contextlib.contextmanager
def fp8_server(model, publisher, log_path, flags=()):
    """Starts `ckptsync serve` and yields a client for it. If the server dies, the run ends at once."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "ckptsync", "serve", model, "--from", publisher.address]
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "256", *flags]
    command += ["--generation-config", "vllm"]  # Sample from the plain softmax, which the loss assumes.
    command += ["--gpu-memory-utilization", "0.3"]  # The trainer needs the rest.

    def check_alive(*_):
        if server.poll() is not None:
            sys.exit(f"The server exited with status {server.returncode}.")

    with log_path.open("w") as log:
        server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        signal.signal(signal.SIGCHLD, check_alive)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            yield client
    except (SystemExit, httpx.HTTPError, ckptsync.SyncError):
        print(f"{log_path} ends with:", *log_path.read_text().splitlines()[-30:], sep="\n", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(30)
        server.kill()


def roll_out(client, prompts, seed):
    """GROUP answers to each prompt in turn. Each says which version wrote each span of its tokens."""
    request = {"prompt": prompts, "n": GROUP, "max_tokens": MAX_TOKENS, "seed": seed, "logprobs": 0}
    request |= {"return_token_ids": True, "return_weight_versions": True}
    return client.post("/v1/completions", json=request).raise_for_status().json()["choices"]


def token_versions(samples):
    """The version behind each token. A sync in the middle of an answer splits it into spans."""
    spans = (span for sample in samples for span in sample["weight_versions"])
    return [int(span["version"]) for span in spans for _ in range(span["start"], span["end"])]


def plot(rows, path):
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for axes, key in zip(figure.subplots(2, 2).flat, PLOTS, strict=True):
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], marker=".")
        axes.set(title=PLOTS[key], xlabel="step", ylim=(0, None))
    figure.savefig(path, dpi=120)


def train(args, publisher, generate, replicas=1):
    """Yields a row of metrics for each step. `generate(prompts, seed)` returns what `roll_out` does."""
    rng = random.Random(args.seed)
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    dither(model)

    publisher.wait_for(replicas, timeout=900)
    print("The server is up. Sending it the first weights, and training.", flush=True)
    model.to("cuda" if torch.cuda.is_available() else "cpu")  # Only now: the server has measured the GPU.
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    # Without min_replicas, a publish to a store returns once the version is stored, before any server has it.
    publish = functools.partial(publisher.publish, model, min_replicas=replicas)
    publish(version=0)
    if not args.no_match:
        publisher.match(model)  # From here on, the trainer computes with the weights that the server has.

    def start_batch(sync=None):
        """Rolls out in the background, once that sync has ended."""
        questions, answers = zip(*(make_question(rng) for _ in range(PROMPTS)), strict=True)
        prompts, seed = [encode(tokenizer, question) for question in questions], rng.getrandbits(31)

        def run():
            report_of(sync)
            return questions, answers, prompts, generate(prompts, seed)

        return background.submit(run)

    # The batch of step s waits for version s - staleness. With none allowed, all of this runs in turn.
    background, rows = ThreadPoolExecutor(1), collections.deque()
    batches = collections.deque(start_batch() for _ in range(min(args.steps, args.staleness + 1)))
    for step in range(args.steps):
        questions, answers, prompts, samples = batches.popleft().result()
        versions = token_versions(samples)
        if min(versions) < step - args.staleness and not args.no_sync:
            raise RuntimeError(f"Step {step} got tokens of version {min(versions)}. Did the server restart?")
        rewards = [score(sample["text"], answers[i // GROUP]) for i, sample in enumerate(samples)]
        row = {
            "step": step,
            "reward": statistics.mean(rewards),
            "rollout_version": min(versions),
            "staleness": step - statistics.fmean(versions),
            "logprob_gap": train_step(model, optimizer, prompts, samples, rewards),
            "question": questions[0],
            "answer": answers[0],
            "sample": statistics.mode(sample["text"] for sample in samples[:GROUP]),
        }
        sync = None if args.no_sync else publish(version=step + 1, wait=not args.staleness)
        if step + args.staleness + 1 < args.steps:
            batches.append(start_batch(sync))
        rows.append((row, sync))
        while len(rows) > (args.staleness if batches else 0):
            yield with_sync(*rows.popleft())


def report_of(sync):
    """The `Report` of a publish, once it has ended. With `wait=False`, `publish` returned a `Future` of it."""
    return sync.result() if isinstance(sync, Future) else sync


def with_sync(row, sync):
    """The row, with what its sync cost."""
    if not (done := report_of(sync)):
        return row | {"wire_bytes": 0, "pause_s": 0.0, "sync_s": 0.0, "commit": None}
    return row | {"wire_bytes": done.wire_bytes, "pause_s": done.pause_s, "sync_s": done.total_s, "commit": done.commit}


def record(steps, out):
    with recording(out) as add:
        for row in steps:
            add(row)


@contextlib.contextmanager
def recording(out):
    """Yields a function that prints and saves a row of metrics. At the end it plots them all."""
    rows = []

    def add(row):
        if not rows:
            print(f"\nA question: {row['question']}\n\n{LEGEND}\n\n{HEADER}")
        rows.append(row)
        print(json.dumps(row), file=metrics, flush=True)
        print(ROW.format(**row, bar="#" * round(10 * row["reward"])), flush=True)

    with (out / "metrics.jsonl").open("w") as metrics:
        yield add

    plot(rows, out / "plot.png")
    quarter = max(1, len(rows) // 4)
    first, last = (statistics.mean(row["reward"] for row in part) for part in (rows[:quarter], rows[-quarter:]))
    print(f"\nMean reward: {first:.2f} in the first quarter, {last:.2f} in the last.")
    print(f"The curves are in {out / 'plot.png'}, and the numbers in {out / 'metrics.jsonl'}.")


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a BF16 chat model")
    parser.add_argument("--steps", type=positive, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/grpo"), help="folder for metrics, plot and log")
    parser.add_argument(
        "--staleness",
        type=int,
        choices=range(9),
        default=0,
        metavar="N",
        help="roll out and sync while training, on weights at most N steps old",
    )
    parser.add_argument("--no-sync", action="store_true", help="train, but leave the server on version 0")
    parser.add_argument("--no-match", action="store_true", help="train on the unquantized weights, for comparison")
    return parser


def main():
    parser = make_parser(__doc__)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--format", default="fp8", help="of the rollouts, as for `ckptsync serve`: bf16, say")
    either.add_argument("--store", type=Path, metavar="DIR", help="keep every version there; the server follows it")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if uses_cpu_platform():
        print("vLLM runs on ckptsync's CPU platform (CKPTSYNC_CPU=1), which needs no GPU.")
    print(f"Starting the server, which takes about a minute. Its log is {args.out / 'server.log'}.", flush=True)

    with (
        ckptsync.Publisher(args.store.resolve().as_uri() if args.store else "tcp://127.0.0.1:0") as publisher,
        fp8_server(args.model, publisher, args.out / "server.log", ["--format", args.format]) as client,
    ):
        record(train(args, publisher, functools.partial(roll_out, client)), args.out)


if __name__ == "__main__":
    main()
