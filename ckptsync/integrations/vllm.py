"""ckptsync as a backend of vLLM's `WeightTransferTrainerFactory`. Importing this module registers it."""

from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, ClassVar, Self

from vllm.distributed.weight_transfer.base import ModuleSource, TrainerInitInfo, TrainerWeightTransferEngine

from ckptsync.engines.vllm.keys import NAME
from ckptsync.engines.vllm.plugin import register_trainer
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.ranks.group import has_ranks
from ckptsync.publish.request import Encoding
from ckptsync.publish.update import Report
from ckptsync.source.read import Source
from ckptsync.transport.endpoint import STORE_SCHEMES
from ckptsync.transport.messages import Label

__all__ = ["CkptsyncTrainerInitInfo"]


@dataclass
class CkptsyncTrainerInitInfo(TrainerInitInfo):
    """The backend's settings. `address`, `encoding`, `token`, `group` and `store` are the `Publisher`'s.

    No sync starts until `replicas` engines are connected: by default one for each actor of a Ray client, or else
    one. `timeout` bounds that wait, and then the sync.
    """

    backend: ClassVar[str] = NAME

    address: str
    _: KW_ONLY
    replicas: int | None = None
    timeout: float = 600
    encoding: Encoding = "auto"
    token: str | None = field(default=None, repr=False)
    group: Any = None
    store: str | None = None


class TrainerEngine(TrainerWeightTransferEngine):
    """Publishes a `WeightSource`. It never calls the client: engines dial the publisher, and commit by themselves."""

    init_info_cls = CkptsyncTrainerInitInfo

    def __init__(self, info: CkptsyncTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._replicas = len(getattr(client, "handles", [client])) if info.replicas is None else info.replicas
        self._timeout = info.timeout
        self._publisher = None
        if isinstance(info.address, str) and info.address.startswith(STORE_SCHEMES):
            raise InputError(
                f"send_weights returns once every engine has the weights, and the store {info.address} cannot tell "
                "which engines follow it. Give an address that they dial, such as tcp://HOST:PORT, and this as store=."
            )
        if info.is_sender or has_ranks(info.group):
            self._publisher = Publisher(
                info.address, encoding=info.encoding, token=info.token, group=info.group, store=info.store
            )

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> Self:
        _check_source(source)
        engine = cls(_as_info(init_info), client, source)
        try:
            engine._wait_for_replicas()
        except BaseException:
            engine.shutdown()
            raise
        return engine

    def _wait_for_replicas(self) -> None:
        if self._publisher:
            self._publisher.wait_for(self._replicas, self._timeout)

    def send_weights(self, version: Label | None = None) -> Report | None:
        """Returns once every connected engine holds the source's weights. An engine that was paused stays so."""
        if self._publisher is None:  # outside torch.distributed, so it can only keep the source's collectives in step
            for _ in self.source.iter_full():
                pass
            return None
        self._wait_for_replicas()
        return self._publisher.publish(self._weights(), version, timeout=self._timeout)

    def _weights(self) -> Source:
        if type(self.source) is ModuleSource:  # the module has buffers too, and its shards need no gathering
            return self.source._module
        # Every owner yields a tensor. As with vLLM's NCCL backend, the first sends it.
        senders = {meta.name: meta.owners[0] for meta in self.source.metadata if meta.owners}
        return (pair for pair in self.source.iter_full() if senders.get(pair[0], 0) == self.rank)

    def shutdown(self) -> None:
        if self._publisher:
            self._publisher.close()


def _as_info(given: Any) -> CkptsyncTrainerInitInfo:
    """Takes any object with our fields. The factory goes by `backend` alone, so callers need not import our class."""
    names = [each.name for each in fields(CkptsyncTrainerInitInfo) if hasattr(given, each.name)]
    if not {"address", "rank"} <= set(names):
        raise InputError(
            f"The init info of the {NAME} backend needs `rank`, and the `address` that the engines dial, such as "
            "tcp://127.0.0.1:5557. Use ckptsync.integrations.vllm.CkptsyncTrainerInitInfo."
        )
    return CkptsyncTrainerInitInfo(**{name: getattr(given, name) for name in names})


def _check_source(source: Any) -> None:
    if not hasattr(source, "implements_iter_full"):
        raise InputError(f"source must be a WeightSource, such as ModuleSource(model), not {type(source).__name__}.")
    if not source.implements_iter_full():
        raise UnsupportedError(
            f"{type(source).__name__} has no iter_full(), which the {NAME} backend reads. Add it, or give the shards "
            "as DTensors in a ModuleSource."
        )


register_trainer()
