"""Provokes a fault in whichever vLLM is first on the path, and writes what happened as JSON.

python -m tests.support.vllm_faults FAULT MODEL RESULT
"""

import json
import sys
import time
from pathlib import Path

from tests.support.engines import ENGINE, running, start_in_process


class Echo:
    def echo(self, word, fail_on=None, slow_on=None):
        if self.rank == fail_on:
            raise RuntimeError("planted fault")
        if self.rank == slow_on:
            time.sleep(3)
        return word


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def kv_scale(model):
    return error_of(lambda: start_in_process(ENGINE | dict(model=model, kv_cache_dtype="fp8")))


def rpc(model):
    args = ENGINE | dict(model=model, tensor_parallel_size=2, worker_extension_cls="tests.support.vllm_faults.Echo")
    with running(**args) as llm:

        def echo(word, timeout=None, **fault):
            return llm.collective_rpc("echo", timeout, (word,), fault)

        return {
            "healthy": echo("first"),
            "failure": error_of(lambda: echo("failed", fail_on=0)),
            "after failure": [echo("second"), echo("third")],
            "timeout": error_of(lambda: echo("late", timeout=1, slow_on=0)),
            "after timeout": echo("fourth"),
        }


if __name__ == "__main__":
    fault, model, result = sys.argv[1:]
    outcome = {"kv_scale": kv_scale, "rpc": rpc}[fault](model)
    Path(result).write_text(json.dumps({"vllm": sys.modules["vllm"].__file__, "outcome": outcome}))
