"""Stock vLLM in the calling process, so that its errors arrive as they are."""

import os

from tests.support.engines import ENGINE, PROMPT


def next_logprobs(model, args):
    """Of every token that may follow a prompt. It leaves torch patched, so call it in a child process."""
    from vllm import LLM, SamplingParams

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        llm = LLM(model, **ENGINE | dict(max_logprobs=-1) | args)
    except ValueError as error:  # pydantic's cannot be pickled
        raise ValueError(str(error)) from None
    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=-1, detokenize=False)
    [output] = llm.generate([{"prompt_token_ids": PROMPT}], sampling, use_tqdm=False)
    return [entry.logprob for _, entry in sorted(output.outputs[0].logprobs[0].items())]
