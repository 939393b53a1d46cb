"""The GRPO loop of examples/grpo_fp8.py as a Ray job, with the trainer and each vLLM replica in an actor.

    ray job submit --working-dir . -- python3 -m deploy.grpo_ray --replicas 2

Each actor takes one GPU. On a cluster that has none, each takes one CPU and vLLM runs on ckptsync's CPU platform.
"""

import dataclasses
import math
import sys

import ray

import ckptsync
from examples import grpo_fp8 as grpo


@ray.remote
class Replica:
    def __init__(self, model, address):
        from vllm import LLM

        # The plain softmax, which the loss assumes. Dummy weights, since the trainer sends the real ones.
        self.llm = LLM(**ckptsync.vllm_args(model, max_model_len=256, generation_config="vllm", load_format="dummy"))
        self.replica = ckptsync.attach(self.llm, address)

    def version(self):
        return self.replica.version

    def roll_out(self, prompts, seed):
        """GROUP answers to each prompt, in the form that vLLM's server gives."""
        from vllm import SamplingParams

        sampling = SamplingParams(n=grpo.GROUP, max_tokens=grpo.MAX_TOKENS, seed=seed, logprobs=0)
        outputs = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return [as_sample(answer) for output in outputs for answer in output.outputs]


def as_sample(answer):
    logprobs = [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]
    return {
        "text": answer.text,
        "token_ids": list(answer.token_ids),
        "logprobs": {"token_logprobs": logprobs},
        "weight_versions": [dataclasses.asdict(span) for span in answer.weight_versions],
    }


@ray.remote
class Trainer:
    def train(self, args, address, replicas):
        def generate(prompts, seed):
            share = math.ceil(len(prompts) / len(replicas))
            shares = zip(replicas, range(0, len(prompts), share), strict=False)
            parts = ray.get([replica.roll_out.remote(prompts[at : at + share], seed) for replica, at in shares])
            return [sample for part in parts for sample in part]

        with ckptsync.Publisher(address) as publisher:
            yield from grpo.train(args, publisher, generate, len(replicas))


def main():
    parser = grpo.make_parser(__doc__)
    parser.add_argument("--replicas", type=grpo.positive, default=2)
    args = parser.parse_args()
    args.out = args.out.resolve()
    args.out.mkdir(parents=True, exist_ok=True)

    ray.init(address="auto")
    kind = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
    if (there := ray.cluster_resources().get(kind, 0)) <= args.replicas:
        sys.exit(f"The trainer and {args.replicas} replica(s) need a {kind} each, and the cluster has {there:g}.")
    if kind == "GPU":
        options = {"num_gpus": 1}
    else:
        print("The cluster has no GPU, so vLLM runs on ckptsync's CPU platform (CKPTSYNC_CPU=1).")
        options = {"num_cpus": 1, "runtime_env": {"env_vars": {"CKPTSYNC_CPU": "1"}}}

    # A name belongs to the whole cluster, so each job takes its own.
    address = f"ray+actor://grpo-{ray.get_runtime_context().get_job_id()}"
    replicas = [Replica.options(**options).remote(args.model, address) for _ in range(args.replicas)]
    trainer = Trainer.options(**options).remote()
    ray.get([replica.version.remote() for replica in replicas])  # one that cannot start ends the job here

    grpo.record(map(ray.get, trainer.train.remote(args, address, replicas)), args.out)
    print(f"The replicas serve versions {ray.get([replica.version.remote() for replica in replicas])}.")


if __name__ == "__main__":
    main()
