"""One tensor of a source, before it has a served name."""

from typing import NamedTuple

import torch

from ckptsync.device.storage import check_memory
from ckptsync.errors import InputError
from ckptsync.formats.base import Box, Shape
from ckptsync.source import dtensors, zero
from ckptsync.source.lora import Adapter
from ckptsync.source.shard import Offset, Shard
from ckptsync.weights.slice import whole


class Named(NamedTuple):
    """A tensor or a shard of one, with all that the source tells of it. Only a module tells more than `place`."""

    name: str
    tensor: torch.Tensor  # may be a DTensor
    place: tuple[Shape, Offset] | None = None  # if `tensor` is that of a `Shard`: its shape and offset
    buffer: bool = False
    persistent: bool = True
    adapters: tuple[Adapter, ...] = ()  # still to be added, in this order
    saved: str | None = None  # its name in a transformers checkpoint, where that differs
    conversion: tuple[str, ...] = ()  # the steps by which transformers rearranges its values when it saves them
    owner: torch.nn.Module | None = None  # fused experts: the module that has told the next two
    transposed: bool | None = None  # fused experts: [expert, in, out] rather than [expert, out, in]
    interleaved: bool = False  # fused experts: gate and up alternate
    fault: str | None = None  # why its adapters cannot be read
    held: bool = False  # the mirror has its values already, so only its adapters are read

    @classmethod
    def of(cls, name: str, value: torch.Tensor | Shard) -> "Named":
        value = zero.as_shard(value)
        return cls(name, value.tensor, (value.shape, value.offset)) if isinstance(value, Shard) else cls(name, value)

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor."""
        return self.place[0] if self.place else tuple(self.tensor.shape)

    @property
    def is_sharded(self) -> bool:
        """Whether other ranks may hold some of it."""
        return self.place is not None or dtensors.is_dtensor(self.tensor)

    def values(self) -> torch.Tensor:
        """`tensor`, once it is known to be readable."""
        if self.fault:
            raise InputError(self.fault)
        (check_memory if self.place else dtensors.check_local_memory)(self.name, self.tensor)
        return self.tensor.detach()

    def views(self) -> list[tuple[Box, torch.Tensor]]:
        """The boxes that this rank holds, each with its values. It neither copies nor communicates."""
        values = self.values()
        if not self.is_sharded:
            return [(whole(values.shape), values)]
        shards = [Shard(values, *self.place)] if self.place else dtensors.shards_of(self.name, values)
        return [view for shard in shards for view in shard.views(self.name)]
