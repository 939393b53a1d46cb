"""A trainer's publisher: when it is open, and what it has published."""

import contextlib
import logging
import secrets
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import broadcast, is_peft_model
from trl.distributed import DistributedBackend

from ckptsync.engines.attach import attach
from ckptsync.errors import InputError, SyncError, UnsupportedError
from ckptsync.match.handle import Match
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.request import check_switch
from ckptsync.publish.update import Report
from ckptsync.transport import Endpoint
from ckptsync.transport.endpoint import STORE_SCHEMES

LEAST_TIMEOUT_S = 600  # for a publish, however soon the user expects a server to come up
METRICS = ("wire_bytes", "pause_s", "total_s")

log = logging.getLogger("ckptsync")


class Publishing:
    """Publishes one trainer's model. Every rank makes the same calls."""

    def __init__(self, trainer: Any, publisher: str | Publisher | None, store: str | None, match: bool) -> None:
        if isinstance(publisher, Publisher):
            if store is not None:
                raise InputError("store= does not go with an open Publisher. Open that with the store instead.")
        elif isinstance(publisher, str):
            Endpoint.parse(publisher, listening=True).store_beside(store)
        elif publisher is not None:
            raise InputError(f"publisher must be an address or a ckptsync.Publisher, not {type(publisher).__name__}.")
        self._trainer, self._given, self._store = trainer, publisher, store
        self._wants_match = check_switch("match", match)
        self._llm: Any = None
        self._publisher: Publisher | None = None
        self._match: Match | None = None
        self._unlogged = defaultdict[bool, list[Report]](list)  # by whether the model was training
        self.address = ""
        self.report: Report | None = None  # of the latest sync
        self.step: int | None = None  # at which that was made. None if the weights may have changed without a step.

    def check_readable(self, model: Any) -> None:
        """Refuses, before an engine is started, a trainer whose weights `publish` or `match` would refuse."""
        backend = DistributedBackend(self._trainer.accelerator)
        if backend.fsdp_version == 1:
            raise UnsupportedError("ckptsync cannot read the flattened shards of FSDP1. Use FSDP2, ZeRO or DDP.")
        if backend.is_zero3 and (self._wants_match or is_peft_model(model)):
            raise UnsupportedError(
                f"ckptsync cannot {'match' if self._wants_match else 'merge LoRA into'} the partitioned weights of "
                "DeepSpeed ZeRO-3. Use FSDP2, ZeRO-2 or DDP."
            )
        if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
            raise UnsupportedError(
                "ckptsync cannot sync a bitsandbytes model, as in QLoRA, exactly. Load it in BF16, FP16 or FP32."
            )

    def send_to_server(self) -> None:
        """Rollouts will come from a server, which needs an address to follow. A store will do."""
        if self._given is None and self._store is None:
            raise InputError(
                "A server needs an address to follow. Pass publisher= what `ckptsync serve` has as --from, such as "
                '"tcp://127.0.0.1:5557".'
            )
        if self._given is None:
            self._given, self._store = self._store, None

    def send_to_engine(self, llm: Any) -> None:
        """Rollouts will come from this engine in the trainer's process."""
        self._llm = llm

    @property
    def is_open(self) -> bool:
        return self._publisher is not None

    @contextlib.contextmanager
    def opened(self) -> Iterator[Publisher]:
        """The publisher, which stays open until the outermost such block ends. So does the match."""
        if self._publisher:
            yield self._publisher
            return
        self.step = None
        with contextlib.ExitStack() as stack:
            publisher = self._given
            if not isinstance(publisher, Publisher):
                group = dist.group.WORLD if dist.is_initialized() else None
                publisher = stack.enter_context(Publisher(publisher, group=group, store=self._store))
            if self._llm is not None:
                stack.enter_context(attach(self._llm, publisher))
            self._publisher, self.address = publisher, publisher.address
            try:
                yield publisher
            finally:
                if self._match:
                    self._match.undo()
                self._publisher = self._match = None

    def publish(self, number: int, tag: int) -> Report:
        """Returns once the model is served, under a label made of the main process's `number` and `tag`."""
        trainer, self.step = self._trainer, None
        number, tag = broadcast(torch.tensor([number, tag], device=trainer.accelerator.device)).tolist()
        timeout = max(LEAST_TIMEOUT_S, trainer.args.vllm_server_timeout)
        is_server = self._llm is None
        with self.opened() as publisher:
            if is_server:
                publisher.wait_for(1, trainer.args.vllm_server_timeout)
            if self._wants_match and not self._match:  # not sooner, since the model must be wrapped and sharded
                self._match = publisher.match(trainer.model, timeout=timeout)
            # A publish to a store waits for no server unless it is told to.
            least = 1 if is_server and publisher.address.startswith(STORE_SCHEMES) else None
            self.report = publisher.publish(trainer.model, label(number, tag), timeout=timeout, min_replicas=least)
        self.step = trainer.state.global_step
        self._unlogged[trainer.model.training].append(self.report)
        return self.report

    def take_metrics(self) -> dict[str, float]:
        """The mean cost of the syncs since the last call, named as TRL names its own metrics."""
        is_training = self._trainer.model.training
        if not (reports := self._unlogged.pop(is_training, None)):
            return {}
        prefix = "sync/" if is_training else "eval_sync/"
        return {prefix + name: statistics.fmean(getattr(report, name) for report in reports) for name in METRICS}

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Around the sync that follows the last step. If it raised, the caller could not save a finished run."""
        try:
            yield
        except SyncError as error:
            log.error(f"Training is complete, but vLLM lacks its final weights. {error}")
        finally:
            self._unlogged.clear()


def new_tag() -> int:
    """A step's number alone would let another run's weights pass for this one's."""
    return secrets.randbits(32)


def label(number: int, tag: int) -> str:
    return f"{number}-{tag:08x}"
