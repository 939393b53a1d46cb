"""What the fork server imports once, so that each engine starts in seconds. See `engines.use_fork_server`."""

import gc
import multiprocessing

import ckptsync.cpu_platform.worker  # isort: skip (it must patch torch first)

import vllm.model_executor.models.transformers
import vllm.v1.engine.core
import vllm.v1.executor.multiproc_executor
import vllm.v1.worker.cpu.standalone_model_runner  # noqa: F401

import ckptsync.engines.vllm.worker  # noqa: F401

# An engine core has run no kernel when it starts its workers, so it can fork them, as it does on a GPU.
multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("fork")
gc.freeze()  # vLLM collects eight times as it starts, and would walk all these modules each time
