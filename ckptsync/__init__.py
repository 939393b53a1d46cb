"""Exact, in-place weight sync from a trainer to live FP8 vLLM servers."""

from ckptsync.engines import attach
from ckptsync.engines.vllm.settings import vllm_args
from ckptsync.errors import SyncError
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.sources.calibration import calibrate_kv
from ckptsync.publish.update import Report
from ckptsync.quant import quantize
from ckptsync.receive.replica import Replica

__all__ = ["Publisher", "Replica", "Report", "SyncError", "attach", "calibrate_kv", "quantize", "vllm_args"]
