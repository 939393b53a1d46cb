"""Kernels for the CPU platform whose live bytes are not the checkpoint's, as is usual on a GPU.

Select them with `worker_cls="benchmarks.relayout_worker.RelayoutWorker"`.
"""

from ckptsync.cpu_platform.worker import PlainCpuWorker  # isort: skip (it must patch torch first)

from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_moe
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.utils.flashinfer_utils import swap_w13_to_w31
from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace
from vllm.model_executor.utils import replace_parameter

from ckptsync.cpu_platform.experts import ExpertsKernel
from ckptsync.cpu_platform.linear import BlockFp8Kernel, finish
from ckptsync.cpu_platform.matmul import matmul
from ckptsync.vllm_release import installed_release


class RelayoutKernel(BlockFp8Kernel):
    """Requantizes to UE8M0 as DeepGEMM does, and keeps weight and scales as [in, out]."""

    def process_weights_after_loading(self, layer):
        requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale_inv.data, self.weight_group_shape)
        replace_parameter(layer, "weight", layer.weight.data.T.contiguous())
        replace_parameter(layer, "weight_scale_inv", layer.weight_scale_inv.data.T.contiguous())
        # MLA then derives its matrices by running the layer, instead of assuming the checkpoint's layout.
        layer.quant_method.use_deep_gemm = True

    def apply_weights(self, layer, x, bias=None, **_):
        return finish(matmul(x, layer.weight.T, layer.weight_scale_inv.T, self.weight_group_shape), bias, x)


class RelayoutExperts(ExpertsKernel):
    """Requantizes to UE8M0 as DeepGEMM does, and puts up before gate as FlashInfer does."""

    @staticmethod
    def _supports_quant_scheme(weight_key, activation_key):
        """Like those kernels, it takes only whole blocks. Chosen by name, it gets padded shards for that reason."""
        return tuple(weight_key.scale.group_shape) == (128, 128)

    @staticmethod
    def prepare_fp8_weights(layer, w13, w2, w13_scale, w2_scale, w13_input_scale, w2_input_scale):
        requant_weight_ue8m0_inplace(w13.data, w13_scale.data, layer.weight_block_size)
        requant_weight_ue8m0_inplace(w2.data, w2_scale.data, layer.weight_block_size)
        return swap_w13_to_w31(w13), w2, swap_w13_to_w31(w13_scale), w2_scale

    def activate(self, fused):
        swapped = self.w1_scale is not None  # Unquantized experts keep their layout.
        return super().activate(fused.roll(fused.shape[-1] // 2, dims=-1) if swapped else fused)


class RelayoutWorker(PlainCpuWorker):
    linear_kernel = RelayoutKernel
    experts = RelayoutExperts

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if installed_release() == "0.34":  # it knows each kernel's layout, where 0.35 asks the kernel

            def convert(fp8_backend, *args, **kwargs):
                return RelayoutExperts.prepare_fp8_weights(*args, **kwargs)

            fp8.convert_to_fp8_moe_kernel_format = fp8_moe.convert_to_fp8_moe_kernel_format = convert
