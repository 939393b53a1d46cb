"""What one process holds of one tensor."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ckptsync.formats.base import Box
from ckptsync.formats.checks import refuse_non_finite


class ServedShard(NamedTuple):
    name: str  # the served model's
    shape: tuple[int, ...]  # of the whole tensor
    box: Box
    tensor: torch.Tensor  # the values of `box`, with any strides
    lasting: bool  # they stay as they are until `publish` returns; otherwise only until the next shard is taken
    buffer: bool = False  # a module's buffer, whose copies on several ranks may differ
    merge: Callable[[torch.Tensor], torch.Tensor] | None = None  # gives a new tensor, with adapters added

    def merged(self) -> "ServedShard":
        """With the values to publish. They may take memory, so do not keep the result."""
        return self._replace(tensor=self.merge(self.tensor), lasting=False, merge=None) if self.merge else self

    def refuse_non_finite(self, dtype: torch.dtype, allow_inf: bool = False) -> None:
        refuse_non_finite(self.name, self.tensor, dtype, allow_inf, corner=[start for start, _ in self.box])
