"""What the fork server imports. On a GPU that is only what vLLM's own front end has imported when it forks."""

import gc
import importlib
import os

from ckptsync.selftest.forks import replace_spawn

if os.environ.get("CKPTSYNC_CPU") == "1":
    importlib.import_module("ckptsync.cpu_platform.worker")  # first, since it patches torch
    importlib.import_module("vllm.v1.executor.multiproc_executor")
    importlib.import_module("vllm.v1.worker.cpu.standalone_model_runner")
    importlib.import_module("ckptsync.engines.vllm.worker")
    replace_spawn("fork")  # an engine core has run no kernel when it starts its workers
importlib.import_module("vllm.v1.engine.core")
gc.freeze()  # vLLM collects eight times as it starts, and would walk all these modules each time
