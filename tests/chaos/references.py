"""What stock vLLM computes after a cold start from each content."""

from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.chaos.record import checkpoint_of
from tests.support.engines import ENGINE, PROMPT, running, use_fork_server

TOKEN = 7
# Every version is made to say the same, so a stream can be checked token by token, across commits.
SAMPLING = dict(temperature=0, logprobs=5, allowed_token_ids=[TOKEN])
REQUESTS = {"stream": (PROMPT, 40), "probe": (PROMPT[:6], 1)}  # with the number of tokens


def signature(logprobs):
    """Of one position, from a mapping of tokens to logprobs. Likely tokens that swap places do not change it."""
    return [logprobs[TOKEN], *sorted(logprobs.values())[-3:]]


def warm_up():
    use_fork_server()


def cold_start(content, workers):
    from vllm import SamplingParams

    quantize_checkpoint(checkpoint_of(content), folder := checkpoint_of(content).with_suffix(".fp8"))
    traces = {}
    with running(model=str(folder), tensor_parallel_size=workers, **ENGINE) as llm:
        for kind, (prompt, tokens) in REQUESTS.items():
            sampling = SamplingParams(max_tokens=tokens, detokenize=False, **SAMPLING)
            [output] = llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
            steps = output.outputs[0].logprobs
            traces[kind] = [signature({token: entry.logprob for token, entry in step.items()}) for step in steps]
    return traces
