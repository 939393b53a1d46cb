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
    """A box of one of the tensors that a format makes of a weight."""

    name: str
    shape: Shape
    box: Box
    dtype: str


class Format(msgspec.Struct, frozen=True, array_like=True, cache_hash=True, tag=True):
    """How one weight is stored.

    This base class is a format whose tensors ckptsync only passes on. A format that it can quantize to overrides the
    methods for shapes, statistics and the kernel.
    """

    weight: str  # its name when it is unquantized
    tensors: Names  # they come all together or not at all, the values first
    fused: Names = ()  # all the weights that share its statistics, if others do

    quantizes = False
    packing = 1  # values in each stored element, along the last dimension

    def renamed(self, rename: Callable[[str], str]) -> Self:
        return msgspec.structs.replace(self, weight=rename(self.weight), tensors=tuple(map(rename, self.tensors)))

    def short(self) -> Self:
        """The same format without the module's name, which each slice has. So a large layout fits in one frame."""
        return self.renamed(lambda name: name.rpartition(".")[2])

    # Shapes and alignment

    def units(self, shape: Shape) -> Shape:
        """The alignment: a box of the weight with its edges on multiples of these can be encoded by itself."""
        return (1,) * len(shape)

    def stored(self, shape: Shape, box: Box) -> list[Stored]:
        """What `encode` makes of an aligned box, the values first. The rest of `tensors` is made of the statistics."""
        return []

    def fits(self, tensors: Mapping[str, tuple[Shape, torch.dtype]]) -> bool:
        """Whether tensors have the shapes and dtypes that this format makes. The kernels rely on this check."""
        return True

    # Statistics

    def statistics(self, shape: Shape) -> torch.Tensor | None:
        """The starting value of what `encode` must know of the whole weight, or None. Parts combine by maximum."""
        return None

    def measure(self, statistics: torch.Tensor, part: torch.Tensor, corner: Shape) -> None:
        """Raises `statistics` to cover the box `part`, which starts at `corner`. NaN or infinity must show in them."""
        raise NotImplementedError

    def from_statistics(self, name: str, statistics: torch.Tensor) -> torch.Tensor:
        """Makes the whole tensor `name`, one of those that depend on the statistics alone."""
        raise NotImplementedError

    # The kernel

    @property
    def in_one_pass(self) -> Scheme | None:
        """The scheme with which the publisher's pass can do the work of `encode`, or None if it cannot."""
        return None

    @property
    def rounded_to(self) -> torch.dtype:
        """The dtype in which a saved checkpoint would have held the weight."""
        return torch.bfloat16

    def encode(self, part: torch.Tensor, corner: Shape, statistics: torch.Tensor | None) -> list[torch.Tensor] | None:
        """Quantizes a box into the tensors of `stored`, on the host. Returns None if it has NaN or infinity."""
        raise NotImplementedError

    def round_trip(self, weight: torch.Tensor, statistics: torch.Tensor | None, out: torch.Tensor) -> None:
        """Quantizes a whole matrix, and dequantizes it into `out`. It neither waits for a GPU nor checks values.

        `out` is contiguous, in any float dtype. `out` and `statistics` are on the weight's device.
        """
        raise NotImplementedError

    # Tensors that someone else has quantized

    def check_source(self, given: str, is_unquantized: bool, dtype: torch.dtype) -> None:
        """Refuses a weight in a dtype that this format cannot take. `given` is the source's name for it."""
        if is_unquantized and not self.quantizes:
            raise InputError(
                f"{given} is {dtype}, but the served model holds {self.weight} in a format that ckptsync does not "
                f"quantize to. Quantize it with the tool that made the checkpoint, and publish {self.members}."
            )

    def check(self, name: str, tensor: torch.Tensor, corner: Shape) -> None:
        """Refuses bad values in a box of one of `tensors`, which is on the host."""
        if tensor.dtype == FP8:
            refuse_nan_codes(name, tensor, corner)

    def check_together(self, tensors: list[torch.Tensor]) -> None:
        """Refuses tensors of `stored` that are each sound, but do not go together."""

    @property
    def members(self) -> str:
        return " and ".join(self.tensors)

    @property
    def cure(self) -> str:
        if self.quantizes:
            return "Quantize as the served checkpoint was, or publish the weight unquantized."
        return "Quantize as the served checkpoint was."

    def incomplete(self, given: list[str]) -> InputError:
        absent = ", ".join(name for name in self.tensors if name not in given)
        return InputError(f"{given[0]} comes without {absent}. Publish {self.members} together.")

    def misshapen(self, name: str, shape: Shape, wanted: Shape) -> InputError:
        return InputError(
            f"{name} has shape {list(shape)}, but in the served model's format it has {list(wanted)}. {self.cure}"
        )


def stray_scales(name: str, weight: str) -> InputError:
    return InputError(f"{name} comes without {weight} in FP8. Give both, or leave the scales out.")
