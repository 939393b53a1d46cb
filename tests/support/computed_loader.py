"""A worker whose norms are computed as they load, as some models' parameters are. vLLM cannot trace such a loader."""

from ckptsync.cpu_platform.worker import PlainCpuWorker  # isort: skip (it must patch torch first)

from vllm.model_executor.layers.layernorm import RMSNorm


class ComputedLoaderWorker(PlainCpuWorker):
    def load_model(self, **kwargs):
        construct = RMSNorm.__init__

        def with_computed_loader(norm, *args, **kwargs):
            construct(norm, *args, **kwargs)
            norm.weight.weight_loader = lambda parameter, loaded: parameter.data.copy_(loaded.square())

        RMSNorm.__init__ = with_computed_loader
        super().load_model(**kwargs)
