"""In-flight setting `keep`: running requests hold on to their blocks, and no other request can find them.

vLLM 0.35 resets its prefix cache only when no block is in use. But every hit goes through one index, from hash to
block, and a request looks there only while it holds no blocks. So it is enough to empty the index, and to let
kept requests add nothing to it: what they go on to compute rests on the old weights' cache.
Recurrent states are blocks of the same pool.

No request's hashes or `cache_salt` change, so it does not matter where one is queued, or who hashed it.
"""

import functools
from collections.abc import Callable
from typing import Any

from ckptsync.engines.vllm import backports
from ckptsync.engines.vllm.routed_experts import forget_routing


def guard_block_pool() -> None:
    """Keeps the blocks of kept requests out of the prefix cache."""
    from vllm.v1.core.block_pool import BlockPool

    # Every kind of cache group enters its blocks through these two.
    BlockPool.cache_full_blocks = _unless_kept(BlockPool.cache_full_blocks)
    BlockPool.cache_partial_block = _unless_kept(BlockPool.cache_partial_block)


def forget_cache(scheduler: Any) -> None:
    """Marks the requests under way as kept, those of batches in flight too, and empties the index. Call it paused."""
    for request in scheduler.requests.values():
        if request.num_computed_tokens:  # not only running ones: a streaming session waits with its blocks
            request.ckptsync_kept_in_run = request.num_preemptions
    _empty_index(scheduler.kv_cache_manager)
    if scheduler.vllm_config.aux_output_config.enabled:
        forget_routing(scheduler.aux_output_connector, _is_kept)


def forget_encodings(core: Any) -> None:
    """Empties the cache of encoded images, also of one that a request is reading. No batch may be in flight."""
    if core.vllm_config.model_config.is_multimodal_model:
        core.scheduler.reset_encoder_cache()  # the core's own method warns of running requests
        core.model_executor.reset_encoder_cache()


def _empty_index(cache: Any) -> None:
    """Empties the index from hash to block. A block's own note of its hash stays, since no lookup reads it."""
    from vllm.distributed.kv_events import AllBlocksCleared

    pool = cache.block_pool
    pool.cached_block_hash_to_block.clear()
    backports.reset_cache_groups(cache.coordinator.single_type_managers)
    if pool.enable_kv_cache_events:
        pool.kv_event_queue.append(AllBlocksCleared())


def _is_kept(request: Any) -> bool:
    """Whether a request's blocks may rest on old weights. That ends with its next preemption, which frees them."""
    return bool(getattr(request, "ckptsync_kept_in_run", None) == request.num_preemptions)


def _unless_kept(cache: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(cache)
    def cache_unless_kept(pool: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return None if _is_kept(request) else cache(pool, request, *args, **kwargs)

    return cache_unless_kept
