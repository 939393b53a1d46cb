"""Where each byte of the mirror lies in live tensors while they are in the checkpoint's layout."""

from typing import Any

import numpy as np

from ckptsync.device.jit import cached_njit
from ckptsync.device.patch import Edits
from ckptsync.device.upload import Copy
from ckptsync.receive.mirror import Mirror


def _rows(live: Any, mirrored: Any) -> tuple[int, int, int, int] | None:
    """A copy as (rows, bytes in each, the mirror's pitch, the live pitch), if it is that simple."""
    if live.dtype != mirrored.dtype or not live.numel():
        return None
    width, outer = live.itemsize, list[tuple[int, ...]]()
    for size, *strides in reversed(list(zip(live.shape, mirrored.stride(), live.stride(), strict=True))):
        pitches = [stride * live.itemsize for stride in strides]
        if size > 1 and not outer and pitches == [width, width]:
            width *= size
        elif size > 1:
            outer.append((size, *pitches))
    rows, pitch, live_pitch = outer[0] if outer else (1, width, width)
    return (rows, width, pitch, live_pitch) if len(outer) <= 1 and min(pitch, live_pitch) >= width else None


@cached_njit(nogil=True)
def _follow(routes: Any, firsts: Any, lasts: Any, positions: Any, data: Any, addresses: Any, values: Any) -> int:
    count = 0
    for number in range(len(routes)):
        start, address, rows, width, pitch, live_pitch = routes[number]
        for position in positions[firsts[number] : lasts[number]]:
            row, column = (0, position - start) if rows == 1 else divmod(position - start, pitch)
            if column < width:
                addresses[count], values[count] = address + row * live_pitch + column, data[position]
                count += 1
    return count


def merged(positions: list[np.ndarray]) -> np.ndarray:
    """In one rising array."""
    rising = np.concatenate([np.empty(0, np.int64), *positions])
    if (rising[1:] < rising[:-1]).any():
        rising.sort()
    return rising


class Routes:
    def __init__(self, mirror: Mirror, copies: list[Copy]) -> None:
        self._data, origin = mirror.data, mirror.data.ctypes.data
        table = [(m.data_ptr() - origin, live.data_ptr(), *(_rows(live, m) or (0, 0, 0, 0))) for live, m in copies]
        self.table = np.array(table, np.int64).reshape(-1, 6)
        self._starts, _, rows, widths, pitches, _ = self.table.T
        self._stops = self._starts + (rows - 1) * pitches + widths
        self.routed = rows > 0  # for each copy, whether `edits` can serve it
        self.slices = np.searchsorted(mirror.needs.offsets, self._starts, side="right") - 1

    def edits(self, positions: list[np.ndarray], chosen: np.ndarray) -> Edits:
        """Takes the mirror's bytes at `positions` to the copies for which `chosen` is true."""
        return self.follow(merged(positions), chosen)

    def follow(self, rising: np.ndarray, chosen: np.ndarray) -> Edits:
        """As `edits`, at the cost of the chosen copies alone. `chosen` may also list their numbers."""
        firsts, lasts = (np.searchsorted(rising, edges[chosen]) for edges in (self._starts, self._stops))
        most = int((lasts - firsts).sum())
        addresses, values = np.empty(most, np.int64), np.empty(most, np.uint8)
        count = _follow(self.table[chosen], firsts, lasts, rising, np.asarray(self._data), addresses, values)
        return Edits(addresses[:count], values[:count])
