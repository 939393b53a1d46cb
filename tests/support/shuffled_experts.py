"""A worker that keeps unquantized experts in a layout of its own, as GPU kernels do. Its answers mean nothing."""

from ckptsync.cpu_platform.worker import PlainCpuWorker  # isort: skip (it must patch torch first)

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


class ShuffledExpertsWorker(PlainCpuWorker):
    def load_model(self, **kwargs):
        process = UnquantizedFusedMoEMethod.process_weights_after_loading

        def shuffle_and_process(method, layer):
            for weight in (layer.w13_weight.data, layer.w2_weight.data):
                weight.copy_(weight.unflatten(1, (-1, 8)).transpose(1, 2).flatten(1, 2).clone())
            process(method, layer)

        UnquantizedFusedMoEMethod.process_weights_after_loading = shuffle_and_process
        super().load_model(**kwargs)
