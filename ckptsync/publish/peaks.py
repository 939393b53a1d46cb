"""The largest magnitudes in a source's weights, for formats whose scales reach beyond what one worker holds."""

from collections.abc import Callable, Iterable

import torch

from ckptsync.errors import InputError
from ckptsync.publish.fit import Fit
from ckptsync.publish.shard import Shard
from ckptsync.quant.checks import is_finite
from ckptsync.quant.scaling import Scaling, raise_peaks, scales_for
from ckptsync.wire.slices import Format

POOLED_BYTES = 16 << 20  # for each call of a reduction


class Peaks:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._grids: dict[tuple[str, Scaling], torch.Tensor] = {}

    def _grids_of(self, name: str) -> dict[Scaling, torch.Tensor]:
        shape, grids = self._fit.catalog.wanted[name][0].shape, {}
        for scaling in (form.scaling for form in self._fit.catalog.formats[name]):
            assert scaling
            zeros = torch.zeros(scaling.grid(shape), dtype=torch.float32)
            grids[scaling] = self._grids.setdefault((name, scaling), zeros)
        return grids

    def measure(self, shard: Shard) -> None:
        for scaling, grid in self._grids_of(shard.name).items():
            raise_peaks(grid, shard.tensor, tuple(start for start, _ in shard.box), scaling)
            if not is_finite(grid):
                shard.refuse_non_finite(getattr(torch, scaling.rounding))

    def pool(self, names: Iterable[str], maximum: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Every rank calls it with the same names. `maximum` takes that of a vector over all ranks."""
        batches, room = list[list[torch.Tensor]](), 0
        for grid in (grid for name in sorted(names) for grid in self._grids_of(name).values()):
            if room <= 0:
                batches, room = [*batches, []], POOLED_BYTES
            batches[-1].append(grid.view(-1))
            room -= grid.nbytes
        for batch in batches:
            for own, pooled in zip(batch, maximum(torch.cat(batch)).split(list(map(len, batch))), strict=True):
                own.copy_(pooled)

    def cover(self, name: str) -> bool:
        """Whether every weight that shares a scale with this one has been measured."""
        forms = self._fit.catalog.formats.get(name, ())
        return all((other, form.scaling) in self._grids for form in forms for other in form.fused)

    def scales(self, form: Format) -> torch.Tensor:
        assert form.scaling
        peaks = torch.stack([self._grids[name, form.scaling] for name in form.fused or [form.weight]]).amax(0)
        scales = scales_for(peaks, form.scaling)
        if scales.min() < torch.finfo(torch.float32).tiny:
            raise InputError(
                f"{form.weight} has values so near zero that the served format has no usable scale for them. "
                "Serve the model in block FP8, which puts a floor under its scales."
            )
        return scales
