"""A worker that takes its kv scales to be held by a CUDA graph, which the CPU platform cannot capture."""

from ckptsync.cpu_platform.worker import PlainCpuWorker  # isort: skip (it must patch torch first)

from ckptsync.engines.vllm import internals


class FixedScalesWorker(PlainCpuWorker):
    def __init__(self, *args, **kwargs):
        internals.graph_holds_kv_scales = lambda config, attention: True
        super().__init__(*args, **kwargs)
