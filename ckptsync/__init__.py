from ckptsync.errors import SyncError
from ckptsync.quant import quantize

__all__ = ["SyncError", "quantize"]
