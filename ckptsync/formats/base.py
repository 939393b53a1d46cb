"""How a weight becomes the tensors that a checkpoint stores."""

from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple, Self

import msgspec
import torch

from ckptsync import limits
from ckptsync.errors import InputError
from ckptsync.formats.checks import refuse_nan_codes
from ckptsync.formats.scheme import FP8, Scheme

Shape = tuple[int, ...]
Box = Annotated[tuple[tuple[int, int], ...], limits.DIMENSIONS.length]  # (start, stop) for each dimension
Names = Annotated[tuple[str, ...], limits.TENSORS.length]


class Stored(NamedTuple):
    name: str
    shape: Shape
    box: Box
    dtype: str


class Format(msgspec.Struct, frozen=True, array_like=True, cache_hash=True, tag=True):
    """As it stands, a format that ckptsync only passes on. One that it quantizes to overrides the rest."""

    weight: str  # its name when it is unquantized
    tensors: Names  # they come all together or not at all, the values first
    fused: Names = ()  # all the weights that share its statistics, if others do

    quantizes = False
    packing = 1  # values in each stored element, along the last dimension

    def renamed(self, rename: Callable[[str], str]) -> Self:
        return msgspec.structs.replace(self, weight=rename(self.weight), tensors=tuple(map(rename, self.tensors)))

    def short(self) -> Self:
        """Without the module's name, which each slice has already. That keeps a large model's layout in one frame."""
        return self.renamed(lambda name: name.rpartition(".")[2])

    # Shapes and alignment

    def units(self, shape: Shape) -> Shape:
        """A box of the weight with its edges on multiples of these can be encoded by itself."""
        return (1,) * len(shape)

    def stored(self, shape: Shape, box: Box) -> list[Stored]:
        """What `encode` makes of such a box, the values first. Any other of `tensors` comes of the statistics."""
        return []

    def fits(self, tensors: Mapping[str, tuple[Shape, torch.dtype]]) -> bool:
        """Whether a worker's tensors are such as this format makes. The kernels rely on it."""
        return True

    # Statistics

    def statistics(self, shape: Shape) -> torch.Tensor | None:
        """Zeros, if encoding a box takes something of the whole weight. Parts are combined by their maximum."""
        return None

    def measure(self, statistics: torch.Tensor, part: torch.Tensor, corner: Shape) -> None:
        """NaN or infinity in `part` must show in them."""
        raise NotImplementedError

    def from_statistics(self, name: str, statistics: torch.Tensor) -> torch.Tensor:
        """The whole of that tensor."""
        raise NotImplementedError

    # The kernel

    @property
    def in_one_pass(self) -> Scheme | None:
        """If the fused pass can do the work of `encode`."""
        return None

    @property
    def rounded_to(self) -> torch.dtype:
        """What a saved checkpoint would have held the weight in."""
        return torch.bfloat16

    def encode(self, part: torch.Tensor, corner: Shape, statistics: torch.Tensor | None) -> list[torch.Tensor] | None:
        """The tensors of `stored`, on the host. None if `part` has NaN or infinity."""
        raise NotImplementedError

    def round_trip(self, weight: torch.Tensor, statistics: torch.Tensor | None, out: torch.Tensor) -> None:
        """Fills `out` with what the encoding of a whole matrix stands for. It does not wait for a GPU, or check values.

        `out` is contiguous, in any float dtype. It and `statistics` are on the weight's device.
        """
        raise NotImplementedError

    # Tensors that someone else has quantized

    def check_source(self, given: str, is_unquantized: bool, dtype: torch.dtype) -> None:
        """`given` is the source's name for the weight."""
        if is_unquantized and not self.quantizes:
            raise InputError(
                f"{given} is {dtype}, but the served model holds {self.weight} in a format that ckptsync does not "
                f"quantize to. Quantize it with the tool that made the checkpoint, and publish {self.members}."
            )

    def check(self, name: str, tensor: torch.Tensor, corner: Shape) -> None:
        """A box of one of `tensors`, on the host."""
        if tensor.dtype == FP8:
            refuse_nan_codes(name, tensor, corner)

    def check_together(self, tensors: list[torch.Tensor]) -> None:
        """Those of `stored`."""

    @property
    def members(self) -> str:
        return " and ".join(self.tensors)

    @property
    def cure(self) -> str:
        return f"Quantize as the served checkpoint was{', or publish the weight unquantized' * self.quantizes}."

    def incomplete(self, given: list[str]) -> InputError:
        absent = ", ".join(name for name in self.tensors if name not in given)
        return InputError(f"{given[0]} comes without {absent}. Publish {self.members} together.")

    def misshapen(self, name: str, shape: Shape, wanted: Shape) -> InputError:
        return InputError(
            f"{name} has shape {list(shape)}, but in the served model's format it has {list(wanted)}. {self.cure}"
        )


def stray_scales(name: str, weight: str) -> InputError:
    return InputError(f"{name} comes without {weight} in FP8. Give both, or leave the scales out.")
