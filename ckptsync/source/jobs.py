"""What the pass is to do, as a table: each row makes one tile of the mirror out of a matrix in the source."""

from typing import NamedTuple

import numpy as np

from ckptsync.formats.casts import BF16, FP8, FP16, FP32, RAW

__all__ = ["BF16", "FP8", "FP16", "FP32", "JOB", "RAW"]


class Job(NamedTuple):
    """How to make one tile."""

    address: int  # of the first value. There are as many rows, and values in each, as the tile has.
    row_stride: int  # in bytes
    column_stride: int  # in bytes; 1 for RAW
    given: int  # the source's kind: RAW, BF16, FP16 or FP32
    stored: int  # the tile's kind: RAW if the source's is. FP8 is block FP8, and the others are casts.
    tile: int  # a row of the mirror's boxes
    # The rest is for FP8 alone. The tile starts on a block's corner.
    scales: int = -1  # the tile of its float32 scales
    height: int = 0  # of a block, which may exceed the tile's
    width: int = 0
    rounding: int = 0  # BF16 or FP16
    ue8m0: int = 0


JOB = np.dtype([(field, np.int64) for field in Job._fields])
