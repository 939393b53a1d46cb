"""Starting engines in seconds. Most of a tiny model's start-up is the import of vLLM, so that is done only once."""

import multiprocessing
import os


def use_fork_server(preload: str = "ckptsync.selftest.preloaded") -> None:
    """Makes vLLM fork its processes from a server that has imported `preload`, instead of spawning them."""
    if os.environ.get("CKPTSYNC_CPU") == "1":
        # The platform sets these for the processes that it starts, but a fork server keeps the variables of its start.
        os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    multiprocessing.set_forkserver_preload([preload])
    replace_spawn("forkserver")


def replace_spawn(method: str) -> None:
    """Makes `spawn` mean `method`. vLLM offers only `fork` and `spawn`, and the CPU platform needs `spawn`."""
    contexts = vars(multiprocessing.context)["_concrete_contexts"]
    contexts["spawn"] = multiprocessing.get_context(method)
