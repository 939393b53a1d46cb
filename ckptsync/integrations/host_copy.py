"""A replica that is only a mirror, for a framework that loads the weights into its engine by itself."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import torch

from ckptsync.errors import ReplicaError
from ckptsync.formats.scheme import SCALE_SUFFIX
from ckptsync.processes import this_process
from ckptsync.replica.connection import LEAD, Replies, Stop, converse
from ckptsync.replica.identity import Identity
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.receiver import Receiver
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import (
    AgentHello,
    Check,
    Commit,
    Failed,
    Frames,
    Label,
    Message,
    Serving,
    Verified,
    Verify,
    Welcome,
)
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, dtype_name, whole

POLL_S = 0.2


class Spec(NamedTuple):
    """A tensor without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Spec":
        return cls(name, tuple(tensor.shape), dtype_name(tensor.dtype))

    @property
    def published(self) -> str:
        """Its name in a source. Scales are plain tensors here, which the publisher must not pair with a weight."""
        return f"{self.name}_" if self.name.endswith(SCALE_SUFFIX) else self.name


class _Taker:
    """Speaks for a replica of one receiver, until it holds the wanted version. There is no model to commit to."""

    senders: frozenset[str] = frozenset()

    def __init__(self, receiver: Receiver, wanted: Label) -> None:
        self._receiver, self._wanted = receiver, wanted
        self.name, self.done = Identity.new().name, Stop()

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        match message:
            case Welcome():
                return [(LEAD, AgentHello(self.name, 1, None, 0, 0, "", this_process()))]
            case Verify():
                return [(LEAD, Verified(message.ticket, Check(None, "It is still fetching its weights.")))]
            case Commit():
                try:
                    self._receiver.claim(message.attempt)
                except ReplicaError as error:
                    self._receiver.drop()
                    return [(LEAD, Failed(message.attempt, str(error)))]
                self._receiver.accept()
                if message.version == self._wanted:
                    self.done.set()
                return [(LEAD, Serving(message.attempt, 0.0))]
        return []

    def idle(self, now: float) -> Replies:
        return []


class HostCopy:
    """The trainer's tensors in host memory.

    It is connected only during `fetch`, so no update can reach them while they are being read.
    """

    def __init__(self, layout: list[Spec]) -> None:
        self._layout = layout
        # As buffers, they take no copy on the trainer's GPU, and may hold infinities.
        slices = [
            Slice(spec.published, spec.shape, whole(spec.shape), spec.dtype, role="buffer")
            for spec in layout
            if all(spec.shape)
        ]
        empty = [spec.published for spec in layout if not all(spec.shape)]
        self._mirror = Mirror(Layout(tuple(slices), ignored=tuple(empty)))
        self._receiver, self._turn = Receiver(self._mirror), threading.Lock()
        self._version: Label | None = None  # that may be read

    def fetch(self, endpoint: Endpoint, version: Label, check: Callable[[], None]) -> None:
        """Returns once it holds `version`. `check` is called meanwhile, and raises to give up."""
        with self._turn, ThreadPoolExecutor(1, "ckptsync-agent") as pool:
            self._version, taker = None, _Taker(self._receiver, version)
            self._receiver.connect(endpoint, taker.name)
            try:
                talk = pool.submit(converse, endpoint, taker, taker.done)
                while not wait([talk], POLL_S).done:
                    check()
                talk.result()
            finally:
                taker.done.set()
                pool.shutdown()
                self._receiver.disconnect()
            self._version = version

    def read(self, version: Label, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields a copy of each tensor of the version that was fetched. The reader may keep or change it."""
        if self._version == version:
            with self._turn:
                self._mirror.check()
        numbers = {piece.name: number for number, piece in enumerate(self._mirror.layout.slices)}
        for spec in self._layout:
            if self._version == version:
                tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
                if (number := numbers.get(spec.published)) is not None:
                    tensor.copy_(self._mirror.layout.slices[number].values(self._mirror.bytes_of(number)))
            if self._version != version:  # after copying, since a fetch on another thread may have begun meanwhile
                raise ReplicaError(f"A later update began before version {version!r} had been read. Update again.")
            yield spec.name, tensor
