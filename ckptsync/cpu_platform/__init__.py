"""Runs vLLM's official CUDA wheel on a plain CPU, for tests and demos. Opt in with `CKPTSYNC_CPU=1`.

vLLM imports this module in every process while it is still choosing a platform, so it must stay light.
"""

import os


def select() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if os.environ.get("CKPTSYNC_CPU") != "1":
        return None
    return "ckptsync.cpu_platform.platform.PlainCpuPlatform"
