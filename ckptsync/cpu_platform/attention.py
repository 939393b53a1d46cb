"""vLLM's attention layers, on top of `attend`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from .fp8 import E4M3_MAX
from .paged import attend, store
from .platform import refuse


class PagedBackend(AttentionBackend):
    """Attention over a cache of [pages, kv heads, page size, key then value], in the model's dtype or e4m3."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend from a plugin.

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return PagedMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True


@dataclass
class Batch:
    """The arguments of `attend` that change with each step. Chunked local attention adds an attribute of its own."""

    page_table: torch.Tensor
    query_starts: torch.Tensor
    lengths: torch.Tensor
    images: dict[int, list[tuple[int, int]]] | None


class PagedMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # which is abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        step = common_attn_metadata
        refuse({"attention that is not causal": step.causal is not True})
        lengths = step.seq_lens[: step.num_reqs]
        return Batch(step.block_table_tensor, step.query_start_loc, lengths, step.mm_req_doc_ranges)


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **extras: Any,
    ) -> None:
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                "encoder attention": attn_type != AttentionType.DECODER,
                **{f"attention with {name}": value is not None for name, value in extras.items()},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype
        self.soft_cap, self.sinks = logits_soft_cap, sinks
        self.quantized = kv_cache_dtype.startswith("fp8")

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        if self.quantized:
            scaled = torch.cat((key.float() / layer._k_scale, value.float() / layer._v_scale), dim=-1)
            rows = scaled.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
        else:
            rows = torch.cat((key, value), dim=-1).to(kv_cache.dtype)
        store(kv_cache, rows, slots)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:  # A dummy run, which has no cache.
            return output.zero_()
        key_scale, value_scale = (layer._k_scale.item(), layer._v_scale.item()) if self.quantized else (1, 1)
        attended = attend(
            query,
            kv_cache,
            attn_metadata.page_table,
            attn_metadata.query_starts,
            attn_metadata.lengths,
            value_columns=range(self.head_size, kv_cache.shape[-1]),
            score_scale=self.scale * key_scale,
            value_scale=value_scale,
            window=self.window,
            images=attn_metadata.images if getattr(layer, "use_mm_prefix", True) else None,
            window_cuts_images=getattr(layer, "mm_prefix_clamp_sliding_window", False),
            soft_cap=self.soft_cap,
            sinks=self.sinks,
        )
        return output.copy_(attended)


def mla_decode(
    out: torch.Tensor,
    query: torch.Tensor,
    cache: torch.Tensor,
    scale: float,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
) -> None:
    """Attends with one token for each request. All heads share one latent key, whose start is also the value."""
    starts = torch.arange(len(lengths) + 1, dtype=torch.int32)
    values = range(out.shape[-1])
    out.copy_(attend(query, cache.unsqueeze(1), page_table, starts, lengths, value_columns=values, score_scale=scale))
