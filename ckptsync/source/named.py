"""One tensor of a source, before it has a served name."""

from typing import NamedTuple

import torch

from ckptsync.errors import InputError
from ckptsync.source import dtensors
from ckptsync.source.lora import Adapter


class Named(NamedTuple):
    """Only a module can tell more than the first two fields."""

    name: str
    tensor: torch.Tensor  # may be a DTensor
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

    def values(self) -> torch.Tensor:
        if self.fault:
            raise InputError(self.fault)
        dtensors.check_local_memory(self.name, self.tensor)
        return self.tensor.detach()
