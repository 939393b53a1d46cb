"""The shard that this rank holds of a DeepSpeed ZeRO-3 parameter. It does not import DeepSpeed."""

import sys
from typing import Any

import torch.distributed as dist

from ckptsync.source.shard import Shard


def is_in_use() -> bool:
    return "deepspeed" in sys.modules


def as_shard(value: Any) -> Any:
    """A partitioned parameter as a `Shard`, and any other value as it is.

    A parameter that is gathered has all of its values. One whose partition is quantized or on NVMe stays a placeholder,
    and is refused as such.
    """
    partition = getattr(value, "ds_tensor", None)
    if partition is None or value.ds_status.name == "AVAILABLE":
        return value
    if partition.status.name != "AVAILABLE" or partition.dtype != value.dtype:
        return value
    return Shard(partition, value.ds_shape, dist.get_rank(value.ds_process_group) * partition.ds_numel)
