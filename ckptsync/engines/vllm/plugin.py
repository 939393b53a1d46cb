"""The general plugin. vLLM runs it in each of its processes; it changes nothing unless ckptsync is chosen."""

import contextlib
import functools
import os
import sys
from typing import Any

import torch
from torch import nn

from ckptsync.checkpoint.files import read_tensors
from ckptsync.engines.vllm.adapted import allow_direct_reload, guard_requests
from ckptsync.engines.vllm.backports import can_sync_adapters, choose_direct_reload
from ckptsync.engines.vllm.drafter import has_drafter, is_drafter, load_drafter
from ckptsync.engines.vllm.internals import guard_admission, guard_reloading, is_target
from ckptsync.engines.vllm.keys import NAME
from ckptsync.engines.vllm.launch import end_core_with_server, guard_launch
from ckptsync.engines.vllm.model_files import engine_files
from ckptsync.engines.vllm.pause import add_pause_call
from ckptsync.engines.vllm.prefix_cache import guard_block_pool
from ckptsync.vllm_release import check_release, clear_workers, may_run

_registered = False


def register() -> None:
    """The `vllm.general_plugins` entry point. It adds the backend, the load format and the guards."""
    global _registered
    if _registered:
        return
    _registered = True
    if not may_run():
        return _guard_refused_build()
    clear_workers()

    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    WeightTransferEngineFactory.register_engine(NAME, "ckptsync.engines.vllm.worker", "Backend")
    register_trainer()
    guard_admission()
    guard_block_pool()
    guard_reloading()
    add_pause_call()
    if can_sync_adapters():
        guard_requests()
        allow_direct_reload()
    if os.environ.get("CKPTSYNC_FROM"):
        guard_launch()
        end_core_with_server()
    choose_direct_reload(_has_receiver)

    @register_model_loader(NAME)
    class Loader(BaseModelLoader):
        """Leaves reading the checkpoint to the receiver, which keeps a mirror of it, so that it is read once."""

        def download_model(self, model_config: Any) -> None:
            pass

        def load_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
            from ckptsync.engines.vllm.support import check_engine

            self._drafted = has_drafter(vllm_config)
            self._is_drafter = is_drafter(vllm_config, model_config)
            if not self._is_drafter:
                check_engine(vllm_config)  # above all, that there will be a receiver
            return super().load_model(vllm_config, model_config, *args, **kwargs)

        @torch.no_grad()
        def load_weights(self, model: Any, model_config: Any) -> None:
            if self._is_drafter:
                return load_drafter(model, model_config, self.load_config)
            for name, parameter in model.named_parameters():
                if "scale" in name and parameter.is_floating_point() and parameter.dim():
                    parameter.fill_(0.003)  # no power of two, which shows whether the kernel requantizes
                elif parameter.dim():
                    parameter.zero_()
            # Before there is a receiver, vLLM ties equal embeddings again, and a drafter compares or copies them.
            if model_config.word_embeddings_untied_by_checkpoint or self._drafted:
                tensors = read_tensors(engine_files(model_config, self.load_config, dummy=False), mapped=True)
                model.load_weights(pair for pair in tensors if pair[1].shape[:1] == (model_config.get_vocab_size(),))


def _guard_refused_build() -> None:
    """On a vLLM that is not supported, tells an engine that asks for ckptsync why not. Other engines start."""
    if os.environ.get("CKPTSYNC_FROM"):  # an early release would not even know the flags
        check_release()
    engine_args = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if (create := getattr(engine_args, "create_engine_config", None)) is None:
        return

    @functools.wraps(create)
    def create_unless_ours(self: Any, *args: Any, **kwargs: Any) -> Any:
        transfer = getattr(self, "weight_transfer_config", None)
        backend = transfer.get("backend") if isinstance(transfer, dict) else getattr(transfer, "backend", None)
        if NAME in (backend, getattr(self, "load_format", None)):
            check_release()
        return create(self, *args, **kwargs)

    engine_args.create_engine_config = create_unless_ours  # type: ignore[union-attr]


def _has_receiver(config: Any) -> bool:
    """Whether ckptsync is chosen. It refuses a bad setting before vLLM can, whose cure would be the wrong one."""
    from ckptsync.engines.vllm.support import check_engine

    if is_target(config):
        check_engine(config)
    return is_target(config)


def register_trainer() -> None:
    """Registers the trainer's half of the backend. Its own module calls this too: a trainer may load no plugin."""
    with contextlib.suppress(ImportError, ValueError):  # a release without that factory; a second call
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory

        WeightTransferTrainerFactory.register_engine(NAME, "ckptsync.integrations.vllm", "TrainerEngine")
