"""Runs vLLM's official CUDA wheel on a plain CPU, for tests and demos. Opt in with `CKPTSYNC_CPU=1`.

vLLM imports this module in every process while it is still choosing a platform, so it must stay light.
"""

import os

from ckptsync.vllm_release import may_run


def select() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if os.environ.get("CKPTSYNC_CPU") != "1":
        return None
    if not may_run():
        # vLLM would only log an error raised here, and go on without this platform. What is named here, it calls.
        return "ckptsync.vllm_release.check_release"
    return "ckptsync.cpu_platform.platform.PlainCpuPlatform"
