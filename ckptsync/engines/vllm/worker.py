"""The weight-transfer backend: ckptsync's receiver inside a vLLM worker."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.utils.torch_utils import set_default_torch_dtype

from ckptsync.engines.vllm import backports, internals
from ckptsync.engines.vllm.adapted import seat_adapter
from ckptsync.engines.vllm.live import LiveVllm
from ckptsync.engines.vllm.peers import Peers
from ckptsync.engines.vllm.sleep import watch_sleep
from ckptsync.engines.vllm.slot import LoraSlot
from ckptsync.engines.vllm.support import check_engine
from ckptsync.errors import UnsupportedError
from ckptsync.replica.commit import Committer, Step, Vote


@dataclass
class NoInfo:
    """The arguments of vLLM's weight-update calls, of which ckptsync needs none."""

    pass


class Backend(WeightTransferEngine):
    """Runs a commit's steps in one worker.

    vLLM makes it right after loading the model, before it sizes its cache, warms up and captures graphs.
    """

    init_info_cls = update_info_cls = NoInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        check_engine(vllm_config)
        backports.flag_padded_parameters(model)
        self._worker: Any = None  # set only during one of ckptsync's own steps
        self._slot = slot = LoraSlot(model, vllm_config)
        with set_current_vllm_config(vllm_config), set_default_torch_dtype(self.model_config.dtype), slot.unwrapped():
            self._live = LiveVllm(model, slot, vllm_config, device, self._reload, self._refresh_drafter)
        if slot.name:
            seat_adapter()
        self.arena = self._live.arena
        self.peers = Peers(get_tp_group() if internals.is_colocated(vllm_config) else None)
        self._receiver = Committer(self._live, internals.replica_rank(vllm_config))
        internals.add_step_rpc()
        watch_sleep(vllm_config)

    def step(self, worker: Any, step: Step, *args: Any) -> Vote:
        if self.device.type == "cuda":
            # An engine without a process of its own runs on the agent's thread, which starts on GPU 0. The choice must
            # outlast this call: vLLM's pause comes on the same thread, and waits for whichever device is current.
            torch.cuda.set_device(self.device)
        self._worker = worker
        try:
            return self._receiver.step(step, *args)
        finally:
            self._worker = None

    def _reload(self) -> None:
        """Reloads through the worker, which lends kv-cache memory to post-processing and tracks unfinished updates."""
        try:
            with self._slot.unwrapped():
                self._worker.start_weight_update()
                self._worker.update_weights({})
                self._worker.finish_weight_update()
        except Exception:
            self._live.abandon()
            raise

    def _refresh_drafter(self) -> None:
        """Has a drafter derive its tensors from the target's anew, after a patch. A reload does that by itself."""
        backports.refresh_drafter(self._worker.model_runner)

    def _refuse_strangers(self) -> None:
        if self._worker is None:
            raise UnsupportedError("This engine takes its weights from a ckptsync.Publisher, not from vLLM's routes.")

    def init_transfer_engine(self, init_info: NoInfo) -> None:
        self._refuse_strangers()

    def start_weight_update(self) -> None:
        self._refuse_strangers()
        self._live.start()

    def receive_weights(self, update_info: NoInfo) -> None:
        self._live.write()

    def finish_weight_update(self) -> None:
        self._live.finish()

    def shutdown(self) -> None:
        self._receiver.step("disconnect")
