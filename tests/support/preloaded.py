"""What the tests' fork server imports once, so that each engine starts in seconds."""

import gc

import ckptsync.selftest.preloaded  # noqa: F401  # isort: skip (the CPU platform must patch torch first)

import vllm.model_executor.models.transformers  # noqa: F401

gc.freeze()
