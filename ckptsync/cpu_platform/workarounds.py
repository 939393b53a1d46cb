"""Every place where this platform reaches into vLLM's internals. For vLLM 0.34 to 0.36, unless it says which."""

import logging
import os

import torch
from vllm import _cpu_ops
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.experts import int4_emulation_moe
from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, mxfp4, mxfp8, nvfp4
from vllm.model_executor.layers.fused_moe.oracle import unquantized as unquantized_moe
from vllm.platforms import PlatformEnum
from vllm.v1.sample.ops import topk_topp_sampler

from ckptsync.vllm_release import installed_release

from . import attention, batch, fp8, linear, packed, sampling
from .platform import MOE_BACKEND, PlainCpuPlatform


def install_recurrences() -> None:
    """Installs the kernels of state-space layers, for 0.36. Only such models pay for the imports."""
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

    from . import recurrent

    causal_conv1d.causal_conv1d_update_cpu_vec = recurrent.convolve_step
    _cpu_ops.fused_gdn_gating_cpu = recurrent.delta_gates
    _cpu_ops.chunk_gated_delta_rule_cpu = recurrent.delta_rule
    _cpu_ops.fused_sigmoid_gating_delta_rule_update_cpu = recurrent.delta_rule_step
    _cpu_ops.mamba_chunk_scan_fwd_cpu = recurrent.scan
    _cpu_ops.selective_state_update_cpu = recurrent.scan_step
    MambaPrefillCheckpointExporter.export = recurrent.export_checkpoints  # a Triton kernel

    # With these instructions, vLLM would pack the convolution's weights for the extension.
    torch.cpu._is_avx512_bf16_supported = lambda: False


def install(linear_kernel: type, experts: type) -> None:
    """Prepares this process for a worker. A later call replaces the kernels of an earlier one."""
    # vLLM's CPU model runner calls these wrappers of its C++ extension.
    _cpu_ops.gather_block_table_cpu = batch.gather_pages
    _cpu_ops.compute_slot_mapping_cpu = batch.locate_tokens
    _cpu_ops.prepare_prefill_inputs_cpu = batch.feed_prompts
    _cpu_ops.prepare_pos_seq_lens_cpu = batch.number_tokens
    _cpu_ops.prepare_mrope_positions_cpu = batch.place_tokens
    _cpu_ops.combine_sampled_and_draft_tokens_cpu = batch.feed_samples
    _cpu_ops.post_update_cpu = batch.record_step
    _cpu_ops.get_prompt_logprobs_token_ids_cpu = batch.following_tokens
    _cpu_ops.gumbel_sample_cpu = sampling.sample
    _cpu_ops.apply_logit_bias_cpu = sampling.bias_logits
    _cpu_ops.mla_decode_kvcache_cpu = attention.mla_decode

    # The worker's constructor binds its memory to a NUMA node through the extension.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]

    torch.ops._C.static_scaled_fp8_quant = fp8.static_quantize  # type: ignore[attr-defined]

    # These activations look up their kernels when they are made, and then run in plain torch.
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, name, None)

    # vLLM wants a NUMA node for each data-parallel or Ray worker, unless this is set to anything at all.
    os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")

    # Its warnings tune the extension (LD_PRELOAD, thread binding), so here they would only mislead.
    logging.getLogger("vllm.v1.worker.cpu_worker").setLevel(logging.ERROR)

    # Wherever the CPU has AMX, vLLM assumes that the extension's AMX kernels exist.
    torch.cpu._is_amx_tile_supported = lambda: False

    # With CUDA_VISIBLE_DEVICES="" vLLM believes in Triton, and on other CPUs than x86 in the extension.
    topk_topp_sampler.HAS_TRITON = False
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch

    # `register_linear_kernel` only appends, behind kernels that need the extension.
    linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [linear_kernel]
    linear_kernels._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [linear.ScaledFp8Kernel]
    linear_kernels._POSSIBLE_KERNELS[PlatformEnum.CPU] = [packed.Int4Kernel]
    linear_kernels._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CPU] = [packed.Mxfp4Kernel]
    linear_kernels._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CPU] = [packed.Mxfp8Kernel]
    linear_kernels.MarlinNvFp4LinearKernel = packed.Nvfp4Kernel  # which vLLM insists on without activation scales
    linear_kernels._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear_kernels.EmulationNvFp4LinearKernel]
    layer_utils.cpu_unquantized_gemm = linear.unquantized

    # Only the choice of FP8 experts asks the platform.
    PlainCpuPlatform.moe_backends = {MOE_BACKEND: experts}
    unquantized_moe.backend_to_kernel_cls = lambda backend: [experts]
    nvfp4.backend_to_kernel_cls = lambda backend: [experts] if backend == nvfp4.NvFp4MoeBackend.EMULATION else []
    mxfp4._get_priority_backends_for_gpt_oss = lambda: [mxfp4.Mxfp4MoeBackend.EMULATION]
    mxfp4.backend_to_kernel_cls = lambda backend: [experts]
    mxfp8._mxfp8_backend_to_kernel_cls = lambda backend: [experts] if backend == fp8_moe.Fp8MoeBackend.EMULATION else []
    int_wna16._get_priority_backends = lambda: [int_wna16.WNA16MoEBackend.EMULATION]
    int4_emulation_moe.Int4EmulationTritonExperts = experts

    if installed_release() == "0.34":
        # Not even that choice does. Under Triton's name the weights keep the checkpoint's layout.
        fp8_moe._get_priority_backends = lambda *_: [fp8_moe.Fp8MoeBackend.TRITON, *fp8_moe.Fp8MoeBackend]
        fp8_moe.backend_to_kernel_cls = lambda backend: [experts]
