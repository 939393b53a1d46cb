"""A backend for verl 0.9's `CheckpointEngineRegistry`. verl imports this module through an entry point.

The trainer's first rank publishes, and each rollout worker keeps a copy in host memory, from which verl loads its
engine. Replicas must know the tensors' names and shapes before they dial, and those are known only once the first
update is under way. So they go through Ray's key-value store, as does the reason why an update was not sent.
"""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put  # as of Ray 2.61
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from ckptsync.errors import DeadlineError, InputError, ReplicaError, describe, printable
from ckptsync.integrations.host_copy import POLL_S, HostCopy, Spec
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.update import Report
from ckptsync.source.dtensors import awaited, check_local_memory
from ckptsync.transport import Endpoint
from ckptsync.transport.endpoint import RAY_SCHEME, STORE_SCHEMES

Weights = Iterable[tuple[str, torch.Tensor]]

GRACE_S = 30.0  # beyond `timeout`, so that the trainer's own reason arrives first
_STAYS_FP32 = re.compile(r"(gate|router)\.|scale")  # an engine may hold these in FP32

_post = partial(_internal_kv_put, namespace="ckptsync")
_look_up = partial(_internal_kv_get, namespace="ckptsync")


class Round(NamedTuple):
    """One update, as the trainer's first rank announces it."""

    address: str
    job: str  # differs between publishers at one address
    number: int  # the version's label, since verl's `global_steps` may repeat or be None
    workers: int = 0

    @property
    def layout_key(self) -> str:
        return f"{self.job}/layout"

    @property
    def failure_key(self) -> str:
        return f"{self.job}/failure/{self.number}"


@CheckpointEngineRegistry.register("ckptsync")
class CkptsyncCheckpointEngine(CheckpointEngine):
    """Sends verl's weight updates as deltas.

    verl passes `is_master`, and `bucket_size`, which is of no use here. The other arguments are its `engine_kwargs`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        address: str | None = None,
        rollout_dtype: str | None = None,
        timeout: float = 600,
        **unknown: object,
    ) -> None:
        if unknown:
            raise InputError(f"The ckptsync backend takes address, rollout_dtype and timeout, not {min(unknown)}.")
        if rollout_dtype not in (None, "bfloat16", "float16"):
            raise InputError(f"rollout_dtype must be bfloat16 or float16, or be left out, not {rollout_dtype!r}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if isinstance(address, str) and address.startswith(STORE_SCHEMES):
            raise InputError(
                f"The ckptsync backend cannot use the store {address}, since verl's workers fetch from the trainer. "
                "Give a tcp:// address, or leave it out."
            )
        self._rounding, self._timeout = rollout_dtype and getattr(torch, rollout_dtype), float(timeout)
        self._job, self._rounds = secrets.token_hex(8), 0
        self._round: Round | None = None
        self._publisher = Publisher(address or f"{RAY_SCHEME}verl-{self._job}") if is_master else None
        self._layout: dict[str, Spec] = {}
        self._copies: dict[str, HostCopy] = {}  # of the current job alone

    def prepare(self) -> Round | None:
        self._rounds += 1
        return Round(self._publisher.address, self._job, self._rounds) if self._publisher else None

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[Round | None]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        if len(rounds := [each for each in metadata if each]) != 1:
            raise InputError(f"One rank of the trainer must be made with is_master=True, but {len(rounds)} were.")
        update = rounds[0]._replace(workers=rollout_world_size)
        return {"update": [update] * actor_wg_world_size}, {"update": [update] * rollout_world_size}

    def init_process_group(self, update: Round) -> None:
        self._round = update

    def finalize(self) -> None:
        """Ends an update. Both sides keep their copies, as the base of the next delta."""
        self._round = None

    def _current(self) -> Round:
        if self._round is None:
            raise InputError("Before each update, call prepare, build_topology and init_process_group.")
        return self._round

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> dict[str, float]:
        """Publishes, and returns metrics for verl's log. It blocks the loop, whose thread runs the collectives."""
        update, weights = self._current(), iter(weights)
        try:
            if self._publisher is None or not update.workers:
                return {}
            report = self._publish(self._publisher, update, self._rounded(weights))
            return {"ckptsync/wire_bytes": report.wire_bytes, "ckptsync/total_s": report.total_s}
        except Exception as error:
            _post(update.failure_key, describe(error).encode(errors="replace"))
            raise
        finally:
            for _ in weights:  # each tensor is gathered by all ranks, which would wait for this one
                pass

    def _rounded(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            check_local_memory(name, awaited(tensor))  # it is converted or copied before the publisher sees it
            rounds = tensor.dtype == torch.float32 and tensor.dim() > 1 and not _STAYS_FP32.search(name)
            yield name, tensor.detach().to(self._rounding if self._rounding and rounds else tensor.dtype)

    def _publish(self, publisher: Publisher, update: Round, weights: Weights) -> Report:
        deadline = time.monotonic() + self._timeout
        if not self._layout:
            weights = [(name, tensor.to("cpu", copy=True)) for name, tensor in weights]
            if not any(tensor.numel() for _, tensor in weights):
                raise InputError("The trainer gave no weights. Nothing was sent.")
            layout = {name: Spec.of(name, tensor) for name, tensor in weights}
            _post(update.layout_key, msgspec.msgpack.encode(list(layout.values())))
            self._layout = layout
        left = max(deadline - time.monotonic(), 0)
        return publisher.publish(
            _checked(weights, self._layout), update.number, timeout=left, min_replicas=update.workers
        )

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Yields the update's tensors, once all have arrived and matched their digests."""
        update, device = self._current(), torch.accelerator.current_accelerator(check_available=True)
        check = partial(self._check, update, time.monotonic() + self._timeout + GRACE_S)
        copy = await asyncio.to_thread(self._fetch, update, check)
        for pair in copy.read(update.number, device or torch.device("cpu")):
            yield pair

    def _fetch(self, update: Round, check: Callable[[], None]) -> HostCopy:
        endpoint = Endpoint.parse(update.address)
        if update.job not in self._copies:
            while (layout := _look_up(update.layout_key)) is None:
                check()
                time.sleep(POLL_S)
            self._copies = {update.job: HostCopy(msgspec.msgpack.decode(layout, type=list[Spec]))}
        (copy := self._copies[update.job]).fetch(endpoint, update.number, check)
        return copy

    def _check(self, update: Round, deadline: float) -> None:
        unchanged = "This worker has loaded nothing."
        if failure := _look_up(update.failure_key):
            raise ReplicaError(f"The trainer's update failed. {printable(failure.decode())} {unchanged}")
        if self._round != update:
            raise ReplicaError(f"Update {update.number} was given up for a later one. {unchanged}")
        if time.monotonic() > deadline:
            raise DeadlineError(
                f"No weights came from {update.address} in {self._timeout + GRACE_S:g} s. {unchanged} Check the "
                "trainer's log, or raise the backend's timeout."
            )


def _checked(weights: Weights, layout: dict[str, Spec]) -> Iterator[tuple[str, torch.Tensor]]:
    """Refuses tensors that differ in form from the first update's, which the publisher would convert or misexplain."""
    missing, cure = dict(layout), "Every update must have the tensors of the first."
    for name, tensor in weights:
        if (spec := Spec.of(name, tensor)) != (first := layout.get(name)):
            was = f"{first.dtype} of shape {list(first.shape)}" if first else "absent"
            raise InputError(f"{name} is {spec.dtype} of shape {list(spec.shape)}, but was {was}. {cure}")
        missing.pop(name, None)
        yield spec.published, tensor
    if missing:
        raise InputError(f"{next(iter(missing))} is missing. {cure}")
