"""Trainer ranks that each hold a colocated vLLM engine. Each function but `job` runs on every rank."""

import contextlib
import multiprocessing
import os
import threading
import types

import torch.distributed as dist

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.selftest.engine import PROMPT, greedy, observe
from tests.support.engines import use_fork_server
from tests.support.sharded import held, here

own = types.SimpleNamespace(llm=None, replica=None)


@contextlib.contextmanager
def job(size, model, **args):
    """Ranks whose engines have started from `model`."""
    use_fork_server()
    args = ckptsync.vllm_args(model, distributed_executor_backend="external_launcher", enable_sleep_mode=True, **args)
    with Ranks(size, multiprocessing.get_context("forkserver")) as ranks:
        ranks.run(start_engine, args)
        yield ranks


def start_engine(args):
    from vllm import LLM

    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()))
    own.llm = LLM(**args)


def attach(address=None, alone=False, **options):
    group = dist.new_group([dist.get_rank()], use_local_synchronization=True) if alone else None
    here.publisher = ckptsync.Publisher(address, group=group, **options)
    attach_again()
    return here.publisher.address


def attach_again(**options):
    own.replica = ckptsync.attach(own.llm, here.publisher, **options)


def attach_by_address():
    ckptsync.attach(own.llm, here.publisher.address)


def detach():
    own.replica.close()


def close():
    here.publisher.close()
    call("wake_up")


def call(method, *args, **options):
    return getattr(own.llm, method)(*args, **options)


def is_sleeping():
    return own.llm.llm_engine.is_sleeping()


def publish(state, version=None, layout="copies", **options):
    return here.publisher.publish(held(state, layout), version, **{"timeout": 120} | options)


def look():
    """The label as the replica and as vLLM have it, and what this rank holds and computes."""
    return (own.replica.version, own.llm.get_weight_version()), observe(own.llm)


def begin_request(steps, tokens):
    engine = own.llm.llm_engine
    engine.add_request("open", {"prompt_token_ids": PROMPT}, greedy(tokens))
    for _ in range(steps):
        engine.step()


def begin_request_on_another_thread(*args):
    thread = threading.Thread(target=begin_request, args=args)
    thread.start()
    thread.join()


def end_request():
    """Its tokens, and the version that made each stretch of them."""
    engine = own.llm.llm_engine
    while engine.has_unfinished_requests():
        outputs = engine.step()
    [completion] = outputs[0].outputs
    return list(completion.token_ids), [span.version for span in completion.weight_versions]


def in_next_commit(rank, act):
    """Runs `act` on one rank, right after the bytes are written there."""
    runner = own.llm.llm_engine.model_executor.driver_worker.model_runner
    hook = "on_target_weights_replaced" if hasattr(runner, "on_target_weights_replaced") else "reset_lora_state"

    def once():
        delattr(runner, hook)
        getattr(runner, hook)()
        act()

    if dist.get_rank() == rank:
        setattr(runner, hook, once)


def set_environment(**variables):
    os.environ.update(variables)
