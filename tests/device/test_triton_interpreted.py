"""Every kernel, and the whole GPU publisher and receiver around them, under TRITON_INTERPRET=1.

This leaves unproven:

- The hardware's float32 to e4m3 cast. The interpreter's rounds differently, so here the plain quantizer uses the
  integer method, as the pass does everywhere. test_triton_compiled.py shows which instruction a GPU gets,
  and `check_device` compares that with the reference on each GPU before its first use.
- That the compiler keeps the meaning of the kernels.
- Streams, events, pinned memory and CUDA graphs: on the CPU, work is done as soon as it is queued.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import interpreter
from tests.support.pass_checks import CHECKS


@pytest.fixture(scope="module")
def child():
    with ProcessPoolExecutor(1, multiprocessing.context.SpawnContext(), interpreter.start) as pool:
        yield pool


def is_slow(label):
    """Under the interpreter. Quicker checks run the same kernels."""
    slow = "noroom", "written_in_pieces", "lets_go_of_a_format", "-iterator", "take_every", "grouped_weights"
    slow += "cold_start-bf16", "cold_start-fp8", "cold_start-delta", "the_benchmark_runs"
    slow += "edge_blocks-float16", "edge_blocks-float32", "any_block", "reads_strided_sources"
    return any(part in label for part in slow)


@pytest.mark.parametrize("label", [pytest.param(label, marks=[pytest.mark.long] * is_slow(label)) for label in CHECKS])
def test_triton_interpreted(child, label):
    child.submit(interpreter.run, label).result()
