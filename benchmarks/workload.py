"""The workload, under the name by which `fanout` imports it."""

from ckptsync.bench.workload import Trainer, served_module

__all__ = ["Trainer", "served_module"]
