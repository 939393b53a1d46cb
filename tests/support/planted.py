"""Faults for the self-test to find. None raises an error: each only makes ckptsync do the wrong thing."""

import itertools
from unittest import mock


def reload_leaves_the_weights():
    from ckptsync.device.upload import Uploader

    upload, calls = Uploader.upload, itertools.count()
    Uploader.upload = lambda *args, **kwargs: None if next(calls) else upload(*args, **kwargs)  # only at start-up


def patch_writes_nothing():
    from ckptsync.device.patch import Patch

    Patch.write = lambda *args, **kwargs: None


def label_comes_late():
    """The engine resumes, and makes tokens with the new weights, before it has their label."""
    import time

    from ckptsync.engines.vllm.engine import VllmEngine

    resume = VllmEngine.resume

    def resume_and_then_label(engine, version):
        resume(engine, None)
        time.sleep(2)
        return resume(engine, version)

    VllmEngine.resume = resume_and_then_label


def prefix_cache_is_kept():
    from ckptsync.engines.vllm import prefix_cache

    prefix_cache._empty_index = lambda cache: None


def kept_request_fills_the_cache():
    from ckptsync.engines.vllm import prefix_cache

    prefix_cache._is_kept = lambda request: False


def undo_keeps_the_new_bytes():
    """The mirror goes back, and the live model does not."""
    from ckptsync.replica.commit import Committer

    restore = Committer._restore

    def restore_without_reloading(committer, before):
        with mock.patch.object(committer._live, "reload"):
            restore(committer, before)

    Committer._restore = restore_without_reloading


def one_copy_of_a_kv_scale_stays():
    from ckptsync.engines.vllm.kv_scales import KvScales

    settle = KvScales.settle

    def settle_on_the_first_value(scales):
        settle(scales)
        for layer in scales._layers.values():
            layer._v_scale_float = vars(layer).setdefault("first_v", layer._v_scale_float)

    KvScales.settle = settle_on_the_first_value


def graphs_hold_the_kv_scales():
    """No fault, but what some GPU backends do. The CPU platform captures no graph, so this counts one."""
    from vllm.compilation.counter import compilation_counter

    from ckptsync.engines.vllm import internals

    compilation_counter.num_cudagraph_captured = 1
    internals.graph_holds_kv_scales = lambda config, attention: True


def worker_cannot_start():
    from ckptsync.engines.vllm.kv_scales import KvScales

    def missing(*args):
        raise AttributeError("this vLLM has no _k_scale")

    KvScales.__init__ = missing
