"""A worker whose NVFP4 kernel holds its scales in the tiles that Blackwell's kernels read."""

from vllm.model_executor.kernels import linear
from vllm.model_executor.utils import replace_parameter

from ckptsync.cpu_platform.linear import finish
from ckptsync.cpu_platform.packed import Nvfp4Kernel, nvfp4_matmul
from ckptsync.cpu_platform.worker import PlainCpuWorker


class SwizzlingKernel(Nvfp4Kernel):
    def process_weights_after_loading(self, layer):
        rows, cols = layer.weight_scale.shape
        tiles = layer.weight_scale.data.view(rows // 128, 4, 32, cols // 4, 4).transpose(1, 3)
        replace_parameter(layer, "weight_scale", tiles.reshape(rows, cols))

    def apply_weights(self, layer, x, bias=None):
        rows, cols = layer.weight_scale.shape
        scales = layer.weight_scale.view(rows // 128, cols // 4, 32, 4, 4).transpose(1, 3).reshape(rows, cols)
        return finish(nvfp4_matmul(x, layer.weight, scales, layer.weight_global_scale), bias, x)


class SwizzlingWorker(PlainCpuWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        linear.MarlinNvFp4LinearKernel = SwizzlingKernel
